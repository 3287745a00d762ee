"""Keeps tests away from real credentials, servers and caches, and gives the shared fixtures."""

import atexit
import functools
import json
import os
import shutil
import signal
import sys
import tempfile
import uuid
from collections import defaultdict
from contextlib import suppress
from typing import NamedTuple

import hypothesis
import pytest

SCRATCH = tempfile.mkdtemp(prefix="tokenmill-tests-")
atexit.register(shutil.rmtree, SCRATCH, ignore_errors=True)
for name in list(os.environ):
    if name.startswith(("AWS_", "PREFECT_", "TOKENMILL_")) or name == "HF_TOKEN":
        del os.environ[name]
os.environ.update(
    AWS_ACCESS_KEY_ID="dummy",
    AWS_SECRET_ACCESS_KEY="dummy-secret",
    AWS_DEFAULT_REGION="us-east-1",
    AWS_ENDPOINT_URL="http://127.0.0.1:9",
    AWS_EC2_METADATA_DISABLED="true",
    AWS_CONFIG_FILE=f"{SCRATCH}/none",
    AWS_SHARED_CREDENTIALS_FILE=f"{SCRATCH}/none",
    DO_NOT_TRACK="1",
    HF_HOME=f"{SCRATCH}/hub",
    HF_HUB_DISABLE_TELEMETRY="1",
    PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY="false",
    PREFECT_HOME=f"{SCRATCH}/prefect",
    PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL="CRITICAL",
    PREFECT_SERVER_ANALYTICS_ENABLED="false",
    PYTHONPATH=os.pathsep.join(filter(None, [os.path.dirname(__file__), os.getenv("PYTHONPATH")])),
    TOKENMILL_CACHE=f"{SCRATCH}/cache",
)
# A shell's background job ignores Ctrl-C, and nohup ignores a hang-up. Every process that a test
# starts would ignore them too, whereas it does not inherit a handler.
signal.signal(signal.SIGINT, signal.default_int_handler)
if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
    signal.signal(signal.SIGHUP, lambda *_: None)

pytest.register_assert_rewrite("support")
import tokenmill  # noqa: E402
from support import building, chats, corpora, exploring, moving, processes, web  # noqa: E402
from support.hub import Hub  # noqa: E402
from tokenmill import storage  # noqa: E402
from tokenmill.storage import pacing  # noqa: E402

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "prefect_url" in item.fixturenames or item.path.parent.name == "flows":
            item.add_marker("flows")


@pytest.fixture(autouse=True)
def plain_runner(request, monkeypatch):
    """Where Prefect is not the subject, `tokenmill.build` and its command do without it."""
    if not {"flows", "service", "interop", "soak"} & {m.name for m in request.node.iter_markers()}:
        monkeypatch.setattr("tokenmill.api.run_flow", building.run_without_prefect)


def pytest_report_header():
    return f"S3 server: {'SeaweedFS' if processes.S3Server.real else 'moto, for want of weed'}"


@pytest.fixture(params=[200, pytest.param(10_000, marks=pytest.mark.soak)])
def fuzz(request):
    """A decorator that runs a function many times, giving it Hypothesis's `data` to draw from."""
    repeated = hypothesis.settings(max_examples=request.param)
    return lambda test: repeated(hypothesis.given(hypothesis.strategies.data())(test))()


@pytest.fixture(scope="session")
def s3_server():
    server = processes.S3Server(tempfile.mkdtemp(dir=SCRATCH))
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("AWS_ENDPOINT_URL", server.url)
            storage.create_bucket("s3://tests")
        yield server
    finally:
        server.stop()


@pytest.fixture
def s3(s3_server, monkeypatch):
    """An empty prefix on S3."""
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3_server.url)
    return f"s3://tests/{uuid.uuid4().hex}"


@pytest.fixture
def proxy(s3, s3_server, monkeypatch):
    with web.Proxy(s3_server.port) as server:
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
        yield server


@pytest.fixture
def store(tmp_path):
    return str(tmp_path / "store")


@pytest.fixture(params=["folder", "s3"])
def any_store(request, store):
    return store if request.param == "folder" else f"{request.getfixturevalue('s3')}/store"


@pytest.fixture
def data(tmp_path):
    """A folder for a corpus."""
    (tmp_path / "data").mkdir()
    return tmp_path / "data"


@pytest.fixture
def read(tmp_path_factory):
    """Gives the documents of one file."""

    def documents(name, content, max_bad_records=0, **source):
        folder = tmp_path_factory.mktemp("read")
        corpora.write(folder, {name: content})
        return building.extracted(
            folder / "store",
            {"name": "web", "path": str(folder / name), **source},
            max_bad_records=max_bad_records,
        )

    return documents


@pytest.fixture
def warned(tmp_path_factory):
    """Gives the documents of some files, and the warnings that reading them gives as one text."""

    def documents_and_warnings(files, path="", **source):
        folder = tmp_path_factory.mktemp("warned")
        source = {
            "name": "web",
            "path": f"{corpora.write(folder / 'data', files)}/{path}",
            **source,
        }
        run = building.new_build(folder / "store", building.recipe_of(source))
        return building.read_texts(run), " ".join(run.warnings)

    return documents_and_warnings


