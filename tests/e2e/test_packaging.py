"""The wheel holds what it should, and works when installed somewhere else."""

import ast
import itertools
import os
import re
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest

from support.corpora import jsonl, texts, write

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The work tree as one commit, so that building leaves nothing in the real one."""
    folder = tmp_path_factory.mktemp("repository")
    for name in ("src", "flows", "tasks", "deployments"):
        shutil.copytree(
            ROOT / name,
            folder / name,
            symlinks=True,
            ignore=shutil.ignore_patterns("__pycache__", "*.egg-info"),
        )
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, folder)
    identity = [
        "-c",
        "user.name=test",
        "-c",
        "user.email=test@example.invalid",
        "-c",
        "commit.gpgsign=false",
    ]
    for command in (["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "All"]):
        subprocess.run(["git", *command], cwd=folder, check=True)
    return folder


def pip(*arguments):
    subprocess.run(
        [
            sys.executable,
            "-m",
            "pip",
            *map(str, arguments),
            "-q",
            "--no-deps",
            "--no-build-isolation",
        ],
        check=True,
    )


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    pip("wheel", repository, "--wheel-dir", folder := tmp_path_factory.mktemp("wheel"))
    return next(folder.iterdir())


def test_the_wheel_holds_every_module_and_claims_only_its_own_name(wheel):
    names = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    walked = os.walk(ROOT / "src" / "tokenmill", followlinks=True)
    modules = {
        os.path.relpath(f"{top}/{n}", ROOT / "src")
        for top, _, files in walked
        for n in files
        if n.endswith(".py")
    }
    data = [
        "py.typed",
        "tokenizer/chat/chatml.jinja",
        "schema.json",
        *(f"web/templates/{name}" for name in os.listdir(ROOT / "src/tokenmill/web/templates")),
        *(f"web/static/{name}" for name in os.listdir(ROOT / "src/tokenmill/web/static")),
        "deployments/prefect.yaml",
        "deployments/work-pool.json",
    ]
    assert names == modules | {f"tokenmill/{name}" for name in data}
    assert "tokenmill/flows/build.py" in names


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_installed_copy_builds(origin, wheel, repository, prefect_url, data, tmp_path):
    pip(
        "install",
        wheel if origin == "wheel" else f"git+file://{repository}",
        "--target",
        tmp_path / "site",
    )
    environment = os.environ | {
        "PYTHONPATH": str(tmp_path / "site"),
        "PREFECT_API_URL": prefect_url,
        "PYTHONVERBOSE": "1",
    }
    command = [
        tmp_path / "site" / "bin" / "tokenmill",
        "build",
        write(data, {"a.jsonl": jsonl(texts(20))}),
    ]
    done = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.startswith("Published data")
    assert f"{tmp_path}/site/tokenmill/flows/" in done.stderr
    assert f"{ROOT}/src/tokenmill" not in done.stderr


def test_every_package_that_is_imported_is_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = (names for extra, names in project["optional-dependencies"].items() if extra != "dev")
    declared = {
        re.split(r"[^\w.-]", name)[0].lower().replace("-", "_")
        for name in itertools.chain(project["dependencies"], *extras)
    }
    modules = {
        "pyyaml": "yaml",
        "backports.zstd": "backports",
        "ruamel.yaml": "ruamel",
    }
    known = {modules.get(name, name) for name in declared} | sys.stdlib_module_names
    imported = set()
    for top, _, files in os.walk(ROOT / "src" / "tokenmill", followlinks=True):
        for name in (name for name in files if name.endswith(".py")):
            for node in ast.walk(ast.parse(Path(top, name).read_text())):
                if isinstance(node, ast.Import | ast.ImportFrom):
                    names = (
                        [node.module] if hasattr(node, "module") else [a.name for a in node.names]
                    )
                    imported.update(name.partition(".")[0] for name in names)
    assert imported - known <= {"tokenmill", "compression"}  # The latter came with Python 3.14.
