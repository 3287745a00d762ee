"""Makes each record's conversation a document."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ValidationInfo, field_validator

from tokenmill.chat import records
from tokenmill.chat.conversation import BadChat
from tokenmill.chat.template import CHATML, compile_template
from tokenmill.documents.batch import DocumentBatch
from tokenmill.documents.ledger import BAD, NOTHING_TO_TRAIN_ON
from tokenmill.documents.texts import texts_of
from tokenmill.errors import InputError
from tokenmill.readers.json_values import SURROGATE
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

    def optional_fields(self) -> list[str]:
        assert self.chat
        names = (self.chat.field, *records.EXTRA_FIELDS) if self.chat.field else records.ALL_FIELDS
        return list(names)

    def apply(self, batch: DocumentBatch) -> DocumentBatch:
        assert self.chat
        names, notices = self.optional_fields(), list(batch.notices)
        texts, reasons, causes = [b""] * len(batch), {}, {}
        for row, values in enumerate(zip(*(batch.fields[name] for name in names), strict=True)):
            noticed: set[str] = set()
            try:
                record = dict(zip(names, values, strict=True))
                conversation = records.read_conversation(record, self.chat.field, noticed)
            except BadChat as cause:
                reasons[row], causes[row] = BAD, str(cause)
                continue
            if not any(m["content"].strip() or len(m) > 2 for m in conversation.messages):
                reasons[row] = "empty"
            elif self.chat.train_on != "all" and not conversation.replies():
                reasons[row] = NOTHING_TO_TRAIN_ON
            text = conversation.as_text()
            try:
                texts[row] = text.encode()
            except UnicodeEncodeError:
                texts[row] = SURROGATE.sub("\ufffd", text).encode()
                noticed.add("repaired")
            notices += [(int(batch.positions[row]), notice) for notice in sorted(noticed)]
        idle = {row: "" for row, reason in reasons.items() if reason == NOTHING_TO_TRAIN_ON}
        chats = batch.replace(texts=texts_of(texts), notices=notices)
        return chats.drop(reasons, causes, idle, with_excerpts=True)
