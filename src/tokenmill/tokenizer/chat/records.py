"""Reads a conversation out of a record, in any of the common layouts.

Reading takes the fields that it understands out of a copy of the record. `unread` judges the rest.
"""

import itertools
import json
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any, TypeGuard

from tokenmill.corpus.fields import JsonLiteral
from tokenmill.display import listed, quoted
from tokenmill.tokenizer.chat import NULL_CONTENT, REASONING, ROLES, BadChat, Conversation, Message
from tokenmill.tokenizer.chat.masks import END_OF_THINKING
from tokenmill.tokenizer.chat.unread import Leftovers, contains, is_empty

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
        raise BadChat("its history is not a list of pairs of a prompt and a reply. Fix it.")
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


_CALLERS = ("function_call", "tool_call")  # Such a message has a call as its text.
_ROLE_OF = {
    **dict(zip(ROLES, ROLES, strict=True)),
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "model", "bot", "ai", *_CALLERS), "assistant"),
    **dict.fromkeys(("function", "observation", "tool_response", "ipython"), "tool"),
}
_REASONING_KEYS = (REASONING, "thinking", "reasoning")
_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
# Each has the value that turns a reply off.
_SWITCHES = dict.fromkeys(("weight", "loss_weight", "loss", "train", "training"), 0) | {"masked": 1}
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
_REASONING_PARTS = ("reasoning", "thinking")
_CALL_PARTS = ("tool_call", "tool_use")
_MEDIA_PART = re.compile(r"(input_)?(image|audio|video|file|document)(_url)?")
_THOUGHT = re.compile(r"\s*<think>(.*?)</think>", re.DOTALL)
_TAGGED_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)
_MAX_NESTING = 100


def _take(fields: dict[str, Any], *names: str) -> Any:
    """Removes and returns the first of these fields that is not empty. Returns None if all are."""
    return next((fields.pop(name) for name in names if not is_empty(fields.get(name))), None)


def read_messages(items: list[Any], leftovers: Leftovers) -> list[Message]:
    messages = []
    for item in items:
        if not isinstance(item, dict):
            raise BadChat("one of its messages is not an object with a role and a content. Fix it.")
        speaker = item.get("role") or item.get("from")
        role = _ROLE_OF.get(speaker.lower()) if isinstance(speaker, str) else None
        if role is None:
            raise BadChat(f"a message has the role {quoted(str(speaker))}. Use {listed(ROLES)}.")
        key = "value" if item.get("content") is None else "content"
        content = item.get(key)
        if len(item) == 2 and type(content) is str and speaker not in _CALLERS:
            messages.append({"role": role, "content": content})
            continue
        skipped = {"role", "from", key, *leftovers.ignored}
        fields = {name: value for name, value in item.items() if name not in skipped}
        if speaker in _CALLERS:
            content = _call_as_parts(content) or None
        elif role == "user" and _has_parts(content):  # Anthropic's results are a user's parts.
            results = [part for part in content if part["type"] == "tool_result"]
            messages += [_tool_result(part, leftovers) for part in results]
            content = [part for part in content if part["type"] != "tool_result"]
            if results and not content:
                leftovers.add(fields)
                continue
        messages.append(_message(role, content, fields, leftovers))
    for message in messages if REASONING in leftovers.ignored else ():
        if message["role"] == "assistant" and END_OF_THINKING in message["content"]:
            message["content"] = message["content"].rpartition(END_OF_THINKING)[2].lstrip("\n")
    return messages


def _message(role: str, content: Any, fields: dict[str, Any], leftovers: Leftovers) -> Message:
    details: Message = {k: str(fields.pop(k)) for k in ("name", "tool_call_id") if fields.get(k)}
    switches = {name: fields.pop(name) for name in _SWITCHES if name in fields}
    if role == "assistant":
        content = _take(fields, "refusal") if content is None else content
        content, thoughts, calls = _reply_parts(content, leftovers)
        if reasoning := thoughts or _take(fields, *_REASONING_KEYS):
            details[REASONING] = read_text(reasoning, role, leftovers)
        if REASONING in leftovers.ignored:
            details.pop(REASONING, None)
        calls = calls or as_list(_take(fields, "tool_calls") or [], "tool_calls")
        if not calls and (call := _take(fields, "function_call")):
            calls = [call]
        if calls:
            details["tool_calls"] = [_tool_call(call, leftovers) for call in calls]
        if _is_switched_off(switches):
            details["weight"] = 0
    for name in ("tool_calls", "function_call"):
        if fields.get(name) not in (None, "", [], {}, "[]") and "tool_calls" not in details:
            leftovers.insist_on(name)
    leftovers.add(fields, in_reply=role == "assistant")
    message = {"role": role, "content": read_text(content, role, leftovers), **details}
    if content is None and message.keys().isdisjoint(("tool_calls", REASONING)):
        raise BadChat(
            f"a message of the role {quoted(role)} has no content. Put its text under `content`."
        )
    return message | ({NULL_CONTENT: True} if content is None and "tool_calls" in message else {})


def _is_switched_off(switches: dict[str, Any]) -> bool:
    for name, value in switches.items():
        if value not in (None, 0, 1):
            raise BadChat(f"a message has the {name} {quoted(str(value))}. Use 0 or 1.")
    return any(value == _SWITCHES[name] for name, value in switches.items())


