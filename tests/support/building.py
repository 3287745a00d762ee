"""Runs the flow's stages without Prefect, and reads the result without tokenmill's reader."""

import json
import struct
from typing import NamedTuple

import numpy as np
import tokenizers

import tokenmill
from tokenmill import storage
from tokenmill.flows.build import all_stages, read_corpus
from tokenmill.recipe import load_recipe
from tokenmill.stages.blocks import read_texts
from tokenmill.stages.build import Build
from tokenmill.stages.passes import until_done
from tokenmill.stages.result import result_of

SMALL = {"name": "test", "tokenizer": {"train": {"vocab_size": 400}}, "holdout": {}}
SWITCHES = ("retrain", "refresh", "allow_shrink", "repair", "execute")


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
    run = Build(load_recipe(recipe), str(store), **switches)
    result = result_of(run, until_done(run, all_stages))
    return Built(
        run.folder, result, json.loads(storage.read(f"{run.folder}/versions/{result.version}.json"))
    )


def build(store, sources, **settings):
    switches = {name: settings.pop(name) for name in SWITCHES if name in settings}
    return build_recipe(store, recipe_of(sources, **settings), **switches)


def extracted(store, source, **settings):
    """The documents that a source gives, before any tokenizer sees them."""
    corpus = read_corpus(Build(load_recipe(recipe_of(source, **settings)), str(store)))
    blocks = [part.block for text in corpus.sources() for part in text.parts]
    return [text.decode() for block in blocks for text in read_texts(str(store), block).to_pylist()]


def contents(folder, below=""):
    """Every file below a folder, with its bytes."""
    return {name: storage.read(file.url) for name, file in storage.walk(f"{folder}{below}").items()}


def flip(url, at=10):
    data = bytearray(storage.read(url))
    data[at] ^= 1
    storage.write(url, bytes(data))
