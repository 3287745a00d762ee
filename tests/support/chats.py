"""Made-up chats, and what a dataset trains on in them."""

import itertools

import numpy as np

from support.building import build
from support.corpora import jsonl, texts, write

TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "weather",
            "description": "Tells the weather.",
            "parameters": {
                "type": "object",
                "properties": {"city": {"type": "string", "description": "The city."}},
                "required": ["city"],
            },
        },
    }
]
CALL = {
    "id": "call12345",
    "type": "function",
    "function": {"name": "weather", "arguments": {"city": "Lima"}},
}
WITH_CALL = {
    "tools": TOOLS,
    "messages": [
        {"role": "user", "content": "Is it raining?"},
        {"role": "assistant", "content": "", "tool_calls": [CALL]},
        {"role": "tool", "name": "weather", "tool_call_id": "call12345", "content": "Drizzle"},
        {"role": "assistant", "content": "A little."},
    ],
}


def chat(*contents, system=None):
    """A record in which the user and the assistant take turns."""
    turns = zip(itertools.cycle(["user", "assistant"]), contents)
    turns = [*[("system", system)] * bool(system), *turns]
    return {"messages": [{"role": role, "content": content} for role, content in turns]}


def chats(count, seed=0, words=12):
    """Distinct chats of one or two exchanges."""
    said = iter(texts(4 * count, seed, words))
    return [chat(*itertools.islice(said, 2 + 2 * (number % 2))) for number in range(count)]


def build_chats(folder, records, chat=True, source=None, **settings):
    write(folder, {"chats.jsonl": jsonl(records)})
    source = {"name": "chats", "path": f"{folder}/chats.jsonl", "chat": chat, **(source or {})}
    return build(f"{folder}/store", source, **settings)


def trained_runs(ids, mask):
    """The ids of each run of tokens that are trained on."""
    runs = itertools.groupby(zip(np.asarray(ids).tolist(), mask, strict=True), lambda pair: pair[1])
    return [[number for number, _ in run] for is_trained, run in runs if is_trained]


def trained_texts(dataset, number=0):
    train = dataset["train"]
    runs = trained_runs(train.document(number), train.loss_mask(number))
    return list(map(dataset.tokenizer.decode, runs))


def whole_mask(split):
    return np.concatenate([split.loss_mask(n) for n in range(split.document_count)])
