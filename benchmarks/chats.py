"""Chats to ids and loss masks on one core, beside `apply_chat_template`."""

import itertools
import os
import time
from importlib.metadata import distribution
from typing import Any

import numpy as np

import tokenmill
from bench import Bench
from cleaning import sample
from measure import row, table
from support.chats import chat
from tokenmill.corpus.texts import texts_of
from tokenmill.pipeline.encode import ShardEncoder
from tokenmill.tokenizer.chat.records import read_conversation
from tokenmill.tokenizer.rendering import Rendering

_BYTES = 20 * 10**6
# `transformers` finds a mask only in a template with generation tags, so TRL's has them.
_TEMPLATE = "trl/chat_templates/qwen2_5_training.jinja"


def _records(bench: Bench, message_size: int) -> list[dict[str, Any]]:
    """Cuts the corpus into chats of two exchanges."""
    text = "\n".join(sample(bench, _BYTES))
    said = (text[at : at + message_size].strip() or "." for at in range(0, len(text), message_size))
    return [chat(*contents) for contents in zip(*[said] * 4, strict=False)]


def chats(bench: Bench) -> None:
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    from transformers import AutoTokenizer

    template, folder = distribution("trl").locate_file(_TEMPLATE).read_text(), bench.empty("chat")
    controls = ["<|im_start|>", "<|im_end|>"]
    tokenizer = tokenmill.load_tokenizer(bench.gpt2, extra_special_tokens=controls)
    tokenizer.save(folder)
    peer = AutoTokenizer.from_pretrained(folder, chat_template=template)
    rendering = Rendering(chat_templates=(("default", template),), train_on="assistant")

    def ours(records: list[dict[str, Any]]) -> Any:
        encoder = ShardEncoder(tokenizer, "none", False, rendering)
        documents = [read_conversation(one, None, set()).as_text().encode() for one in records]
        return np.concatenate(list(encoder.encode(texts_of(documents))))

    def theirs(records: list[dict[str, Any]]) -> Any:
        options = {"return_dict": True, "return_assistant_tokens_mask": True}
        batches = (records[at : at + 1000] for at in range(0, len(records), 1000))
        found = [
            peer.apply_chat_template([one["messages"] for one in batch], **options)["input_ids"]
            for batch in batches
        ]
        return list(itertools.chain.from_iterable(found))

    header = "characters in a message", "tokenmill", "`apply_chat_template`", "times"
    table("Chats with masks on one core, in MB/s", *header)
    for message_size in (200, 1000):
        records, speeds, results = _records(bench, message_size), [], []
        size = sum(len(m["content"].encode()) for one in records for m in one["messages"]) / 1e6
        for work in (ours, theirs):
            work(records[:2])
            started = time.process_time()
            results.append(work(records))
            speeds.append(size / (time.process_time() - started))
        assert np.array_equal(results[0], np.concatenate(results[1])), "the ids differ"
        row(message_size, *speeds, speeds[0] / speeds[1])
