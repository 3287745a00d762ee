"""A Hub dataset without a card gets the splits that `datasets` would give it."""

import os
import random

import pytest

from support.corpora import write
from tokenmill.sources.listing.hub import choose_files
from tokenmill.sources.settings import Hub
from tokenmill.storage.hub import Repository

pytestmark = pytest.mark.interop
FOLDERS = ["", "", "data/", "data/", "en/", "train/", "x/dev-1/", "my_test/", "contest/"]
STEMS = ["a", "train", "b.valid", "eval2", "latest", "train-00000-of-00001", "x-00001-of-00002"]


def test_random_layouts(tmp_path, hub):
    from datasets.data_files import DataFilesDict, get_data_patterns

    rng = random.Random(0)
    for number in range(150):
        names = {f"{rng.choice(FOLDERS)}{rng.choice(STEMS)}.jsonl" for _ in range(3)}
        folder = write(tmp_path / str(number), dict.fromkeys(names, "{}"))
        found = DataFilesDict.from_patterns(get_data_patterns(folder), base_path=folder)
        theirs = {os.path.relpath(f, folder): str(split) for split in found for f in found[split]}
        hub.commit("org/set", dict.fromkeys(names, b"{}"))
        repository = Repository("dataset", "org/set", None)
        assert choose_files(Hub(dataset="org/set"), repository) == theirs