def _has_parts(value: Any) -> TypeGuard[list[Message]]:
    return isinstance(value, list) and all(
        isinstance(part, dict) and isinstance(part.get("type"), str) for part in value
    )


def _reply_parts(content: Any, leftovers: Leftovers) -> tuple[Any, str, list[Any]]:
    """Returns the rest of a reply's content, and the reasoning and the calls among its parts."""
    if not (content and _has_parts(content)):
        return content, "", []
    rest, thoughts, calls = [], [], []
    for part in content:
        if part["type"] in _REASONING_PARTS:
            thoughts.append(_text_of_part(part, leftovers))
        elif part["type"] in _CALL_PARTS:
            fields = dict(part)
            if (call := _take(fields, "value", "tool_call")) is not None:
                leftovers.add(fields, in_reply=True)
            calls.append(fields if call is None else parsed(call, "a tool call"))
        else:
            rest.append(part)
    return rest or None, "".join(thoughts), calls


def _call_as_parts(text: Any) -> list[Message]:
    """LLaMA-Factory allows a thought before a call's JSON, and any text beside calls in tags."""
    parts, calls = [], [text]
    if isinstance(text, str) and not text.lstrip().startswith(("{", "[")):
        if thought := _THOUGHT.match(text):
            parts.append({"type": "reasoning", "text": thought[1].strip("\n")})
            text = text[thought.end() :]
        calls = [text]
        if "</tool_call>" in text and not text.lstrip().startswith(("{", "[")):
            tagged, end, after = text.rpartition("</tool_call>")
            calls = _TAGGED_CALL.findall(tagged + end) or calls
            if said := (_TAGGED_CALL.sub("", tagged + end) + after).strip():
                parts.append({"type": "text", "text": said})
    for found in (parsed(call, "a tool call") for call in calls):
        found = found if isinstance(found, list) else [found]
        parts += [{"type": "tool_call", "value": call} for call in found]
    return parts


def _tool_result(part: Message, leftovers: Leftovers) -> Message:
    fields = dict(part)
    content, fields["tool_call_id"] = (
        _take(fields, "content", "value"),
        _take(fields, "tool_use_id"),
    )
    return _message("tool", "" if content is None else content, fields, leftovers)


def read_text(value: Any, role: str, leftovers: Leftovers) -> str:
    """Reads a string or a list of parts. A tool's result may be any JSON."""
    if isinstance(value, str) or value is None:
        return value or ""
    has_parts = _has_parts(value)
    if role == "tool" and has_parts and value:  # Its data may have a `type` of its own.
        has_parts = any(p["type"] in _TEXT_PARTS or _MEDIA_PART.fullmatch(p["type"]) for p in value)
    if role == "tool" and not has_parts:
        return json.dumps(shallow(value), ensure_ascii=False, default=str)
    if not has_parts:
        if isinstance(value, JsonLiteral):
            return value.spelling
        raise BadChat("a message's content is neither text nor a list of parts. Fix it.")
    for part in value:
        if part["type"] not in _TEXT_PARTS:
            kind = quoted(part["type"])
            raise BadChat(f"a message has a part of the type {kind}, which is no text. Remove it.")
    return "".join(_text_of_part(part, leftovers, role == "assistant") for part in value)


def _text_of_part(part: Message, leftovers: Leftovers, in_reply: bool = True) -> str:
    keys = ("text", "value", "content", part["type"])
    key = next((key for key in keys if isinstance(part.get(key), str)), None)
    if key is None:
        raise BadChat(f"a part of the type {quoted(part['type'])} has no `text`. Fix it.")
    if len(part) > 2:
        leftovers.add({name: value for name, value in part.items() if name != key}, in_reply)
    return str(part[key])


def _tool_call(call: Any, leftovers: Leftovers) -> Message:
    fields = dict(call) if isinstance(call, dict) else {}
    with_id = {"id": str(fields.pop("id"))} if fields.get("id") else {}
    if isinstance(function := _take(fields, "function"), dict):
        fields |= {name: value for name, value in function.items() if value is not None}
    if not isinstance(name := fields.pop("name", None), str):
        raise BadChat("a tool call has no function with a name. Fix it.")
    arguments = parsed(_take(fields, *_ARGUMENT_KEYS) or {}, "a tool call's arguments")
    if not (isinstance(arguments, dict) and name.strip()):
        raise BadChat("a tool call needs a name, and a JSON object as its arguments. Fix it.")
    for key, value in fields.items():  # An object under any other key may be the arguments.
        if not arguments and value and (isinstance(value, dict) or str(value).startswith('{"')):
            leftovers.insist_on(key)
    leftovers.add(fields, in_reply=True)
    function = {"name": name, "arguments": shallow(arguments)}
    return {**with_id, "type": "function", "function": function}


def as_list(value: Any, name: str) -> list[Any]:
    if not isinstance(items := parsed(value, quoted(name)), list):
        raise BadChat(f"{quoted(name)} is not a list. Fix it, or set chat.field.")
    return items


def parsed(value: Any, what: str) -> Any:
    """Tables often hold nested data as a string of JSON."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise BadChat(f"{what} must be JSON, and is {quoted(value, 40)}. Fix it.") from None


def shallow(value: Any, depth: int = 0) -> Any:
    """Returns a JSON value, unless it is nested so deeply that a template could not write it."""
    if depth > _MAX_NESTING:
        raise BadChat(f"it has JSON of over {_MAX_NESTING} levels, the limit. Fix it.")
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            shallow(item, depth + 1)
    return value
