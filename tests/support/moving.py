"""A corpus in which no token occurs twice, so that a row says exactly what it holds."""

import itertools
import json
import random

import tokenizers

import tokenmill
from support.building import build
from support.corpora import jsonl

WORDS = 60_000


def word_tokenizer(folder):
    vocabulary = {f"w{number}": number for number in range(WORDS)} | {"<unk>": WORDS}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(["<unk>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    return {"load": str(folder)}


class Corpus:
    """Two sources of files, which a test changes and publishes. A word's id is its number."""

    def __init__(self, folder, tokenizer, seed=0, store=None):
        self.folder, self.random, self.files = folder, random.Random(seed), {}
        self.store, self._tokenizer = store or folder / "store", tokenizer
        self._words, self._names = itertools.count(), itertools.count()

    def record(self, length=None):
        length = length or self.random.choice([1, 5, 20, 20, 45, 45, 150])
        words = itertools.islice(self._words, self.random.randint(1 + length // 2, length))
        text, score = " ".join(f"w{n}" for n in words), self.random.random()
        return {"text": text, "score": score, "id": f"k{self.random.randrange(10)}"}

    def add_file(self, source, documents, length=None):
        name = f"{source}/{self.random.randrange(1000):03}-{next(self._names)}.jsonl"
        self.files[name] = [self.record(length) for _ in range(documents)]
        return name

    def publish(self, source=None, **settings):
        for path in self.folder.glob("[ab]/*"):
            path.unlink()
        for name, records in self.files.items():
            (self.folder / name).parent.mkdir(exist_ok=True, parents=True)
            (self.folder / name).write_bytes(jsonl(records))
        names = sorted({name[0] for name in self.files})
        sources = [{"name": n, "path": str(self.folder / n)} | (source or {}) for n in names]
        own = {"tokenizer": self._tokenizer, "framing": "none", "shard_size": "12kB"}
        self.built = build(self.store, sources, allow_shrink=True, **own | settings)
        return tokenmill.open_dataset(self.built.folder, version=self.built.version)


def tokens_in(split):
    return split.tokens(0, split.token_count).tolist()


def rows_of(batches):
    return [
        row[:length]
        for batch in batches
        for row, length in zip(batch.inputs.tolist(), batch.lengths, strict=True)
        if length
    ]


def take(loader, steps):
    return rows_of(itertools.islice(loader, steps))


def flat(rows):
    return list(itertools.chain.from_iterable(rows))


def saved(loader):
    return json.loads(json.dumps(loader.state_dict()))


def moved(data, state, *arguments, **options):
    loader = data.loader(*arguments, **options)
    loader.load_state_dict(state, move_on=True)
    return loader
