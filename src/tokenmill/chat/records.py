"""Reads a conversation out of a record, in any of the common layouts.

Reading takes the fields that it understands out of a copy of the record. `unread` judges the rest.
"""

import itertools
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

from tokenmill.chat.conversation import NULL_CONTENT, BadChat, Conversation, Message
from tokenmill.chat.messages import as_list, read_messages, read_text, shallow
from tokenmill.chat.unread import Leftovers, contains
from tokenmill.display import quoted

# In each of these, the first name that a record has is read.
_LISTS = ("messages", "conversations", "conversation")
_PROMPTS = ("prompt", "instruction", "question", "query", "problem", "input", "inputs")
_REPLIES = ("completion", "response", "output", "answer", "solution", "target", "targets")
_USUAL_PAIRS = (("prompt", "completion"), ("prompt", "response"), ("instruction", "output"))
_PAIRS = tuple(dict.fromkeys([*_USUAL_PAIRS, *itertools.product(_PROMPTS, _REPLIES)]))
_SYSTEMS = ("system", "system_prompt", "system_message", "system_instruction")
_CHOSEN = ("chosen", "chosen_messages", "chosen_response")
_REJECTED = ("rejected", "rejected_messages", "rejected_response")
_LABELS = ("label", "kto_tag")
_TRANSCRIPT_TURN = re.compile(r"\n\n(Human|Assistant): ?")  # Anthropic's HH-RLHF is written so.


def has_chat_fields(names: Collection[str]) -> bool:
    """Says whether these names suggest chats. A question and its answer may be plain text."""
    pairs = (*_USUAL_PAIRS, ("instruction", "response"), *zip(_CHOSEN, _REJECTED, strict=True))
    return any(name in names for name in _LISTS) or any(
        first in names and second in names for first, second in pairs
    )


def read_conversation(
    record: Mapping[str, Any],
    field: str | None,
    unread: set[str],
    ignored: frozenset[str] = frozenset(),
) -> Conversation:
    """Raises BadChat, and adds to `unread` the other fields that may belong to the conversation.

    A reply that is labelled as bad gets the weight 0, as do the replies in its prompt.
    """
    fields = {k: v for k, v in record.items() if v is not None and k not in ignored}
    leftovers = Leftovers(ignored)
    if field in (*_CHOSEN, *_REJECTED):  # The recipe has made the choice.
        fields = {k: v for k, v in fields.items() if k == field or k not in (*_CHOSEN, *_REJECTED)}
    list_name = field or next((name for name in _LISTS if name in fields), "")
    messages = _named_list(fields, list_name, leftovers) if list_name else None
    chosen, rejected = _reply_field(fields, _CHOSEN), _reply_field(fields, _REJECTED)
    other = fields.pop(rejected) if rejected else None
    if chosen:
        messages = _preferred(fields, messages, chosen, other, leftovers)
    elif messages is None:
        messages = _pair(fields, leftovers)
    labels = [fields.pop(name) for name in _LABELS if isinstance(fields.get(name), bool)]
    if labels or (other and not chosen):
        messages = _untrained(messages[:-1]) + messages[-1:]
        messages = messages if all(labels) else _untrained(messages)
    messages = _with_system(messages, fields, leftovers)
    conversation = Conversation(messages, shallow(_tools(fields)) or None)
    leftovers.add(fields)
    unread.update(leftovers.missed_in(conversation))
    return conversation


def is_labelled_bad(record: Mapping[str, Any], ignored: Collection[str]) -> bool:
    return any(record.get(name) is False for name in _LABELS if name not in ignored)


def _tools(fields: dict[str, Any]) -> list[Any]:
    if fields.get("tools"):
        return as_list(fields.pop("tools"), "tools")
    if fields.get("functions"):
        with suppress(BadChat):  # Other things are called functions too.
            found = as_list(fields["functions"], "functions")
            if all(isinstance(one, dict) and one.keys() & {"name", "function"} for one in found):
                del fields["functions"]
                return found
    return []


def _named_list(fields: dict[str, Any], name: str, leftovers: Leftovers) -> list[Message]:
    *parents, last = [name] if name in fields else name.split(".")
    inner = fields
    for parent in parents:
        found = inner.get(parent)
        inner[parent] = dict(found) if isinstance(found, dict) else {}
        inner = inner[parent]
    if inner.get(last) is None:
        raise BadChat(f"{quoted(name)} is null or missing. Correct chat.field.")
    items = as_list(inner.pop(last), name)
    if all(isinstance(item, dict) and "output" in item for item in items):
        return [message for item in items for message in _exchange(item, leftovers)]
    return read_messages(items, leftovers)


def _exchange(item: dict[str, Any], leftovers: Leftovers) -> list[Message]:
    """XTuner lists a conversation as pairs of `input` and `output`."""
    if "role" in item or "from" in item:
        return read_messages([item], leftovers)
    fields = {k: v for k, v in item.items() if v is not None and k not in leftovers.ignored}
    messages = _with_system(_pair(fields, leftovers), fields, leftovers)
    leftovers.add(fields, in_reply=True)
    return messages


