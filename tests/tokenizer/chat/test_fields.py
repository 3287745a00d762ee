"""A field that may belong to a conversation is read, or stops the build until it is ignored."""

import json

import pyarrow as pa
import pytest

from support.chats import TOOLS, build_chats, chat, trained_texts
from support.corpora import arrow, jsonl, parquet
from tokenmill import InputError
from tokenmill.tokenizer.chat.records import read_conversation

OFF = '\n␞details\n{"weight": 0}'
ASKED = "␞user\nBake it?\n␞assistant\nFor an hour."
FOLLOWED_UP = f"␞user\nHello\n␞assistant\nWelcome.{OFF}\n{ASKED}"
FUNCTION = {"name": "oven", "arguments": {"heat": 200}}
CALLED = {"type": "function", "function": FUNCTION}
CALLS = f'␞details\n{{"tool_calls": [{json.dumps(CALLED)}], "content_is_null": true}}'
QUESTION = {"role": "user", "content": "Bake it?"}
PLAIN = chat("Bake it?", "For an hour.")
EARLIER = chat("Hello", "Welcome.", "Bake it?")["messages"]


def reply(content="For an hour.", **more):
    return {"role": "assistant", "content": content, **more}


def answered(*args, **more):
    return {"messages": [QUESTION, reply(*args, **more)]}


def shared(*turns):
    return {"conversations": [{"from": speaker, "value": value} for speaker, value in turns]}


def text_of(record, field=None, ignored=()):
    unread = set()
    text = read_conversation(record, field, unread, frozenset(ignored)).as_text()
    assert not unread
    return text


def unread_in(record):
    unread = set()
    read_conversation(record, None, unread)
    return unread


@pytest.mark.parametrize(
    ("record", "text"),
    [
        ({"question": "Bake it?", "answer": "For an hour."}, ASKED),
        ({"inputs": "Bake it?", "targets": "For an hour.", "language_code": "eng"}, ASKED),
        ({"conversation": [{"input": "Bake it?", "output": "For an hour."}]}, ASKED),
        (
            {"instruction": "How long?", "context": "Bread takes an hour.", "response": "An hour."},
            "␞user\nHow long?\n\nBread takes an hour.\n␞assistant\nAn hour.",
        ),
        (
            {"prompt": "Spell it.", "input": "rye", "completion": "R, Y, E"},
            "␞user\nSpell it.\n\nrye\n␞assistant\nR, Y, E",
        ),
        ({"prompt": "Bake it?", "input": "Bake it?", "response": "For an hour."}, ASKED),
        (
            {"system_prompt": "Be a baker.", "question": "Bake it?", "response": "For an hour."},
            f"␞system\nBe a baker.\n{ASKED}",
        ),
        (answered(None, refusal="For an hour."), ASKED),
        (answered([{"type": "text", "value": "For an hour."}], loss_weight=1.0), ASKED),
    ],
)
def test_fields_that_say_something_are_read(record, text):
    assert text_of(record) == text


PAIRED = {
    "texts": ({"prompt": "Bake it?", "chosen": "For an hour.", "rejected": "No."}, ASKED),
    "a question": ({"question": "Bake it?", "chosen": "For an hour.", "rejected": "No."}, ASKED),
    "lists": ({"prompt": EARLIER, "chosen": [reply()], "rejected": [reply("No.")]}, FOLLOWED_UP),
    "messages": ({"messages": EARLIER, "chosen": reply(), "rejected": reply("No.")}, FOLLOWED_UP),
    "history": (
        {"instruction": "Bake it?", "history": [["Hello", "Welcome."]]}
        | {"chosen": "For an hour.", "rejected": "No."},
        FOLLOWED_UP,
    ),
    "whole chats": (
        {"chosen_messages": [*EARLIER, reply()], "rejected_messages": [*EARLIER, reply("No.")]},
        FOLLOWED_UP,
    ),
    "whole chats, and their copies": (
        {"prompt": "Bake it?", "chosen": PLAIN["messages"], "score_chosen": 8.5}
        | {"rejected": [QUESTION, reply("No.")], **PLAIN},
        ASKED,
    ),
    "transcripts": (
        {
            name: f"\n\nHuman: Hello\n\nAssistant: Welcome.\n\nHuman: Bake it?\n\nAssistant: {last}"
            for name, last in (("chosen", "For an hour."), ("rejected", "No."))
        },
        FOLLOWED_UP,
    ),
    "only the rejected": (
        {"messages": [*EARLIER, reply()], "rejected_response": "No"},
        FOLLOWED_UP,
    ),
}


