"""The flow that rolls back, holds, releases and pins."""

import shutil

import pytest

from tokenmill.dataset import log
from tokenmill.flows.upkeep import manage_dataset


@pytest.fixture
def folder(explored, tmp_path):
    return f"{shutil.copytree(explored.store, tmp_path / 'store')}/datasets/test"


def test_each_action_is_logged_under_its_run(api, explored, folder):
    first, last = explored.first.version, explored.last.version
    for action, version, state in [
        ("pin", last[:8], (last, False, [last])),
        ("hold", None, (last, True, [last])),
        ("rollback", first[:8], (first, True, [last])),
        ("release", first[:8], (first, False, [last])),
        ("unpin", last[:8], (first, False, [])),
    ]:
        run = manage_dataset(folder, action, version, return_state=True).state_details.flow_run_id
        entry = log.head(folder)
        assert (entry.action, entry.run) == (action, f"run {run}")
        assert (entry.version, entry.held, entry.pinned) == state
        assert api.read_flow_run(run).tags == ["test"]


def test_a_stale_or_incomplete_form_changes_nothing(api, explored, folder, monkeypatch):
    def refusal(*arguments, **options):
        return manage_dataset(folder, *arguments, return_state=True, **options).message

    before = log.entries(folder)
    assert "only that can be held" in refusal("hold", explored.first.version)
    assert "Name the version to pin" in refusal("pin")
    assert "are for a rollback" in refusal("release", hold=True)
    monkeypatch.setenv("TOKENMILL_ALLOW_STORES", explored.store)
    assert "is not allowed" in refusal("hold")
    assert log.entries(folder) == before
