"""Reads a conversation out of a record, in any of the common layouts."""

import json
from collections.abc import Collection, Mapping
from typing import Any

from tokenmill.chat.conversation import (
    NULL_CONTENT,
    REASONING,
    ROLES,
    BadChat,
    Conversation,
    Message,
)
from tokenmill.display import listed, quoted

# A record's chat is in the first of these that it has.
LIST_FIELDS = ("messages", "conversations", "conversation")
_PAIRS = (("prompt", "completion"), ("prompt", "response"), ("instruction", "output"))
EXTRA_FIELDS = ("tools", "system")
ALL_FIELDS = (
    *LIST_FIELDS,
    *dict.fromkeys(name for pair in _PAIRS for name in pair),
    *("input", "history"),
    *EXTRA_FIELDS,
)

_ROLE_OF = dict(zip(ROLES, ROLES, strict=True)) | {
    "human": "user",
    "gpt": "assistant",
    "function_call": "assistant",
    "function": "tool",
    "observation": "tool",
}
_REASONING_KEYS = (REASONING, "thinking", "reasoning")
_KNOWN_KEYS = {
    *("role", "content", "from", "value", "name", "weight"),
    *("tool_calls", "function_call", "tool_call_id", *_REASONING_KEYS),
}
_TEXT_PARTS = ("text", "input_text", "output_text")
_MOST_NESTING = 100


def has_chat_fields(names: Collection[str]) -> bool:
    return any(name in names for name in LIST_FIELDS) or any(
        first in names and second in names for first, second in _PAIRS
    )


def read_conversation(
    record: Mapping[str, Any], field: str | None, notices: set[str]
) -> Conversation:
    """Raises BadChat, and adds to `notices` what it passes over. An absent field is None."""
    messages = [_message(item, notices) for item in _items(record, field)]
    if system := record.get("system"):
        first = {"role": "system", "content": _content(system, "system")}
        if messages and messages[0]["role"] == "system" and messages[0] != first:
            raise BadChat("it has a `system` field and another system message. Keep one.")
        messages = messages if first in messages[:1] else [first, *messages]
    if not record.get("tools"):
        return Conversation(messages)
    return Conversation(messages, _shallow(_list(record["tools"], "tools")) or None)


def _items(record: Mapping[str, Any], field: str | None) -> list[Any]:
    for name in [field] if field else LIST_FIELDS:
        if record.get(name) is not None:
            return _list(record[name], name)
    for first, second in () if field else _PAIRS:
        prompt, reply = record.get(first), record.get(second)
        if prompt is not None and reply is not None:
            if first == "instruction" and record.get("input"):
                prompt = f"{_content(prompt, 'user')}\n\n{_content(record['input'], 'user')}"
            return [*_history(record.get("history")), *_pair(prompt, reply)]
    if field:
        raise BadChat(f"{quoted(field)} is null or missing. Correct chat.field.")
    raise BadChat(
        "it has no messages, conversations, prompt with completion, or instruction with output. "
        "Set chat.field to its list of messages."
    )


def _history(pairs: Any) -> list[Any]:
    pairs = _list(pairs, "history") if pairs else []
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise BadChat("its history is not a list of pairs of a prompt and a reply. Mend it.")
    return [message for pair in pairs for message in _pair(*pair)]


def _pair(prompt: Any, reply: Any) -> list[Any]:
    """Either may be a list of messages. Replies inside a prompt are not trained on."""
    if isinstance(prompt, list):
        prompt = [item | {"weight": 0} if isinstance(item, dict) else item for item in prompt]
    return [
        *(prompt if isinstance(prompt, list) else [{"role": "user", "content": prompt}]),
        *(reply if isinstance(reply, list) else [{"role": "assistant", "content": reply}]),
    ]


