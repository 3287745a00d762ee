"""Steps, dedup and decontamination see what a chat says, and not how it is stored."""

import json

import pytest
from hypothesis import strategies

from support.building import extracted
from support.chats import CALL, TOOLS, build_chats, chat
from support.corpora import jsonl, texts, write
from tokenmill import InputError
from tokenmill.corpus.texts import texts_of
from tokenmill.steps.dedup.minhash import signatures_of
from tokenmill.tokenizer import chat as real_text
from tokenmill.tokenizer.chat import Conversation

NOTE = "From\nbea@mill.org\tat\n93.184.216.34"
CLEAN = "From\nemail@example.com\tat\n192.0.2.1"


def calling(arguments):
    call = CALL | {"function": {"name": "send", "arguments": arguments}}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


def around(message, **more):
    first, last = chat("Go on.", "Done.")["messages"]
    return {"messages": [first, message, last], **more}


def result(content):
    return {"role": "tool", "content": content}


PLACES = {
    "a result": lambda text: around(result({"mail": text})),
    "a result as a string": lambda text: around(result(json.dumps([text], indent=1))),
    "JSON in JSON": lambda text: around(result({"body": json.dumps({"mail": text})})),
    "tags": lambda text: around(result(f"<tool_response>\n{json.dumps([text])}\n</tool_response>")),
    "an argument": lambda text: around(calling({"mail": [text]})),
    "a key": lambda text: around(calling({text: 1})),
    "a tool": lambda text: around(result("Fine"), tools=[{"name": "send", "description": text}]),
}


def after_steps(folder, records, steps):
    write(folder, {"a.jsonl": jsonl(records)})
    source = {"path": str(folder / "a.jsonl"), "chat": True, "steps": steps}
    return extracted(folder / "store", source)


@pytest.mark.parametrize("place", PLACES)
def test_steps_see_and_edit_the_strings_inside_json(tmp_path, place):
    make = PLACES[place]
    clean = after_steps(tmp_path, [make(CLEAN)], [])
    assert after_steps(tmp_path, [make(NOTE)], ["redact"]) == clean
    dropping = [{"drop_matching": {"pattern": r"\bbea@mill.org\sat"}}]
    assert after_steps(tmp_path, [make(NOTE), make(CLEAN)], dropping) == clean
    code = f"def swap(document): return document.text.replace({NOTE!r}, {CLEAN!r})"
    write(tmp_path, {"own.py": code})
    assert (
        after_steps(tmp_path, [make(NOTE)], [{"python": {"call": f"{tmp_path}/own.py:swap"}}])
        == clean
    )


def test_a_backslash_outside_json_is_text(tmp_path):
    steps = [{"replace": {"pattern": r"\n", "with": " "}}]
    [text] = after_steps(tmp_path, [chat('Open "C:\\new"\nnow', "Done.")], steps)
    assert text == '␞user\nOpen "C:\\new" now\n␞assistant\nDone.'


def test_a_chat_whose_reply_a_step_empties_is_dropped(tmp_path):
    steps = [{"replace": {"pattern": "Sorry.", "with": ""}}]
    kept = after_steps(tmp_path, [chat("Help", "Sorry."), chat("Help", "Yes")], steps)
    assert kept == ["␞user\nHelp\n␞assistant\nYes"]


def test_a_function_may_not_break_a_call(tmp_path):
    write(tmp_path, {"own.py": "def cut(document): return document.text.replace('}', '')"})
    with pytest.raises(InputError, match="breaks its JSON"):
        after_steps(
            tmp_path,
            [PLACES["an argument"](NOTE)],
            [{"python": {"call": f"{tmp_path}/own.py:cut"}}],
        )


def test_the_views_of_any_chat_lead_back_to_it(fuzz):
    pieces = strategies.sampled_from(["␞", "␞:", "\n", '"', "\\", "\n␞json\n", "é", "a", "[", "]"])
    text = strategies.lists(pieces).map("".join)

    @fuzz
    def check(data):
        said = data.draw(text)
        for _ in range(data.draw(strategies.integers(0, 5))):
            said = json.dumps(
                [said, data.draw(text)], ensure_ascii=data.draw(strategies.booleans())
            )
        conversation = Conversation([result(said), calling({"a": said})], TOOLS)
        stored = conversation.as_text()
        assert real_text.as_stored(stored, real_text.with_real_strings(stored)) == stored
        assert real_text.edit_what_was_said(conversation, str) == conversation
        assert len(real_text.searchable_text(stored.encode())) == len(stored.encode())


def test_evaluation_text_is_found_inside_json_and_across_messages(tmp_path):
    lines = "\n".join(f"line{number} é" for number in range(8))
    write(tmp_path, {"exam.jsonl": jsonl([lines, "Who grinds the corn here?\nThe miller does."])})
    records = [make(lines) for make in PLACES.values()]
    records += [chat("Who grinds the corn here?", "The miller does."), chat("Who?", "Nobody.")]
    built = build_chats(tmp_path, records, decontaminate={"sources": [f"{tmp_path}/exam.jsonl"]})
    assert built.source["dropped"] == {"contaminated": len(records) - 1}


RULES, PASSAGE, OTHER_PASSAGE, STORY = (
    " ".join(f"{stem}{number}" for number in range(300)) for stem in "rpos"
)


def similarity(*records):
    stored = [Conversation(r["messages"], r.get("tools")).as_text().encode() for r in records]
    first, second = signatures_of(texts_of(stored), 7, are_chats=True).minima
    return (first == second).mean()


@pytest.mark.parametrize(
    "records",
    [
        [chat(*texts(2, seed, 8), system=RULES) for seed in (1, 2)],
        [chat(*texts(2, seed, 8)) | {"tools": [{"description": RULES}]} for seed in (1, 2)],
        [chat(f"{RULES} Add {number} to it.", f"It is {number}.") for number in (1, 2)],
        [chat(question, "Yes.", system=RULES) for question in ("Is it red?", "Can fish swim?")],
        [chat("Is it true?", "Yes.", system=passage) for passage in (PASSAGE, OTHER_PASSAGE)],
    ],
    ids=["system prompt", "tools", "instruction", "reply", "all but a passage"],
)
def test_what_chats_share_around_their_substance_does_not_make_them_similar(records):
    assert similarity(*records) < 0.4


@pytest.mark.parametrize(
    "records",
    [
        [chat("Tell it.", STORY + end, system=RULES) for end in ("", " The end.")],
        [chat(PASSAGE + end, "Noted.") for end in ("", " Thanks.")],
        [chat(PASSAGE, STORY, system=system) for system in (None, "Be kind.")],
        [around(result(json.dumps(["é\n" * 9 + STORY], ensure_ascii=a))) for a in (True, False)],
    ],
)
def test_chats_that_differ_in_a_few_words_are_similar(records):
    assert similarity(*records) > 0.95
