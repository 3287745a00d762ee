"""Every layout of a chat gives the same conversation, and a bad one gives its cause."""

import json

import pytest
from hypothesis import strategies

from support.chats import CALL, TOOLS, WITH_CALL, build_chats, chat
from support.corpora import arrow, json_array, jsonl, parquet, write
from tokenmill import InputError
from tokenmill.tokenizer.chat import Conversation

PLAIN = "␞system\nBe brief.\n␞user\nHi\n\nthere\n␞assistant\nGrüße"
PARTS = [{"type": "text", "text": "Hi\n\n"}, {"type": "text", "text": "there"}]
LAYOUTS = {
    "OpenAI": chat("Hi\n\nthere", "Grüße", system="Be brief."),
    "ShareGPT": {
        "conversations": [
            {"from": "system", "value": "Be brief."},
            {"from": "human", "value": "Hi\n\nthere"},
            {"from": "gpt", "value": "Grüße"},
        ]
    },
    "parts": {"system": "Be brief."} | chat(PARTS, [{"type": "text", "text": "Grüße"}]),
    "a pair": {"system": "Be brief.", "prompt": "Hi\n\nthere", "completion": "Grüße"},
    "Alpaca": {"system": "Be brief.", "instruction": "Hi", "input": "there", "output": "Grüße"},
    "a string of JSON": {
        "system": "Be brief.",
        "messages": json.dumps(chat("Hi\n\nthere", "Grüße")["messages"]),
    },
}
CONTAINERS = {"a.jsonl": jsonl, "a.json": json_array, "a.parquet": parquet, "a.arrow": arrow}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", CONTAINERS)
def test_every_layout_gives_the_same_conversation(read, layout, name):
    assert read(name, CONTAINERS[name]([LAYOUTS[layout]] * 2), chat=True) == [PLAIN] * 2


def test_one_chat_in_a_json_file_is_not_taken_for_a_list_of_records(read):
    assert read("a.json", json.dumps(LAYOUTS["OpenAI"], indent=2), chat=True) == [PLAIN]


def test_a_field_of_another_name(read):
    record = {"turns": LAYOUTS["OpenAI"]["messages"]}
    assert read("a.jsonl", jsonl([record]), chat={"field": "turns"}) == [PLAIN]
    with pytest.raises(InputError, match=r"Set chat\.field"):
        read("a.jsonl", jsonl([record]), chat=True)


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_tool_calls_keep_their_arguments_and_gain_no_nulls_from_a_table(read, name):
    def calling(arguments):
        call = CALL | {"function": {"name": "weather", "arguments": arguments}}
        messages = [*WITH_CALL["messages"]]
        messages[1] = messages[1] | {"tool_calls": [call]}
        return {"tools": TOOLS, "messages": messages}

    records = [calling({"city": "Lima"}), calling({"town": "Cusco"})]
    found = map(Conversation.from_text, read(name, CONTAINERS[name](records), chat=True))
    assert [c._asdict() for c in found] == records
    [text] = read(name, CONTAINERS[name]([calling('{"city": "Lima"}')]), chat=True)
    assert Conversation.from_text(text)._asdict() == records[0]


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"messages": [{"role": "narrator", "content": "x"}]}, "the role .narrator."),
        (chat([{"type": "image_url", "image_url": {"url": "x"}}], "A cat."), "type .image_url."),
        (chat(7, "x"), "neither text nor a list of parts"),
        (chat(None, "x"), "role .user. has no content"),
        (chat("x", None), "role .assistant. has no content"),
        ({"messages": [{"role": "user", "text": "Hi"}]}, "role .user. has no content"),
        ({"messages": ["Hi"]}, "not an object with a role"),
        ({"messages": "Hi"}, "must be JSON"),
        ({"messages": [{"role": "assistant", "tool_calls": [{}]}]}, "no function with a name"),
        ({"messages": [{"role": "assistant", "content": "x", "weight": 0.5}]}, "Use 0 or 1"),
        ({"system": "A"} | chat("x", "y", system="B"), "another system message"),
    ],
)
def test_a_bad_chat_is_a_bad_record_with_its_cause(read, record, cause):
    content = jsonl([LAYOUTS["OpenAI"], record])
    with pytest.raises(InputError, match=f"(?s)a.jsonl.*2.*{cause}"):
        read("a.jsonl", content, chat=True)
    assert read("a.jsonl", content, max_bad_records=1, chat=True) == [PLAIN]


def test_a_chat_with_nothing_to_train_on_is_dropped_and_counted(tmp_path):
    unweighted = chat("Hi", "Wrong")
    unweighted["messages"][1]["weight"] = 0
    records = [chat("Hi", "Hello"), chat("Anyone?"), chat("Hi", " "), unweighted, {"messages": []}]
    source = build_chats(tmp_path, records).source
    assert source["dropped"] == {"nothing_to_train_on": 3, "empty": 1}
    assert source["documents_published"] == 1


def test_any_conversation_comes_back_from_its_text(fuzz):
    pieces = strategies.sampled_from(["␞", "␞:", "\n", "user", "\n␞user\n", "details", " ", "é"])
    text = strategies.lists(pieces).map("".join)

    @fuzz
    def check(data):
        messages = chat(*data.draw(strategies.lists(text, min_size=1, max_size=4)))["messages"]
        if data.draw(strategies.booleans()):
            messages[-1] |= {"reasoning_content": data.draw(text), "name": data.draw(text)}
        conversation = Conversation(messages, data.draw(strategies.sampled_from([None, TOOLS])))
        assert Conversation.from_text(conversation.as_text()) == conversation


@pytest.mark.parametrize("layout", ["OpenAI", "ShareGPT", "a pair", "Alpaca"])
@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_init_recognises_chats_and_a_build_does_not_take_them_for_text(
    cli, read, tmp_path, layout, name
):
    content = CONTAINERS[name]([LAYOUTS[layout]] * 3)
    assert "Grüße" in cli("init", f"{write(tmp_path, {name: content})}/{name}").out
    assert "chat: true" in (tmp_path / "recipe.yaml").read_text()
    with pytest.raises(InputError, match="`chat: true`"):
        read(name, content)


def test_a_file_that_cannot_hold_chats_is_named(read):
    with pytest.raises(InputError, match="`chat` reads JSON, Parquet and Arrow"):
        read("a.txt", "Just text.", chat=True)
