"""A job that reads a dataset's folder while builds go on publishing to it."""

import itertools
import json
import shutil
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

import tokenmill
from support.building import build
from support.corpora import jsonl, texts, write
from tokenmill import DatasetError, StorageError, UsageError, storage


def rows(loader, steps=10):
    return [row for batch in itertools.islice(loader, steps) for row in batch.inputs.tolist()]


@pytest.fixture
def publish(any_store, data, small_tokenizer):
    def with_one_more_file(**settings):
        number = len(list(data.iterdir()))
        write(data, {f"{number}.jsonl": jsonl(texts(100, number))})
        sources = [{"name": name, "path": str(data)} for name in ("a", "b")]
        return build(any_store, sources, tokenizer=small_tokenizer, **settings)

    return with_one_more_file


@pytest.fixture
def only_get_object(monkeypatch):
    """Answers as S3 does without s3:ListBucket: no listing, and 403 for what is missing."""

    def restrict():
        def denied(*_, **__):
            raise StorageError("access denied")

        def guarded(read):
            return lambda url, *more, **named: (
                read(url, *more, **named) if storage.stat(url) else denied()
            )

        monkeypatch.setattr(storage, "walk", denied)
        monkeypatch.setattr(storage, "read", guarded(storage.read))
        monkeypatch.setattr(storage, "read_if_present", guarded(storage.read_if_present))

    return restrict


def train_loader(folder, **options):
    return tokenmill.open_dataset(folder)["train"].loader(16, 4, **options)


def test_a_state_goes_on_in_its_own_version(publish, only_get_object):
    first = publish()
    loader = train_loader(first.folder)
    batch = list(itertools.islice(loader, 5))[-1]
    assert batch.state == loader.state_dict()
    state, wanted = json.loads(json.dumps(batch.state)), rows(loader)
    for _ in range(5):
        publish()
    only_get_object()
    resumed = tokenmill.open_dataset(first.folder)["train"].loader(16, 8, rank=0, world_size=1)
    resumed.load_state_dict(state)
    assert rows(resumed, 5) == wanted
    named = tokenmill.open_dataset(first.folder, version=first.version[:8])
    assert rows(named["train"].loader(16, 4, start=batch.consumed)) == wanted
    with pytest.raises(UsageError, match="is not a version"):
        tokenmill.open_dataset(first.folder, version="0123abcd")


@pytest.mark.parametrize("by_recipe", [True, False])
def test_a_mixture_goes_on_with_the_weights_of_its_own_version(publish, by_recipe):
    def loader():
        dataset = tokenmill.open_dataset(folder)
        parts = {dataset["train"].source(name): 1 for name in "ab"}
        return (dataset.mixture() if by_recipe else tokenmill.mix(parts)).loader(16, 4)

    folder = publish(mixture={"tokens": 9999, "weights": {"a": 1, "b": 3}}).folder
    first = loader()
    state, wanted = next(iter(first)).state, rows(first)
    publish(mixture={"tokens": 5555, "weights": {"b": 1}})
    resumed = loader()
    resumed.load_state_dict(state)
    assert rows(resumed) == wanted


def test_a_bare_start_is_taken_only_while_there_has_been_one_version(publish, only_get_object):
    first = publish()
    assert train_loader(first.folder, start=20).start == 20
    second = publish()
    only_get_object()
    line = rf'load_state_dict.*open_dataset\(".*", version="{second.version[:12]}"\)'
    with pytest.raises(UsageError, match=line):
        train_loader(first.folder, start=20)
    loader = train_loader(first.folder)
    with pytest.raises(UsageError, match=line):
        loader.start = 20
    seen = rows(loader)
    loader.start = 20  # It has counted this position itself.
    assert rows(loader, 5) == seen[20:]


def test_a_state_whose_version_is_gone_says_so(publish, cli, any_store):
    first = publish()
    state = next(iter(train_loader(first.folder))).state
    publish()
    cli("gc", any_store, "--keep", 1, "--grace-days", 0, "--delete")
    with pytest.raises(DatasetError, match=rf"{first.version[:12]}.*gc has removed.*pin"):
        train_loader(first.folder).load_state_dict(state)


def test_ranks_on_either_side_of_a_publish_do_not_train(publish):
    folder = publish().folder
    early = train_loader(folder, rank=0, world_size=2)
    second = publish()
    state = next(iter(early)).state
    late = train_loader(folder, rank=1, world_size=2)
    with pytest.raises(UsageError, match=f'another rank.*version="{second.version[:12]}"'):
        rows(late)
    late.load_state_dict(state)
    assert next(iter(late)).state == next(iter(early)).state
    for number in (1, 2):
        entry = json.loads(storage.read(url := f"{folder}/log/{number}.json"))
        entry["time"] = (datetime.now(UTC) - timedelta(hours=4 - number)).isoformat()
        storage.write(url, json.dumps(entry).encode())
    assert rows(train_loader(folder, rank=1, world_size=2))


def test_a_copy_without_a_log_needs_its_version_named(shared, tmp_path):
    copy = shutil.copytree(shared.folder, tmp_path / "copy")
    shutil.rmtree(Path(copy, "log"))
    with pytest.raises(UsageError, match="has no log"):
        train_loader(copy, start=4)
    assert tokenmill.open_dataset(copy, version=shared.version[:6]).version == shared.version


@pytest.mark.parametrize("variable", ["WORLD_SIZE", "SLURM_NTASKS", "OMPI_COMM_WORLD_SIZE"])
def test_one_of_several_processes_must_name_its_rank(mixed, monkeypatch, variable):
    monkeypatch.setenv(variable, "2")
    web = mixed.open()["train"].source("web")
    for data in (web, tokenmill.mix({web: 1})):
        with pytest.raises(UsageError, match=f"{variable} is 2.*rank=0, world_size=1"):
            rows(data.loader(16, 4))
        with pytest.raises(UsageError, match="several processes"):
            data.loader(16, 4).get_batch(2)
        assert rows(data.loader(16, 4, rank=0, world_size=1))
    assert rows(web.evaluation(16, 4))
