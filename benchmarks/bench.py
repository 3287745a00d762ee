"""What the benchmarks share: the corpus, a scratch folder, servers, and a timed build."""

import hashlib
import json
import os
import shutil
import sys
import uuid
from collections.abc import Iterable
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenmill
from measure import Run, run
from support import processes
from tokenmill import storage
from tokenmill.deployments import NO_TELEMETRY


class Bench(ExitStack):
    def __init__(
        self, corpus: Path, scratch: Path, repeats: int, python: str, pages: Path | None
    ) -> None:
        super().__init__()
        self.pages = pages  # Real web pages in html/, and their articles in ground-truth.json.
        self.corpus, self.scratch, self.repeats = corpus, scratch, repeats
        self.python = python  # This interpreter's tokenmill runs the builds.
        self.store = scratch / "store"
        os.environ.pop("PREFECT_API_URL", None)
        os.environ.update(
            NO_TELEMETRY,
            PREFECT_HOME=str(scratch / "prefect"),
            AWS_ACCESS_KEY_ID="dummy",
            AWS_SECRET_ACCESS_KEY="dummy-secret",
            AWS_ENDPOINT_URL="http://127.0.0.1:9",
            AWS_EC2_METADATA_DISABLED="true",
        )

    def empty(self, name: str) -> Path:
        shutil.rmtree(folder := self.scratch / name, ignore_errors=True)
        folder.mkdir()
        return folder

    @cached_property
    def gpt2(self) -> Path:
        tokenmill.load_tokenizer("openai-community/gpt2").save(self.scratch / "gpt2")
        return self.scratch / "gpt2" / "tokenizer.json"

    @cached_property
    def s3(self) -> processes.S3Server:
        server = processes.S3Server(self.empty("s3"))
        self.callback(server.stop)
        os.environ["AWS_ENDPOINT_URL"] = server.url
        storage.create_bucket("s3://bench")
        storage.write("s3://bench/warm", bytes(1 << 20))
        return server

    def new_prefix(self) -> str:
        return f"s3://bench/{uuid.uuid4().hex}" if self.s3 else ""

    @cached_property
    def prefect_url(self) -> str:
        port = processes.free_port()
        command = [
            sys.executable,
            "-m",
            "prefect",
            "server",
            "start",
            "--host",
            "127.0.0.1",
            "--port",
            str(port),
        ]
        self.callback(processes.kill, processes.start(command, self.scratch / "prefect.log"))
        url = f"http://127.0.0.1:{port}/api"
        processes.wait_for(lambda: processes.answers(f"{url}/health"), "Prefect")
        return url

    def build(self, *flags: object, again: bool = False, server: str = "", **settings: Any) -> Run:
        """GPT-2, no holdout and an empty store, unless told otherwise."""
        store = self.store if again else self.empty("store")
        recipe = {
            "name": "bench",
            "store": str(store),
            "sources": [str(self.corpus)],
            "holdout": {},
        }
        recipe |= {"tokenizer": {"load": str(self.gpt2)}} | settings
        (path := self.scratch / "recipe.json").write_text(json.dumps(recipe))
        environment = os.environ | ({"PREFECT_API_URL": server} if server else {})
        return run(
            [self.python, "-m", "tokenmill", "build", path, "--json", *flags], env=environment
        )


def stage_seconds(build: Run) -> float:
    return float(sum(stage["seconds"] for stage in build.result["stages"].values()))


def shard_urls(build: Run) -> list[str]:
    folder = build.result["manifest"].removesuffix("manifest.json")
    manifest = tokenmill.open_dataset(build.result["manifest"]).manifest
    return [folder + shard["path"] for shard in manifest["splits"]["train"]["shards"]]


def digest(urls: Iterable[object]) -> str:
    """Of all these files' bytes, end to end."""
    whole = hashlib.sha256()
    for url in urls:
        whole.update(storage.read(str(url)))
    return whole.hexdigest()