@pytest.mark.parametrize("layout", PAIRED)
def test_paired_preferences_give_the_chosen_reply_after_an_untrained_prompt(read, layout):
    record, text = PAIRED[layout]
    assert read("a.jsonl", jsonl([record]), chat=True) == [text]
    assert read("a.parquet", parquet([record]), chat=True) == [text]


def test_the_recipe_may_name_the_side_to_read():
    record = {"chosen": [QUESTION, reply("No.")], "rejected": PLAIN["messages"]}
    assert text_of(record, "rejected") == ASKED


def test_a_nested_list_is_read_and_its_neighbours_are_judged(read):
    record = {"data": {"turns": PLAIN["messages"], "id": "a"}}
    assert read("a.parquet", parquet([record]), chat={"field": "data.turns"}) == [ASKED]
    record["data"]["context"] = "Rye"
    with pytest.raises(InputError, match='"data" may belong'):
        read("a.jsonl", jsonl([record]), chat={"field": "data.turns"})


@pytest.mark.parametrize("train_on", ["assistant", "all"])
@pytest.mark.parametrize("label", ["label", "kto_tag"])
def test_a_reply_that_is_labelled_bad_is_dropped(tmp_path, label, train_on):
    records = [
        {"messages": [*EARLIER, reply(text)], label: text != "No."} for text in ("No.", "Ja")
    ]
    built = build_chats(tmp_path, records, chat={"train_on": train_on})
    assert built.source["dropped"] == {"nothing_to_train_on": 1}
    if train_on == "assistant":
        assert trained_texts(built.open()) == ["Ja<|im_end|>"]


@pytest.mark.parametrize(
    "switch",
    [{"training": False}, {"train": 0}, {"loss": False}, {"loss_weight": 0.0}, {"masked": True}],
)
def test_a_switch_turns_a_reply_off(switch):
    assert text_of(answered(**switch)) == ASKED + OFF
    assert text_of(answered(**{name: not value for name, value in switch.items()})) == ASKED
    assert text_of(answered(**switch), ignored=switch) == ASKED
    call = {"from": "function_call", "value": json.dumps(FUNCTION), **switch}
    assert '"weight": 0' in text_of({"conversations": [call]})


@pytest.mark.parametrize(
    "message",
    [
        reply(None, tool_calls=[{"function": {"name": "oven", "parameters": {"heat": 200}}}]),
        reply(None, tool_calls=[{"name": "oven", "args": '{"heat": 200}'}]),
        reply(None, tool_calls=[{"function": {"name": "oven"}, "arguments": {"heat": 200}}]),
        reply([{"type": "tool_use", "name": "oven", "input": {"heat": 200}}]),
        reply([{"type": "tool_call", "value": json.dumps(FUNCTION)}]),
        {"from": "function_call", "value": json.dumps([FUNCTION])},
        {"from": "function_call", "value": f"<tool_call>\n{json.dumps(FUNCTION)}\n</tool_call>"},
    ],
)
def test_a_call_keeps_its_arguments(message):
    assert text_of({"messages": [message]}) == f"␞assistant\n\n{CALLS}"


@pytest.mark.parametrize("form", ["{}", "<tool_call>{}</tool_call>"])
def test_a_thought_before_a_call_is_its_reasoning(form):
    value = "<think>\nIt is cold.\n</think>\n" + form.format(json.dumps(FUNCTION))
    text = text_of(shared(("function_call", value)))
    assert text == f"␞assistant\n\n␞reasoning\nIt is cold.\n{CALLS}"


