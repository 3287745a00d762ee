"""Runs the flow's stages with no Prefect server, and reads the result without the loader."""

import json
import struct
from typing import NamedTuple

import numpy as np
import tokenizers

import tokenmill
from tokenmill import storage
from tokenmill.corpus.job import run_and_cache
from tokenmill.corpus.runner import Runner
from tokenmill.corpus.store import Store, open_store
from tokenmill.flows.build import all_stages
from tokenmill.pipeline.build import Build, BuildOptions, build_result, run_with_restarts
from tokenmill.pipeline.extract import read_corpus
from tokenmill.recipe.files import load_recipe

SMALL = {"name": "test", "tokenizer": {"train": {"vocab_size": 400}}, "holdout": {}}
SWITCHES = ("retrain", "refresh", "allow_shrink", "allow_restore", "repair", "execute")


def one_by_one(stage, store, jobs):
    return [run_and_cache(job, store) for job in jobs]


class HookedRunner(Runner):
    """Hands each round of jobs to a test's function, which can act before or between stages."""

    def __init__(self, store, hook):
        super().__init__(store)
        self.hook = hook

    def execute(self, jobs):
        return self.hook(jobs[0].stage, self.store, jobs)


def new_build(store, recipe, execute=None, **options):
    runner = HookedRunner(Store(str(store)), execute) if execute else Runner(Store(str(store)))
    return Build(load_recipe(recipe), runner, BuildOptions(**options))


class Built(NamedTuple):
    folder: str
    result: tokenmill.BuildResult
    manifest: dict

    @property
    def version(self):
        return self.result.version

    @property
    def source(self):
        return self.manifest["sources"][0]

    @property
    def ran(self):
        return {
            stage: figures["ran"] for stage, figures in self.result.stages.items() if figures["ran"]
        }

    def shards(self, split="train"):
        return self.manifest["splits"][split]["shards"]

    def read(self, path):
        return storage.read(f"{self.folder}/{path}")

    def reference(self):
        tokenizer = tokenizers.Tokenizer.from_buffer(self.read(self.manifest["tokenizer_path"]))
        tokenizer.encode_special_tokens = True
        return tokenizer

    def documents(self, split="train"):
        """Each document's ids, by the format's description alone."""
        documents = []
        for shard in self.shards(split):
            index = self.read(shard["index_path"])
            lengths = np.frombuffer(index, "<i4", struct.unpack_from("<Q", index, 18)[0], 34)
            tokens = np.frombuffer(self.read(shard["path"]), self.manifest["dtype"])
            documents += [part.tolist() for part in np.split(tokens, np.cumsum(lengths)[:-1])]
        return documents

    def texts(self, split="train"):
        return self.reference().decode_batch(self.documents(split))

    def open(self, **options):
        return tokenmill.open_dataset(f"{self.folder}/versions/{self.version}.json", **options)


def recipe_of(sources, **settings):
    listed = sources if isinstance(sources, list) else [sources]
    return SMALL | {"sources": [s if isinstance(s, dict) else str(s) for s in listed]} | settings


def build_recipe(store, recipe, **switches):
    run = new_build(store, recipe, **switches)
    result = build_result(run, run_with_restarts(run, all_stages))
    return Built(
        run.folder, result, json.loads(storage.read(f"{run.folder}/versions/{result.version}.json"))
    )


def build(store, sources, **settings):
    switches = {name: settings.pop(name) for name in SWITCHES if name in settings}
    return build_recipe(store, recipe_of(sources, **settings), **switches)


def extracted(store, source, **settings):
    """The documents that a source gives, before any tokenizer sees them."""
    return read_texts(new_build(store, recipe_of(source, **settings)))


def read_texts(run):
    blocks = [part.block for source in read_corpus(run).sources() for part in source.blocks]
    return [text.decode() for block in blocks for text in block.read_texts(run.store).to_pylist()]


def contents(folder, below=""):
    """Every file below a folder, with its bytes."""
    return {name: storage.read(file.url) for name, file in storage.walk(f"{folder}{below}").items()}


def flip(url, at=10):
    data = bytearray(storage.read(url))
    data[at] ^= 1
    storage.write(url, bytes(data))


def tokens_of(manifest):
    """What a model sees of a version: its tokenizer and its shards."""
    dataset = tokenmill.open_dataset(manifest)
    splits = dataset.manifest["splits"].items()
    return dataset.tokenizer_sha256, {n: [s["sha256"] for s in x["shards"]] for n, x in splits}


def run_without_prefect(flow, recipe, display, store, executor, workers, **options):
    assert flow == "build_dataset", "mark this test with `flows`"
    run = Build(recipe, Runner(open_store(store, recipe.store)), BuildOptions(**options))
    return build_result(run, run_with_restarts(run, all_stages))
