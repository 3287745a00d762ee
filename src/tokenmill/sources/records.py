"""The keys that make a record into a document, and how `template` and `chat` make its text."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo, field_validator

from tokenmill.corpus.fields import RECORD, SURROGATE, Absent, as_text
from tokenmill.corpus.ledger import NOTHING_TO_TRAIN_ON, UNREAD, Drop, bad, missing_field
from tokenmill.display import listed, quoted
from tokenmill.errors import InputError
from tokenmill.settings import PathText, Section, Text, checked_location, template_parts
from tokenmill.sources.formats import READERS
from tokenmill.sources.formats.reader import ReadSettings, Record
from tokenmill.sources.join import Join
from tokenmill.tokenizer.chat import BadChat, has_details
from tokenmill.tokenizer.chat.records import is_labelled_bad, read_conversation
from tokenmill.tokenizer.chat.template import CHATML, compile_template


def _checked(template: str) -> str:
    if all(name is None for _, name in template_parts(template)):
        raise ValueError("name at least one field, as in {title}")
    return template


def _spelled(value: Any, separator: str) -> str | None:
    """Spells out a value, or a list of them without its nulls. Returns None for anything else."""
    if not isinstance(value, list):
        return as_text(value)
    items = [as_text(item) for item in value if item is not None]
    return None if None in items else separator.join(item or "" for item in items)


class TemplateText:
    def __init__(self, template: str, separator: str | None) -> None:
        self._parts, self._separator = (
            template_parts(template),
            "\n" if separator is None else separator,
        )
        self.fields = list(dict.fromkeys(name for _, name in self._parts if name))

    def make(self, record: Record, fields: Mapping[str, Any]) -> None:
        values = {name: _spelled(fields[name], self._separator) for name in self.fields}
        lacking = [name for name in self.fields if values[name] is None]
        if absent := [name for name in self.fields if isinstance(fields[name], Absent)]:
            record.drop = missing_field(absent[0], fields[absent[0]])
        elif nested := [name for name in lacking if fields[name] is not None]:
            record.drop = bad(
                "not_text",
                f"{quoted(nested[0])} is an object or a list of them. In `template`, name a field "
                "inside it, as in {choices.text}.",
            )
        elif not any(value and not value.isspace() for value in values.values()):
            record.drop = Drop("empty")
        else:
            pieces = (plain + ((values[name] or "") if name else "") for plain, name in self._parts)
            record.text = "".join(pieces).encode(errors="surrogatepass")
            record.notices = ["null_in_template"] if lacking else ()


def _is_location(template: str) -> bool:
    return template != CHATML and "{{" not in template and "{%" not in template


class Chat(Section):
    """How to read conversations, and which of their tokens to train on."""

    train_on: Literal["assistant", "last", "all"] = "assistant"
    """Every reply of the assistant, only its last, or every token."""
    field: Text | None = None
    """The field that holds the list of messages. Default: found by its name."""
    ignore: list[Text] = Field(default=[])
    """Fields of a record or of a message to leave out, though they may belong to the chat."""
    template: PathText | None = None
    """A Jinja template, its file, or chatml. Default: a loaded tokenizer's, else chatml."""

    @field_validator("template")
    @classmethod
    def _text_or_file(cls, template: str | None, info: ValidationInfo) -> str | None:
        if template is None or template == CHATML:
            return template
        if _is_location(template):
            return checked_location(template, info)
        try:
            compile_template(template)
        except InputError as error:
            raise ValueError(str(error).removesuffix(".")) from None
        return template

    @property
    def template_file(self) -> str | None:
        return self.template if self.template and _is_location(self.template) else None


def _switch(value: Any) -> Any:
    return {} if value is True else None if value is False else value


class ChatText:
    def __init__(self, chat: Chat) -> None:
        self._chat, self._ignored, self.fields = chat, frozenset(chat.ignore), [RECORD]

    def make(self, record: Record, fields: Mapping[str, Any]) -> None:
        unread: set[str] = set()
        try:
            conversation = read_conversation(
                fields[RECORD], self._chat.field, unread, self._ignored
            )
        except BadChat as cause:
            record.drop = bad("invalid_chat", str(cause))
            return
        if unread:
            record.drop = self._unread(unread)
        elif not any(m["content"].strip() or has_details(m) for m in conversation.messages):
            record.drop = Drop("empty")
        else:
            record.set_text(conversation.as_text())
            if is_labelled_bad(fields[RECORD], self._ignored):
                why = "Its label is false, so its reply is a bad example."
                record.drop = Drop(NOTHING_TO_TRAIN_ON, why)
            elif self._chat.train_on != "all" and not conversation.replies():
                record.drop = Drop(NOTHING_TO_TRAIN_ON)

    def _unread(self, unread: set[str]) -> Drop:
        """This is no bad record: skipping such records would lose a whole kind of chat."""
        names = sorted(SURROGATE.sub("\ufffd", name) for name in unread)
        setting = f"chat: {{ignore: [{listed([*self._chat.ignore, *names], 40)}]}}"
        return Drop(
            UNREAD,
            f"{listed(names)} may belong to the conversation, and would not be read. Move what "
            f"matters into the messages, or set `{setting}` on the source to train without it.",
        )


class DocumentSettings(ReadSettings):
    """The keys of a source that decide which documents a file gives. Reading sees no others."""

    format: Literal["auto", *READERS] = "auto"  # type: ignore[valid-type]
    """How to read the files. Default: by their content."""
    template: Annotated[Text, AfterValidator(_checked)] | None = None
    """The text, with the names of fields in braces. It takes the place of text_field."""
    chat: Annotated[
        Chat | None, BeforeValidator(_switch, json_schema_input_type=Chat | bool | None)
    ] = None
    """Read each record as a conversation, and store which of its tokens are trained on."""
    join: Join | None = None
    """Join consecutive rows into documents."""
    strip: bool = False
    """Remove white space from both ends of each document."""

    repository_depth: Annotated[int, Field(strict=True, ge=0, le=20)] | None = None
    """In code, how many folders below `path` name a repository. Default: as .git shows, or 1."""

    def fingerprint(self) -> object:
        """The source's name is only for messages, and a chat meets its template in encode."""
        return self.model_dump(mode="json", exclude={"name": True, "chat": {"template"}})

    def text_maker(self) -> TemplateText | ChatText | None:
        if self.template:
            return TemplateText(self.template, self.list_separator)
        return ChatText(self.chat) if self.chat else None
