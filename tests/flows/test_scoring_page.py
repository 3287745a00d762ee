"""The commands of docs/scoring.md run in order, and do what the page says."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import tokenmill

PAGE = Path(__file__).parent.parent.parent / "docs" / "scoring.md"


def test_from_a_few_good_examples_to_a_curve(prefect_url, tmp_path):
    environment = os.environ | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "PREFECT_API_URL": prefect_url,
    }

    def run(block):
        done = subprocess.run(
            ["bash", "-ec", block], cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, block + done.stdout + done.stderr
        print(done.stdout)
        return done

    trained, _, queried, curved, cut = map(
        run, re.findall(r"```sh\n(.*?)```", PAGE.read_text(), re.S)
    )
    figures = re.search(r"precision is ([\d.]+) and recall is ([\d.]+)\.", trained.stdout)
    assert min(map(float, figures.groups())) > 0.8
    assert re.fullmatch(r"path +documents +quality\n(\w+\.py +\d+ +0\.\d+\n){3}", queried.stdout)
    assert re.search(r"^encode .*\(reused\)", curved.stderr, re.M)
    epochs = [float(own) for own in re.findall(r"quality=\d .* ([\d.]+)$", curved.stdout, re.M)]
    assert [7 * own / epochs[-1] for own in epochs] == pytest.approx([0, 1, 1, 2, 7], abs=0.05)
    assert re.search(r"^removed +[\d,]+ documents, now dropped as classify$", cut.stdout, re.M)
    assert "tokenizer  unchanged" in cut.stdout
    datasets = tmp_path / "tokenmill-store" / "datasets"
    assert sorted(os.listdir(datasets)) == ["base", "curve"]
    loader = tokenmill.open_dataset(datasets / "curve").mixture().loader(128, 8)
    assert next(iter(loader)).inputs.shape == (8, 128)
