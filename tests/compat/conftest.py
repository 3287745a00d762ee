"""Copies of the frozen files. Tests in this folder use only tokenmill's public interface."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

HERE = Path(__file__).parent


@pytest.fixture(scope="session")
def copy_of(tmp_path_factory):
    """Copies a frozen folder. Its files count as just written, whenever they were checked out."""

    def copy(name):
        target = tmp_path_factory.mktemp("frozen") / name
        return shutil.copytree(HERE / name, target, copy_function=shutil.copyfile)

    return copy


@pytest.fixture
def frozen(copy_of):
    return copy_of("store-v1")


@pytest.fixture
def inputs(copy_of):
    return copy_of("inputs")


@pytest.fixture
def stories(frozen):
    return frozen / "datasets" / "stories"


@pytest.fixture
def train_ids(stories):
    """The ids of the stories' train split, read without tokenmill."""
    shards = json.loads((stories / "manifest.json").read_bytes())["splits"]["train"]["shards"]
    return np.concatenate(
        [np.fromfile(stories / shard["path"], "<u2") for shard in shards]
    ).tolist()


@pytest.fixture(scope="session")
def assert_holds():
    """Compares JSON with what the release gave. It may have more keys; a type means any value."""

    def compare(found, released, where="the result"):
        if isinstance(released, type):
            assert isinstance(found, released), where
        elif isinstance(released, dict) and released:
            assert released.keys() <= found.keys(), where
            for key, value in released.items():
                compare(found[key], value, f"{where}.{key}")
        elif isinstance(released, list):
            assert len(found) == len(released), where
            for number, value in enumerate(released):
                compare(found[number], value, f"{where}[{number}]")
        else:
            assert found == released, where

    return compare
