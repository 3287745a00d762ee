"""Wherever a build stops, readers see a whole version and the next run finishes the same one."""

import json
import random
import subprocess
import sys
import time

import pytest

from support.building import build_recipe, contents, recipe_of
from support.corpora import jsonl, texts, write
from tokenmill import storage
from tokenmill.dataset.versions import read_manifest
from tokenmill.manage.verify import verify
from tokenmill.storage.local import DRAFT_NAME, LocalBackend
from tokenmill.storage.s3 import S3Backend


class Crash(BaseException):
    pass


class Fuse:
    """Lets so many writes reach a store. All later ones fail, as after a kill."""

    def __init__(self, patch, writes):
        self.left, self.writes = writes, 0
        for backend, names in (
            (LocalBackend, ["commit_draft", "remove"]),
            (S3Backend, ["write", "compare_and_swap", "remove"]),
        ):
            for name in names:
                patch.setattr(backend, name, self.guarded(getattr(backend, name)))

    def guarded(self, operation):
        def write(*arguments):
            self.left -= 1
            self.writes += 1
            if self.left < 0:
                raise Crash
            return operation(*arguments)

        return write


def published(folder):
    """All of a dataset but its log, which holds times, and drafts, which gc removes."""
    files = contents(folder).items()
    return {n: data for n, data in files if not (n.startswith("log/") or DRAFT_NAME.search(n))}


class Scene:
    """A store with an old version, and what an unbroken build of the new one gives."""

    def __init__(self, root, data, documents):
        self.root = root
        self.recipe = recipe_of(data, shard_size=documents * 300, holdout={"validation": 0.4})
        write(data, {"a.jsonl": jsonl(texts(documents))})
        self.old = build_recipe(f"{root}/old", self.recipe)
        self.before = contents(f"{root}/old")
        write(data, {"b.jsonl": jsonl(texts(documents, 1))})

    def store(self, name):
        return write(f"{self.root}/{name}", self.before)

    def unbroken(self, store):
        self.new = build_recipe(store, self.recipe)
        self.after = published(self.new.folder)

    def check(self, store):
        folder = f"{store}/datasets/test"
        manifest = read_manifest(f"{folder}/manifest.json")
        assert manifest.version in (self.old.version, self.new.version)
        assert verify(folder, manifest).damaged == []
        entries = [name for name in storage.walk(f"{store}/work/encode") if name.endswith(".json")]
        finished = len(entries) - self.old.ran["encode"]
        resumed = build_recipe(store, self.recipe)
        assert resumed.ran.get("encode", 0) == self.new.ran["encode"] - finished
        assert published(folder) == self.after
        assert len([name for name in storage.walk(f"{folder}/log") if name.endswith(".json")]) == 2
        return manifest.version


@pytest.mark.parametrize(
    "every", [False, pytest.param(True, marks=pytest.mark.soak)], ids=["sample", "all"]
)
def test_a_build_stopped_at_each_write(any_store, data, every):
    scene = Scene(any_store, data, 12)
    store = scene.store("unbroken")
    with pytest.MonkeyPatch.context() as patch:
        fuse = Fuse(patch, 10**6)
        scene.unbroken(store)
    points = range(fuse.writes)
    if not every and any_store.startswith("s3:"):
        points = [*random.Random(0).sample(points[:-4], 3), *points[-4:]]
    seen = set()
    for point in points:
        store = scene.store(point)
        with pytest.MonkeyPatch.context() as patch, pytest.raises(Crash):
            Fuse(patch, point)
            build_recipe(store, scene.recipe)
        seen.add(scene.check(store))
    assert seen == {scene.old.version, scene.new.version}


@pytest.mark.parametrize("kills", [2, pytest.param(25, marks=pytest.mark.soak)])
@pytest.mark.flows
def test_a_build_killed_at_random_moments(any_store, data, kills):
    def start(store):
        command = [sys.executable, "-m", "support.crashing", store, json.dumps(scene.recipe)]
        process = subprocess.Popen(command, stdout=subprocess.PIPE)
        assert process.stdout.readline() == b"ready\n"
        return process

    scene, rng = Scene(any_store, data, 300), random.Random(0)
    store = scene.store("unbroken")
    began = time.monotonic()
    scene.unbroken(store)
    seconds = time.monotonic() - began + 0.5  # a new process has yet to load its libraries
    for number in range(kills):
        with start(store := scene.store(number)) as process:
            time.sleep(seconds * (number + rng.random()) / kills)
            process.kill()
        scene.check(store)
