"""Public and requester-pays buckets, as sources and as the homes of datasets."""

import pickle

import pytest

import tokenmill
from support.building import build, contents
from support.corpora import write
from tokenmill import StorageError, UsageError


@pytest.fixture(params=["anonymous", "requester_pays"])
def switch(request):
    return request.param


def require(switch, aws, monkeypatch):
    """Sets up the bucket and the machine so that only a reader with this switch gets in."""
    if switch == "anonymous":
        aws.public = True
        monkeypatch.delenv("AWS_ACCESS_KEY_ID")
        monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    else:
        aws.requester_pays = True


def test_a_source_is_read_and_gives_the_same_version(s3, aws, switch, tmp_path, monkeypatch):
    write(s3, {"in/a.txt": "Some text."})
    usual = build(tmp_path / "usual", f"{s3}/in/*.txt")
    require(switch, aws, monkeypatch)
    with pytest.raises(StorageError, match=f"`{switch}`"):
        build(tmp_path / "refused", f"{s3}/in/*.txt")
    built = build(tmp_path / "store", {"path": f"{s3}/in/*.txt", switch: True})
    assert (built.texts(), built.version) == (["Some text."], usual.version)


def test_a_dataset_is_read_also_by_a_pickled_copy(s3, aws, switch, store, data, monkeypatch):
    built = build(store, write(data, {"a.txt": "Some text."}))
    write(s3, contents(built.folder))
    require(switch, aws, monkeypatch)
    with pytest.raises(StorageError, match=f"`{switch}`"):
        tokenmill.open_dataset(s3)
    dataset = pickle.loads(pickle.dumps(tokenmill.open_dataset(s3, cache_size=0, **{switch: True})))
    assert dataset["train"].document(0).tolist() == built.documents()[0]


def test_nobody_is_anonymous_and_has_an_account(store, data):
    for other in ({"requester_pays": True}, {"profile": "mine"}):
        with pytest.raises(UsageError, match="anonymous uses no AWS account"):
            build(store, {"path": str(data), "anonymous": True, **other})
    with pytest.raises(UsageError, match="cannot pay"):
        tokenmill.open_dataset(store, anonymous=True, requester_pays=True)


def test_a_switch_on_a_source_that_is_not_on_s3_is_warned_of(warned, switch):
    assert f"`{switch}` has no effect" in warned({"a.txt": "a"}, **{switch: True})[1]