def test_parts_may_hold_reasoning_and_results():
    result = {"type": "tool_result", "tool_use_id": "c1", "content": "Hot"}
    parts = [
        {"type": "thinking", "thinking": "So.", "signature": "x"},
        {"type": "text", "text": "Go"},
    ]
    assert text_of(chat([result], parts)) == (
        '␞tool\nHot\n␞details\n{"tool_call_id": "c1"}\n␞assistant\nGo\n␞reasoning\nSo.'
    )


def test_bare_schemas_are_stored_as_they_are_and_reach_a_template_as_functions(tmp_path):
    schema = TOOLS[0]["function"]
    renamed = {"input_schema" if key == "parameters" else key: schema[key] for key in schema}
    tools = [schema, {"type": "function", **schema}, renamed, TOOLS[0]]
    for tool in tools:
        for name in ("tools", "functions"):
            text = text_of(PLAIN | {name: json.dumps([tool])})
            assert text == f"␞tools\n{json.dumps([tool])}\n{ASKED}"
    records = [PLAIN | {"tools": json.dumps([tool])} for tool in tools]
    train = build_chats(tmp_path, records).open()["train"]
    assert [train.text(number) for number in range(4)] == [train.text(3)] * 4
    assert json.dumps(TOOLS[0]) in train.text(3)


UNREAD = {
    "context": PLAIN | {"context": "Rye"},
    "documents": PLAIN | {"documents": [{"title": "Rye", "text": "Dense"}]},
    "history": PLAIN | {"history": [["Hello", "Welcome."]]},
    "systemPrompt": PLAIN | {"systemPrompt": "Whisper"},
    "system_prompt": chat("Bake it?", "For an hour.", system="Shout")
    | {"system_prompt": "Whisper"},
    "backstory": PLAIN | {"backstory": "The oven has been cold since Monday."},
    "背景": PLAIN | {"背景": "烤箱从周一起就是冷的"},
    "extra": PLAIN | {"extra": {"n": 1, "deep": [{"why": "The oven is cold."}]}},
    "sources": PLAIN | {"sources": ["Bread needs heat. " * 20]},
    "label": PLAIN | {"label": 0},
    "is_correct": PLAIN | {"is_correct": False},
    "skip": PLAIN | {"skip": True},
    "chosen": PLAIN | {"chosen": "Overnight.", "rejected": "No."},
    "reasoning": {"prompt": "Bake it?", "response": "For an hour.", "reasoning": "Rye"},
    "backprop": answered(backprop=False),
    "loss_mask": answered(loss_mask=0),
    "mask": answered(mask=1),
    "trainable": answered(trainable="no"),
    "channel": answered(channel="analysis"),
    "scratch": answered(scratch="Let me see first."),
    "train": answered([{"type": "text", "text": "For an hour.", "train": False}]),
    "payload": answered(None, tool_calls=[{"name": "oven", "payload": {"heat": 200}}]),
    "tool_calls": {"messages": [QUESTION | {"tool_calls": [CALLED]}, reply()]},
}


@pytest.mark.parametrize("name", UNREAD)
def test_a_field_that_may_belong_to_the_chat_is_not_passed_over(name):
    assert unread_in(UNREAD[name]) == {name}
    assert "Bake it?" in text_of(UNREAD[name], ignored=[name])


@pytest.mark.parametrize(("name", "write"), [("a.jsonl", jsonl), ("a.parquet", parquet)])
def test_such_a_field_stops_a_build_that_skips_bad_records(read, name, write):
    content = write([PLAIN | {"backstory": None}, UNREAD["backstory"]])
    message = (
        rf'{name}, \w+ 2: "backstory" .*`chat: {{ignore: \["backstory"\]}}` on .* source "web"'
    )
    with pytest.raises(InputError, match=message):
        read(name, content, max_bad_records=9, chat=True)
    assert read(name, content, chat={"ignore": ["backstory"]}) == [ASKED] * 2