def _message(item: Any, notices: set[str]) -> Message:
    if not isinstance(item, dict):
        raise BadChat("one of its messages is not an object with a role and a content. Mend it.")
    speaker, content = item.get("role") or item.get("from"), item.get("content")
    role = _ROLE_OF.get(speaker.lower()) if isinstance(speaker, str) else None
    if role is None:
        raise BadChat(f"a message has the role {quoted(str(speaker))}. Use {listed(ROLES)}.")
    content = item.get("value") if content is None else content
    if speaker == "function_call":  # ShareGPT writes a call as the message's text.
        calls = _parsed(content, "a tool call")
        content, item = None, {"tool_calls": calls if isinstance(calls, list) else [calls]}
    elif len(item) == 2 and type(content) is str:
        return {"role": role, "content": content}
    if any(value not in (None, "", []) and key not in _KNOWN_KEYS for key, value in item.items()):
        notices.add("unknown_message_keys")
    message = {"role": role, "content": _content(content, role), **_details(item, role)}
    if content is None and message.keys().isdisjoint(("tool_calls", REASONING)):
        raise BadChat(
            f"a message of the role {quoted(role)} has no content. Put its text under `content`."
        )
    return message | ({NULL_CONTENT: True} if content is None and "tool_calls" in message else {})


def _details(item: Message, role: str) -> Message:
    details: Message = {key: str(item[key]) for key in ("name", "tool_call_id") if item.get(key)}
    if role != "assistant":
        return details
    if reasoning := next((item[key] for key in _REASONING_KEYS if item.get(key)), None):
        details[REASONING] = _content(reasoning, role)
    calls = item.get("tool_calls") or (item.get("function_call") and [item["function_call"]])
    if calls := _list(calls or [], "tool_calls"):
        details["tool_calls"] = list(map(_tool_call, calls))
    if item.get("weight") not in (None, 0, 1):
        raise BadChat(f"a message has the weight {quoted(str(item['weight']))}. Use 0 or 1.")
    return details | ({"weight": 0} if item.get("weight") == 0 else {})


def _content(value: Any, role: str) -> str:
    if isinstance(value, str) or value is None:
        return value or ""
    has_parts = isinstance(value, list) and all(isinstance(p, dict) and "type" in p for p in value)
    if role == "tool" and not has_parts:
        return json.dumps(_shallow(value), ensure_ascii=False, default=str)
    if not has_parts:
        raise BadChat("a message's content is neither text nor a list of parts. Mend it.")
    for part in value:
        if part["type"] not in _TEXT_PARTS or not isinstance(part.get("text"), str):
            kind = quoted(str(part["type"]))
            raise BadChat(f"a message has a part of the type {kind}, which is no text. Remove it.")
    return "".join(part["text"] for part in value)


def _tool_call(call: Any) -> Message:
    function = (call.get("function") or call) if isinstance(call, dict) else None
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise BadChat("a tool call has no function with a name. Mend it.")
    arguments = _parsed(function.get("arguments") or {}, "a tool call's arguments")
    if not (isinstance(arguments, dict) and function["name"].strip()):
        raise BadChat("a tool call needs a name, and a JSON object as its arguments. Mend it.")
    function = {"name": function["name"], "arguments": _shallow(arguments)}
    with_id = {"id": str(call["id"])} if call.get("id") else {}
    return {**with_id, "type": "function", "function": function}


def _list(value: Any, name: str) -> list[Any]:
    if not isinstance(items := _parsed(value, quoted(name)), list):
        raise BadChat(f"{quoted(name)} is not a list. Mend it, or set chat.field.")
    return items


def _parsed(value: Any, what: str) -> Any:
    """Tables often hold nested data as a string of JSON."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise BadChat(f"{what} must be JSON, and is {quoted(value, 40)}. Mend it.") from None


def _shallow(value: Any, depth: int = 0) -> Any:
    """Returns a JSON value, unless it is nested so deeply that a template could not write it."""
    if depth > _MOST_NESTING:
        raise BadChat(f"it has JSON of over {_MOST_NESTING} levels, the limit. Mend it.")
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            _shallow(item, depth + 1)
    return value