@pytest.fixture
def clock(monkeypatch):
    """Time as retries see it, which passes only while they sleep."""
    own = web.Clock()
    for module in ("faults", "pacing"):
        monkeypatch.setattr(f"tokenmill.storage.{module}.time", own)
    return own


@pytest.fixture
def site(monkeypatch):
    monkeypatch.setattr(pacing, "_servers", defaultdict(pacing._Server))  # Ports are used again.
    with web.Files() as server:
        yield server


@pytest.fixture
def hub(monkeypatch):
    from huggingface_hub import HfFileSystem, constants

    with Hub() as server:
        downloads = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", downloads)
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        HfFileSystem.clear_instance_cache()
        yield server
    HfFileSystem.clear_instance_cache()


@pytest.fixture(scope="session")
def pretrained(tmp_path_factory):
    """Gives the folder of a real Hub model's tokenizer files. CI must have the common ones.

    It asks for each file by name, since a mirror may not list the commit that it calls main.
    """
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    @functools.cache
    def folder(model, common=True):
        place = tmp_path_factory.mktemp("pretrained")
        try:
            shutil.copy(hf_hub_download(model, "tokenizer.json"), place)
            for name in ("tokenizer_config.json", "special_tokens_map.json", "config.json"):
                with suppress(EntryNotFoundError):
                    shutil.copy(hf_hub_download(model, name), place)
        except Exception as error:
            if common and os.environ.get("CI"):
                raise
            pytest.skip(f"the Hub does not give {model}: {type(error).__name__}")
        return str(place)

    return folder


@pytest.fixture(scope="session")
def small_tokenizer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    tokenmill.train_tokenizer(corpora.texts(200), vocab_size=400).save(folder)
    return {"load": str(folder)}


@pytest.fixture(scope="session")
def word_tokenizer(tmp_path_factory):
    return moving.word_tokenizer(tmp_path_factory.mktemp("words"))


@pytest.fixture
def corpus(tmp_path, word_tokenizer):
    """One source of two files, in which every token is another."""
    own = moving.Corpus(tmp_path, word_tokenizer)
    own.add_file("a", 150)
    own.add_file("a", 150)
    return own


@pytest.fixture(scope="session")
def shared(tmp_path_factory):
    """A dataset that no test changes: two sources, two splits, several shards."""
    folder = tmp_path_factory.mktemp("shared")
    files = {
        "web.jsonl": corpora.jsonl(corpora.texts(900)),
        "books.parquet": corpora.parquet(corpora.texts(60, 1, 400)),
    }
    corpora.write(folder, files)
    sources = [{"name": name.partition(".")[0], "path": str(folder / name)} for name in files]
    return building.build(
        folder / "store", sources, holdout={"validation": 0.1}, shard_size="100kB"
    )


@pytest.fixture(scope="session")
def mixed(tmp_path_factory):
    """A dataset that no test changes: plain text and chats, in a mixture of two phases."""
    folder = tmp_path_factory.mktemp("mixed")
    files = {
        "web.jsonl": corpora.jsonl(corpora.texts(300)),
        "chats.jsonl": corpora.jsonl(chats.chats(300, 1)),
    }
    corpora.write(folder, files)
    sources = [
        {"name": "web", "path": str(folder / "web.jsonl")},
        {"name": "chats", "path": str(folder / "chats.jsonl"), "chat": True},
    ]
    mixture = [
        {"tokens": "6.4k", "weights": {"web": 3, "chats": 1}},
        {"tokens": 3210, "weights": {"web": 0.2, "chats": 0.8}},
    ]
    settings = {"holdout": {"validation": 0.1}, "shard_size": "50kB", "mixture": mixture}
    return building.build(folder / "store", sources, **settings)


@pytest.fixture(scope="session")
def explored(tmp_path_factory):
    """A store that no test changes: two versions, with scores, drops, copies and chats."""
    return exploring.build_explored(tmp_path_factory.mktemp("explored"))


@pytest.fixture(scope="session")
def prefect_url():
    """A real Prefect server: the embedded one, which builds in this process use too."""
    from tokenmill.deployments import embedded

    server = embedded.start_if_needed()
    os.environ["PREFECT_API_AUTH_STRING"] = server.password  # for the commands that tests start
    with embedded.prefect_api():
        return server.url


class Ran(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def cli(capsys, monkeypatch, tmp_path):
    """Runs the command line in this process, from an empty folder."""
    from tokenmill.cli import main

    def run(*arguments, code=0):
        monkeypatch.setattr(sys, "argv", ["tokenmill", *map(str, arguments)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as ended:
            main()
        ran = Ran(ended.value.code or 0, *capsys.readouterr())
        assert ran.code == code, ran
        return ran

    monkeypatch.chdir(tmp_path)
    return run
