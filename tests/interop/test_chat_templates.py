"""Every stock template of TRL: ids beside `apply_chat_template`, and masks beside their text."""

import re
from datetime import datetime
from importlib.metadata import distribution
from types import SimpleNamespace

import numpy as np
import pytest

import tokenmill
from support.chats import WITH_CALL, build_chats, chat, chats, trained_runs, trained_texts
from support.corpora import texts
from tokenmill.corpus.texts import texts_of
from tokenmill.pipeline.encode import ShardEncoder
from tokenmill.tokenizer.chat.records import read_conversation
from tokenmill.tokenizer.rendering import Rendering, renderer_for

pytestmark = pytest.mark.interop

CONTROL = (
    r"<[|｜][^<>\s'\"{}]+>|<[a-z_]+\|>|<(?:start|end)_of_\w+>|\[/?[A-Z_]{4,}\]|\[gMASK\]|<sop>"
)
IM_END = "<|im_end|>"
# The first pattern that matches a template's name gives what ends a reply, and the last reply.
ENDINGS = {
    "cohere2": ["<|END_RESPONSE|><|END_OF_TURN_TOKEN|>"] * 2,
    "cohere": ["<|END_OF_TURN_TOKEN|>"] * 2,
    "deepseek": ["<｜end▁of▁sentence｜>"] * 2,
    "diffusion_gemma|gemma4": ["<turn|>"] * 2,
    "gemma": ["<end_of_turn>"] * 2,
    "glm": ["<|user|>"] * 2,
    "gptoss": ["<|end|>", "<|return|>"],
    "idefics|smolvlm": ["<end_of_utterance>"] * 2,
    "inkling": ["<|end_message|><|content_model_end_sampling|>"] * 2,
    "laguna_v[34]": ["</assistant>"] * 2,
    "laguna": ["\n</assistant>"] * 2,
    "llama3": ["<|eot_id|>"] * 2,
    "llava|mistral": ["</s>"] * 2,
    "muse": ["<|eot|>"] * 2,
    "olmo3_instruct.*training": [IM_END] * 2,
    "olmo3": [IM_END, "</s>"],
    "phi3|phi4_mini": ["<|end|>"] * 2,
    "lfm2|nemotron|phi4|qwen|smollm": [IM_END] * 2,
}
CALLS = {
    "gemma4": '<|tool_call>call:weather{city:<|"|>Lima<|"|>}<tool_call|><|tool_response>',
    "gptoss": ' to=functions.weather<|channel|>commentary json<|message|>{"city": "Lima"}<|call|>',
    "llama3_1": '{"name": "weather", "parameters": {"city": "Lima"}}<|eot_id|>',
    "mistral_large_4": '[TOOL_CALLS]weather[ARGS]{"city": "Lima"}</s>',
    "olmo3_instruct": f'<function_calls>weather(city="Lima")</function_calls>{IM_END}',
    "qwen3": '<tool_call>\n{"name": "weather", "arguments": {"city": "Lima"}}\n</tool_call>'
    + IM_END,
}
WANT_PARTS = re.compile(r"idefics|llava|smolvlm(?!_v2)")  # These are made for images.


@pytest.fixture(scope="module")
def templates(tmp_path_factory):
    """Each template by its name, with a tokenizer that has the control tokens of all."""
    from transformers import AutoTokenizer

    paths = distribution("trl").locate_file("trl/chat_templates").glob("*.jinja")
    sources = {path.stem: path.read_text("utf-8") for path in sorted(paths)}
    assert len(sources) >= 26 and CALLS.keys() <= sources.keys()
    tokenizer = tokenmill.train_tokenizer(
        [*texts(20), "user\n\nassistant\n\n \n" * 50],
        vocab_size=700,
        special_tokens={"bos": "<s>", "eos": "</s>"},
        extra_special_tokens=sorted(set(re.findall(CONTROL, "\n".join(sources.values())))),
    )
    tokenizer.save(folder := tmp_path_factory.mktemp("tokenizer"))
    peer = AutoTokenizer.from_pretrained(folder)
    with pytest.MonkeyPatch.context() as patch:
        today = SimpleNamespace(now=lambda: datetime(2026, 1, 1))
        patch.setattr("transformers.utils.chat_template_utils.datetime", today)
        yield {name: Template(name, text, tokenizer, peer) for name, text in sources.items()}


