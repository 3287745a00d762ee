"""Makes each record's conversation a document."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, ValidationInfo, field_validator

from tokenmill.chat import records
from tokenmill.chat.conversation import BadChat
from tokenmill.chat.template import CHATML, compile_template
from tokenmill.display import listed, quoted, record_location
from tokenmill.documents.batch import DocumentBatch
from tokenmill.documents.ledger import BAD, NOTHING_TO_TRAIN_ON
from tokenmill.documents.texts import texts_of
from tokenmill.documents.whole_record import RECORD
from tokenmill.errors import InputError
from tokenmill.readers.json_values import SURROGATE
from tokenmill.readers.spec import ReadSettings
from tokenmill.settings import PathText, Section, Text, checked_location
from tokenmill.steps.step import Step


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


class ChatStep(Step):
    makes_text = True

    chat: Annotated[
        Chat | None, BeforeValidator(_switch, json_schema_input_type=Chat | bool | None)
    ] = None
    """Read each record as a conversation, and store which of its tokens are trained on."""

    _source: str = ""

    @classmethod
    def for_source(cls, source: ReadSettings) -> Self | None:
        if step := super().for_source(source):
            step._source = source.label
        return step

    def optional_fields(self) -> list[str]:
        return [RECORD]

    def apply(self, batch: DocumentBatch) -> DocumentBatch:
        assert self.chat
        notices, ignored = list(batch.notices), frozenset(self.chat.ignore)
        texts, reasons, causes, explanations = [b""] * len(batch), {}, {}, {}
        for row, record in enumerate(batch.fields[RECORD]):
            unread: set[str] = set()
            try:
                conversation = records.read_conversation(record, self.chat.field, unread, ignored)
            except BadChat as cause:
                reasons[row], causes[row] = BAD, str(cause)
                continue
            if unread:
                raise self._unread_error(batch, row, unread)
            if not any(m["content"].strip() or len(m) > 2 for m in conversation.messages):
                reasons[row] = "empty"
            elif records.is_labelled_bad(record, ignored):
                reasons[row] = NOTHING_TO_TRAIN_ON
                explanations[row] = "Its label is false, so its reply is a bad example."
            elif self.chat.train_on != "all" and not conversation.replies():
                reasons[row], explanations[row] = NOTHING_TO_TRAIN_ON, ""
            text = conversation.as_text()
            try:
                texts[row] = text.encode()
            except UnicodeEncodeError:
                texts[row] = SURROGATE.sub("\ufffd", text).encode()
                notices.append((int(batch.positions[row]), "repaired"))
        fields = {name: values for name, values in batch.fields.items() if name != RECORD}
        chats = batch.replace(texts=texts_of(texts), notices=notices, fields=fields)
        return chats.drop(reasons, causes, explanations, with_excerpts=True)

    def _unread_error(self, batch: DocumentBatch, row: int, unread: set[str]) -> InputError:
        """This is no bad record: skipping such records would lose a whole kind of chat."""
        assert self.chat
        origin, names = batch.origin(row), sorted(SURROGATE.sub("\ufffd", name) for name in unread)
        where = record_location(origin.name, origin.member, int(batch.records[row]), origin.unit)
        setting = f"chat: {{ignore: [{listed([*self.chat.ignore, *names], 40)}]}}"
        return InputError(
            f"{where}: {listed(names)} may belong to the conversation, and would not be read. "
            f"Move what matters into the messages, or set `{setting}` on source "
            f"{quoted(self._source)} to train without it."
        )
