"""The commands of docs/tutorial.md run in order, and do what the page says."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.interop
ROOT = Path(__file__).parent.parent.parent


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The folder as the install block leaves it."""
    path = tmp_path_factory.mktemp("tutorial")
    shutil.copy(ROOT / "examples" / "train_gpt2.py", path)
    return path


@pytest.fixture(scope="module")
def printed(folder, prefect_url):
    """Runs every block but the install, and maps each heading to what its blocks printed."""
    environment = os.environ | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "PREFECT_API_URL": prefect_url,  # spares each build the start of its own server
    }
    page = (ROOT / "docs" / "tutorial.md").read_text()
    sections = dict(re.findall(r"^## ([^\n]*)\n(.*?)(?=^## |\Z)", page, re.S | re.M))
    del sections["Install"]
    outputs = dict.fromkeys(sections, "")
    for heading, text in sections.items():
        for block in re.findall(r"```sh\n(.*?)```", text, re.S):
            done = subprocess.run(
                ["bash", "-ec", block], cwd=folder, env=environment, capture_output=True, text=True
            )
            assert done.returncode == 0, block + done.stdout + done.stderr
            outputs[heading] += done.stdout
    return outputs


def losses_by_step(output):
    found = re.findall(r"step (\d+): validation loss ([\d.]+)", output)
    return {int(step): float(loss) for step, loss in found}


def test_the_build_publishes_both_splits(printed):
    output = printed["Build the dataset"]
    assert output.startswith("Published pydocs, version ")
    assert re.findall(r"^(train|validation) ", output, re.M) == ["train", "validation"]


def test_inspect_shows_the_start_of_the_file_that_it_names(printed, folder):
    _, origin, first_line, *_ = printed["Look at the data"].splitlines()
    name = re.search(r"from pydocs: (\S+), record 1", origin)[1]
    assert first_line == (folder / "pydocs" / name).read_text("utf-8").splitlines()[0]
    assert "pydocs" in (folder / "report.html").read_text("utf-8")


def test_the_loss_falls(printed):
    losses = losses_by_step(printed["Train a model"])
    assert losses[10] < losses[0] - 0.5


def test_the_resumed_run_goes_on_from_the_checkpoint(printed):
    first, resumed = (losses_by_step(printed[h]) for h in ("Train a model", "Resume training"))
    assert list(resumed) == [10, 36]
    assert resumed[10] == first[10]
    assert resumed[36] < resumed[10]


def test_the_rebuild_reuses_the_tokenizer_and_most_shards(printed):
    output = printed["Add a file and rebuild"]
    assert re.search(r'^fetch +1 file, .*"zen.txt"', output, re.M)
    assert "Published pydocs, version " in output
    assert "tokenizer  unchanged" in output
    new, shared = map(int, re.search(r"shards +(\d+) new, (\d+) shared", output).groups())
    assert 1 <= new <= 2 < shared


def test_the_moved_run_meets_the_new_file_after_the_move(printed):
    output = printed["Move the run to the new version"]
    assert list(losses_by_step(output)) == [36, 57]
    steps = re.search(r"zen.txt, record 1; trained on at steps? (.*)", output)[1].split(", ")
    assert all(36 <= int(step) < 57 for step in steps)