@pytest.mark.parametrize(
    "record",
    [
        PLAIN | {"id": "a b c", "prompt_id": "f3", "source": "The big book of bread", "score": 0},
        PLAIN | {"category": "Food and drink", "model": "m", "num_turns": 2, "vector": [0.1, 0.0]},
        PLAIN | {"metadata": {"note": "Checked by two bakers."}, "flagged": False, "images": []},
        PLAIN | {"prompt": "Bake  it?\n", "solution": "For an hour.", "context": "", "tools": "[]"},
        PLAIN | {"text": "Below is a task.\n\n### Task:\nBake it?\n\n### Reply:\nFor an hour."},
        answered(toxic=False, country="Isle of Man", header={"agent": "A web browser"}, turn=1),
    ],
)
def test_ids_sources_scores_and_copies_stop_nothing(record):
    assert text_of(record) == ASKED


@pytest.mark.parametrize(
    "record",
    [
        PLAIN | {"images": ["loaf"]},
        PLAIN | {"audio_path": "crust"},
        PLAIN | {"figure": "loaf.png"},
        PLAIN | {"image": {"bytes": b"\x89PNG", "path": None}},
        {"messages": [QUESTION | {"images": ["aGk="]}, reply()]},
    ],
)
def test_a_chat_about_an_image_is_a_bad_record(read, record):
    with pytest.raises(InputError, match=r"holds an image.*chat\.ignore"):
        read("a.parquet", parquet([record]), chat=True)


def as_json(values):
    return pa.array([json.dumps(value) for value in values], pa.json_())


def one_list(items):
    return pa.ListArray.from_arrays([0, len(items)], items)


@pytest.mark.parametrize(("name", "write"), [("a.parquet", parquet), ("a.arrow", arrow)])
def test_json_columns_are_decoded_at_any_depth(read, name, write):
    schema = {"type": "object", "default": None}
    function = pa.StructArray.from_arrays(
        [pa.array(["f"]), as_json([schema])], ["name", "parameters"]
    )
    tools = one_list(pa.StructArray.from_arrays([function], ["function"]))
    contents = [[{"type": "text", "text": 'A "bun"\n'}], "Ü\\"]
    inner = pa.StructArray.from_arrays(
        [pa.array(["user", "assistant"]), as_json(contents)], ["role", "content"]
    )
    messages = chat(*contents)["messages"]
    listed = json.dumps([{"function": {"name": "f", "parameters": schema}}])
    for column in (one_list(inner), one_list(as_json(messages)), as_json([messages])):
        table = pa.table({"messages": column, "tools": tools, "system": as_json(["Be\nkind."])})
        assert read(name, write(table), chat=True) == [
            f'␞tools\n{listed}\n␞system\nBe\nkind.\n␞user\nA "bun"\n\n␞assistant\nÜ\\'
        ]


@pytest.mark.parametrize("text", ["3.10", '{"heat":200}', "[1, 2]"])
def test_a_reply_that_datasets_took_for_json_keeps_its_spelling(read, text):
    contents = pa.array(['"Bake it?"', text], pa.json_())
    inner = pa.StructArray.from_arrays(
        [pa.array(["user", "assistant"]), contents], ["role", "content"]
    )
    table = pa.table({"messages": one_list(inner)})
    assert read("a.parquet", parquet(table), chat=True) == [f"␞user\nBake it?\n␞assistant\n{text}"]


def test_a_json_column_gives_plain_text_too(read):
    table = pa.table({"text": as_json(['A "bun"\n', {"a": 1}, None]), "n": as_json([1, 2, 3])})
    assert read("a.parquet", parquet(table)) == ['A "bun"\n', '{"a": 1}']
    where = [{"field": "n", "value": 1}]
    assert read("a.parquet", parquet(table), where=where) == ['A "bun"\n']