def _pair(fields: dict[str, Any], leftovers: Leftovers) -> list[Message]:
    for prompt, reply in _PAIRS:
        if prompt in fields and reply in fields:
            replies = _side(fields.pop(reply), "assistant", leftovers)
            return _prompt(fields, prompt, leftovers) + replies
    raise BadChat(
        "it has no messages, conversations, prompt with completion, or instruction with output. "
        "Set chat.field to its list of messages."
    )


def _prompt(fields: dict[str, Any], name: str, leftovers: Leftovers) -> list[Message]:
    """Reads a prompt with what goes with it. Replies inside the prompt are not trained on."""
    prompt = fields.pop(name)
    if name == "instruction" and fields.get("input"):
        texts = (read_text(text, "user", leftovers) for text in (prompt, fields.pop("input")))
        prompt = "\n\n".join(texts)
    for more in ("input", "context"):
        if isinstance(prompt, str) and isinstance(fields.get(more), str):
            text = fields.pop(more)
            if text.strip() and not contains(prompt, text):
                prompt = f"{prompt}\n\n{text}"
    pairs = as_list(fields.pop("history", None) or [], "history")
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise BadChat("its history is not a list of pairs of a prompt and a reply. Mend it.")
    messages = []
    for question, reply in pairs:
        messages += _untrained(_side(question, "user", leftovers))
        messages += _side(reply, "assistant", leftovers)
    return messages + _untrained(_side(prompt, "user", leftovers))


def _side(value: Any, role: str, leftovers: Leftovers) -> list[Message]:
    """Reads a prompt or a reply, which is a text, a message or a list of messages."""
    if isinstance(value, dict) and ("role" in value or "from" in value):
        value = [value]
    items = value if isinstance(value, list) else [{"role": role, "content": value}]
    return read_messages(items, leftovers)


def _untrained(messages: list[Message]) -> list[Message]:
    def untrained(message: Message) -> Message:
        # The order of the keys is part of a chat's text, and so of its hash.
        last = {NULL_CONTENT: True} if NULL_CONTENT in message else {}
        return {k: v for k, v in message.items() if k not in last} | {"weight": 0} | last

    return [untrained(m) if m["role"] == "assistant" else m for m in messages]


def _reply_field(fields: dict[str, Any], names: tuple[str, ...]) -> str | None:
    return next((name for name in names if isinstance(fields.get(name), str | list | dict)), None)


def _preferred(
    fields: dict[str, Any],
    prompt: list[Message] | None,
    chosen: str,
    rejected: Any,
    leftovers: Leftovers,
) -> list[Message]:
    """Returns the chosen reply after its prompt, of which no reply is trained on."""
    messages = _alternative(fields.pop(chosen), leftovers)
    if any(message["role"] == "user" for message in messages[:2]):  # It is a whole conversation.
        if prompt and [m["content"] for m in prompt] != [
            m["content"] for m in messages[: len(prompt)]
        ]:
            leftovers.insist_on(chosen)  # Which of the two conversations is meant?
        shared = len(messages) - 1
        if rejected:
            other = _alternative(rejected, Leftovers(leftovers.ignored))
            differing = (n for n, (a, b) in enumerate(zip(messages, other, strict=False)) if a != b)
            shared = next(differing, shared)
        return _untrained(messages[:shared]) + messages[shared:]
    if prompt is None:
        name = next((name for name in _PROMPTS if name in fields), None)
        if name is None:
            raise BadChat("it has a chosen reply, but no prompt. Put that under `prompt`.")
        prompt = _prompt(fields, name, leftovers)
    if prompt[-len(messages) :] == messages:
        prompt = prompt[: -len(messages)]
    elif prompt and prompt[-1]["role"] == "assistant":  # Does it replace that reply, or follow it?
        leftovers.insist_on(chosen)
    return _untrained(prompt) + messages


def _alternative(value: Any, leftovers: Leftovers) -> list[Message]:
    if isinstance(value, str) and value.startswith("\n\nHuman:"):
        _, *turns = _TRANSCRIPT_TURN.split(value)
        value = [{"role": r, "content": c} for r, c in zip(turns[::2], turns[1::2], strict=True)]
    elif isinstance(value, str) and re.match(r'\[\s*\{\s*"(role|from|content|value)"', value):
        value = as_list(value, _CHOSEN[0])
    return _side(value, "assistant", leftovers)


def _with_system(
    messages: list[Message], fields: dict[str, Any], leftovers: Leftovers
) -> list[Message]:
    name = next((name for name in _SYSTEMS if fields.get(name)), None)
    if name is None:
        return messages
    has_one = bool(messages) and messages[0]["role"] == "system"
    if name != "system":
        text = fields[name]
        if has_one or not isinstance(text, str):
            return messages
        if any(contains(message["content"], text) for message in messages[:1]):
            return messages  # The prompt has it already.
    first = {"role": "system", "content": read_text(fields.pop(name), "system", leftovers)}
    if has_one and messages[0] != first:
        raise BadChat("it has a `system` field and another system message. Keep one.")
    return messages if has_one else [first, *messages]
