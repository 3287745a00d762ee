"""A Hub dataset without a card gets the splits that `datasets` would give it."""

import os
import random
from types import SimpleNamespace

import pytest

from support.corpora import write
from tokenmill.sources.hub import splits_of_files
from tokenmill.sources.model import Hub

pytestmark = pytest.mark.interop
FOLDERS = ["", "", "data/", "data/", "en/", "train/", "x/dev-1/", "my_test/", "contest/"]
STEMS = ["a", "train", "b.valid", "eval2", "latest", "train-00000-of-00001", "x-00001-of-00002"]


def test_random_layouts(tmp_path):
    from datasets.data_files import DataFilesDict, get_data_patterns

    rng = random.Random(0)
    for number in range(150):
        names = {f"{rng.choice(FOLDERS)}{rng.choice(STEMS)}.jsonl" for _ in range(3)}
        folder = write(tmp_path / str(number), dict.fromkeys(names, "{}"))
        found = DataFilesDict.from_patterns(get_data_patterns(folder), base_path=folder)
        theirs = {os.path.relpath(f, folder): str(split) for split in found for f in found[split]}
        repository = SimpleNamespace(files=dict.fromkeys(names), card={})
        assert splits_of_files(Hub(dataset="org/set"), repository) == theirs