class Template:
    def __init__(self, name, source, tokenizer, peer):
        self.name, self.source, self.tokenizer, self.peer = name, source, tokenizer, peer
        self.endings = next(both for family, both in ENDINGS.items() if re.match(family, name))

    def their_ids(self, record):
        messages = record["messages"]
        if WANT_PARTS.match(self.name):
            messages = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in messages]
        return self.peer.apply_chat_template(
            messages, record.get("tools"), chat_template=self.source, return_dict=False
        )

    def trained(self, record, train_on="assistant"):
        """Checks the ids, and gives the trained texts, or the cause if it is a bad record."""
        rendering = Rendering(chat_templates=(("default", self.source),), train_on=train_on)
        encoder = ShardEncoder(self.tokenizer, "none", False, rendering)
        document = read_conversation(record, None, set()).as_text().encode()
        ids = np.concatenate(list(encoder.encode(texts_of([document]))))
        if encoder.drops:
            return encoder.drops[0].why
        theirs = self.their_ids(record)
        if re.match("glm(?!.*training)", self.name):  # It writes nothing after the last reply.
            theirs.append(self.tokenizer.id("<|user|>"))
        assert ids.tolist() == theirs, self.name
        stops = renderer_for(self.tokenizer, rendering).stop_ids
        if self.endings[1].endswith(tuple(self.peer.get_added_vocab())):
            assert ids[encoder.masks[0]][-1] == stops[0], self.name
        return list(map(self.tokenizer.decode, trained_runs(ids, encoder.masks[0])))


def without_space(runs):
    """A header's last space may be in one token with the start of the reply."""
    return [run.lstrip() for run in runs]


def test_replies_and_their_endings_are_trained_on(templates):
    from jinja2 import TemplateError

    for name, template in templates.items():
        first, last = template.endings
        wanted = [f"Grüße 🙂{first}", f"assistant{last}"]
        record = chat("Hi", "Grüße 🙂", "assistant", "assistant")
        assert without_space(template.trained(record)) == wanted, name
        assert without_space(template.trained(record, "last")) == wanted[1:], name

        record = chat("Hi", "Grüße 🙂", "assistant", "assistant", system="Be brief.")
        if isinstance(found := template.trained(record), list):
            assert without_space(found) == wanted, name
        elif "refuses it" in found:
            with pytest.raises(TemplateError):
                template.their_ids(record)
        else:
            assert "Be brief." not in template.peer.decode(template.their_ids(record)), name


def test_a_tool_call_is_trained_on_unless_the_template_cannot_write_it(templates):
    written = 0
    for name, template in templates.items():
        if isinstance(found := template.trained(WITH_CALL), str):
            try:
                theirs = template.peer.decode(template.their_ids(WITH_CALL))
            except Exception:
                theirs = ""
            assert not ("Lima" in theirs and "Tells the weather" in theirs), (name, found)
            assert name not in CALLS
            continue
        call, answer = found
        assert re.fullmatch(r"(?s).*weather.*Lima.*>", call), name
        assert not re.search("Drizzle|raining|Tells|assistant\n", call), name
        assert call == CALLS.get(name, call)
        assert answer.lstrip() == f"A little.{template.endings[1]}", name
        written += 1
    assert written > len(templates) / 2


def test_reasoning_is_trained_on_where_the_template_keeps_it(templates):
    record = chat(
        "One?", "<think>\nOld\n</think>\n\nFirst", "Two?", "<think>\nNew\n</think>\n\nNext"
    )
    assert without_space(templates["qwen3"].trained(record)) == [
        f"First{IM_END}",
        f"<think>\nNew\n</think>\n\nNext{IM_END}",
    ]
    for name, template in templates.items():
        found, shown = template.trained(record), template.peer.decode(template.their_ids(record))
        if "New" not in shown:
            assert "leaves out the reasoning of its last reply" in found, name
            continue
        assert isinstance(found, list), (name, found)
        for word in ("Old", "First", "New", "Next"):
            assert (word in "".join(found)) == (word in shown), name
        assert not re.search(r"One\?|Two\?", "".join(found)), name


def test_a_published_template_serves_the_model(tmp_path):
    from transformers import AutoTokenizer

    records = [WITH_CALL, *chats(20)]
    built = build_chats(tmp_path, records)
    peer = AutoTokenizer.from_pretrained(
        f"{built.folder}/{built.manifest['tokenizer_path']}".removesuffix("tokenizer.json")
    )
    assert built.documents() == [
        peer.apply_chat_template(one["messages"], one.get("tools"), return_dict=False)
        for one in records
    ]


def test_a_real_chat_model(tmp_path, pretrained):
    from transformers import PreTrainedTokenizerFast

    folder = pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", common=False)
    records = [chat("Is 1984 long?", "No, 328 pages."), *chats(50)]
    records = [one for one in records if "<|endoftext|>" not in str(one)]  # That stays text.
    built = build_chats(tmp_path, records, tokenizer={"load": folder})
    peer = PreTrainedTokenizerFast.from_pretrained(folder)
    assert built.documents() == [
        peer.apply_chat_template(one["messages"], return_dict=False) for one in records
    ]
    assert trained_texts(built.open()) == [f"No, 328 pages.{IM_END}"]
