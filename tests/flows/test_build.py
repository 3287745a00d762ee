"""The flow on a real Prefect server, from the command line and from Python."""

import contextlib
import importlib.metadata
import json
import os
import pty
import re
import signal
import subprocess
import sys
import threading

import psutil
import pytest
from prefect.client.schemas.filters import ArtifactFilter, FlowRunFilter, LogFilter
from prefect.client.schemas.sorting import FlowRunSort

import tokenmill
from support.building import build, recipe_of
from support.corpora import jsonl, texts, write
from support.processes import is_alive, wait_for
from tokenmill.dataset.layout import STAGES
from tokenmill.pipeline.encode import ShardEncoder

TOKENMILL = [sys.executable, "-m", "tokenmill"]


def last_run(api):
    return api.read_flow_runs(sort=FlowRunSort.START_TIME_DESC, limit=1)[0]


@pytest.fixture
def start(prefect_url, tmp_path):
    """Starts the command line as a user does."""
    environment = {n: v for n, v in os.environ.items() if not n.startswith("PREFECT_LOGGING")}

    def process(*arguments, server=prefect_url, **options):
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
        env = (
            environment | {"PREFECT_API_URL": server, "TERM": "xterm", "COLUMNS": "100"}
            if server
            else environment | {"PREFECT_HOME": str(tmp_path / "home")}
        )
        return subprocess.Popen(
            [*TOKENMILL, *map(str, arguments)],
            env=env,
            cwd=tmp_path,
            text=True,
            start_new_session=True,
            **streams,
        )

    return process


def test_build_from_paths_and_flags_then_again(cli, data, tmp_path):
    write(data, {"a.jsonl": jsonl(texts(300))})
    first = cli(
        "build",
        data,
        "--name",
        "stories",
        "--vocab-size",
        300,
        "--min-frequency",
        3,
        "--max-token-length",
        4,
        "--json",
    ).json
    assert first["manifest"] == str(tmp_path / "tokenmill-store/datasets/stories/manifest.json")
    assert list(first["stages"]) == list(STAGES)
    assert all(
        stage["ran"] and not stage["reused"] and stage["seconds"] > 0
        for stage in first["stages"].values()
    )
    settings = tokenmill.open_dataset(first["manifest"]).manifest["recipe"]["tokenizer"]["train"]
    assert (settings["vocab_size"], settings["min_frequency"], settings["max_token_length"]) == (
        300,
        3,
        4,
    )
    again = cli(
        "build",
        data,
        "--name",
        "stories",
        "--vocab-size",
        300,
        "--min-frequency",
        3,
        "--max-token-length",
        4,
    ).out
    assert again.startswith(f"Nothing new in stories, version {first['version']}")
    assert "is intact" in cli("verify", first["manifest"]).out


def test_train_tokenizer_stops_after_train(cli, data, tmp_path):
    write(data, {"a.jsonl": jsonl(texts(100))})
    result = cli("train-tokenizer", data, "--vocab-size", 300, "--output", "out", "--json").json
    assert tokenmill.load_tokenizer(tmp_path / "out").sha256 == result["sha256"]
    assert not (tmp_path / "tokenmill-store" / "datasets").exists()
    assert cli("build", data, "--tokenizer", "out", "--json").json["status"] == "published"


def test_a_run_shows_its_tasks_artifacts_and_event_and_no_secret(api, store, site):
    site.files["/{a}|<b>.jsonl"] = jsonl(texts(100))
    result = tokenmill.build(
        recipe_of(f"{site.url}/{{a}}|<b>.jsonl?signature=s3cret", name="my_set"), store=store
    )
    run = last_run(api)
    assert re.fullmatch(r"my_set \d{4}-\d\d-\d\d [\d:]+", run.name)

    def all_tasks():
        found = api.read_task_runs(flow_run_filter=FlowRunFilter(id={"any_": [run.id]}))
        return (
            len(found) == 11
            and all(task.state.is_completed() for task in found)
            and {t.name: t for t in found}
        )

    tasks = wait_for(all_tasks, "the task runs")
    assert {"fetch: {a}|<b>.jsonl", "encode: source-1/train, shard 1"} < tasks.keys()
    assert {task.task_key.partition("-")[0] for task in tasks.values()} == {
        *("fetch_files", "extract_files", "run_selector", "count_words", "learn_merges"),
        *("plan_shards", "encode_shard", "validate_shard", "list_documents", "write_version"),
    }
    upstream = {item.id for item in tasks["validate: source-1/train, shard 1"].task_inputs["jobs"]}
    assert upstream == {tasks["encode: source-1/train, shard 1"].id}

    artifacts = api.read_artifacts(artifact_filter=ArtifactFilter(flow_run_id={"any_": [run.id]}))
    named = {artifact.key: artifact.data for artifact in artifacts}
    assert result.version[:12] in named["my-set-summary"]
    assert named["my-set-validation"].startswith("1 shard, each read back")
    assert f"versions/{result.version}.json)" in named["my-set-manifest"]
    assert f"{result.report})" in named["my-set-report"]
    assert [artifact.data for artifact in artifacts if artifact.type == "progress"] == [100] * 8

    query = {
        "filter": {
            "event": {"name": ["tokenmill.dataset.published"]},
            "resource": {"id": ["tokenmill.dataset.my_set"]},
        }
    }
    (event,) = wait_for(
        lambda: api._client.post("/events/filter", json=query).json()["events"], "the event"
    )
    assert event["payload"] == {
        "dataset": "my_set",
        "version": result.version,
        "manifest": f"{store}/datasets/my_set/versions/{result.version}.json",
    }
    assert "s3cret" not in repr([run, tasks, artifacts, api.read_logs()])


def test_a_run_whose_shard_fails_validation_reports_no_passed_check(api, store, data, monkeypatch):
    frame = ShardEncoder._frame
    monkeypatch.setattr(ShardEncoder, "_frame", lambda *arguments: frame(*arguments)[::-1].copy())
    with pytest.raises(tokenmill.DatasetError, match="Validation failed"):
        tokenmill.build(recipe_of(write(data, {"a.jsonl": jsonl(texts(9))})), store=store)
    run = last_run(api)
    artifacts = api.read_artifacts(artifact_filter=ArtifactFilter(flow_run_id={"any_": [run.id]}))
    assert (run.state.name, "passed" in repr(artifacts)) == ("Failed", False)
    assert {artifact.description for artifact in artifacts} >= {"fetch", "encode"}


def test_bad_input_gives_one_line_and_the_run_has_the_same_message(api, start, data):
    process = start("build", write(data, {"03.jsonl": '{"text": "a"}\n{"content": "b"}\n'}))
    out, err = process.communicate()
    message = '03.jsonl, line 2: no field "text" (it has "content"). Set text_field.'
    assert (process.returncode, out) == (1, "")
    assert re.fullmatch(rf"Error: {re.escape(message)}.* in source \"source-1\".\n", err)
    assert (last_run(api).state.name, f"Error: {last_run(api).state.message}") == (
        "Failed",
        err.splitlines()[-1],
    )

    def log():
        found = api.read_logs(LogFilter(flow_run_id={"any_": [last_run(api).id]}))
        own = [entry.message for entry in found if not entry.task_run_id]
        return own and own[-1].startswith("Finished in state") and [e.message for e in found]

    lines = wait_for(log, "the run's log")
    assert "no field" in lines[-1] and not any("Traceback" in line for line in lines)


def test_each_stage_gets_one_line(api, start, data):
    write(data, {"a.jsonl": jsonl(texts(300))})
    (data.parent / "r.json").write_text(
        json.dumps(recipe_of(data, holdout=None, dedup={"near": 0.8}))
    )
    lines = start("build", data.parent / "r.json").communicate()[1].splitlines()
    assert [line.split()[0] for line in lines] == list(STAGES)
    assert re.fullmatch(
        r"extract +300 documents of 300 records, [\d.]+ kB of text, [\d.]+ s", lines[1]
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.yaml"], "There is no recipe at"),
        (["data", "--vocab-size", "100"], "too small for 256 bytes"),
        (["data", "--tokenizer", "t", "--vocab-size", "300"], "cannot go with"),
        (["data", "--executor", "gpu"], '"gpu" is not an executor'),
        (["data", "--workers", "0"], "workers must be"),
        (["data", "--store", "http://127.0.0.1:9/store"], "Use a folder or an s3:// URL"),
    ],
)
def test_a_wrong_call_exits_with_2_before_any_work(cli, data, tmp_path, arguments, message):
    assert message in cli("build", *arguments, code=2).err
    assert list(tmp_path.iterdir()) == [data]


def test_a_terminal_shows_bars_and_only_verbose_shows_prefect(start, data):
    ours, theirs = pty.openpty()
    process = start(
        "build", write(data, {"a.jsonl": jsonl(texts(100))}), "--vocab-size", 300, stderr=theirs
    )
    os.close(theirs)
    shown = b""
    with contextlib.suppress(OSError):  # Linux ends a terminal's output with an error.
        while chunk := os.read(ours, 65536):
            shown += chunk
    os.close(ours)
    assert re.search(r"encode .*100%.* s .*[\d,]+ tokens", shown.decode())
    assert b"Flow run" not in shown
    assert re.search(
        r"train +[\d,]+ +\d+ +1 .*manifest +/.*manifest.json", process.communicate()[0], re.S
    )
    assert process.returncode == 0
    assert "Flow run" in start("build", data, "--vocab-size", 300, "-v").communicate()[1]


def test_a_server_that_does_not_answer_is_named(start, data):
    err = start(
        "build", write(data, {"a.txt": "a"}), server="http://127.0.0.1:9/api"
    ).communicate()[1]
    assert re.fullmatch(r"Error: Cannot use the Prefect server at http://127.0.0.1:9/api.*\n", err)


def stalled(site, count):
    """A source of files whose downloads wait until `gate` is set."""
    gate = threading.Event()
    site.files = {f"/{n}.jsonl": jsonl(texts(100, n)) for n in range(count)}
    site.script = [lambda: gate.wait(120) and None]
    return gate, [{"name": f"s{n}", "path": site.url + path} for n, path in enumerate(site.files)]


def workers_of(process):
    return [
        child
        for child in psutil.Process(process.pid).children()
        if "executors.worker" in " ".join(child.cmdline())
    ]


def test_processes_give_the_version_of_threads_even_if_one_is_killed(start, site, tmp_path):
    gate, sources = stalled(site, 3)
    write(tmp_path, {"r.json": json.dumps(recipe_of(sources, shard_size="30kB"))})
    process = start("build", "r.json", "--executor", "processes", "--workers", 2, "--json")
    wait_for(
        lambda: len(list((tmp_path / "tokenmill-store").glob("work/fetch/*/*.json"))) == 2,
        "two downloads",
    )
    workers_of(process)[0].kill()
    gate.set()
    out, err = process.communicate()
    assert process.returncode == 0, err
    assert len(site.downloads()) <= 5
    threads = tokenmill.build(tmp_path / "r.json", store=tmp_path / "threads", workers=3)
    assert (
        json.loads(out)["version"]
        == threads.version
        == build(tmp_path / "plain", sources, shard_size="30kB").version
    )


@pytest.mark.parametrize(
    ("ending", "executor", "embedded"),
    [
        (signal.SIGINT, "threads", False),
        (signal.SIGTERM, "processes", False),
        (signal.SIGKILL, "processes", True),
    ],
    ids=["ctrl-c", "terminated", "killed"],
)
def test_a_stopped_build_leaves_no_process_and_publishes_nothing(
    api, start, site, tmp_path, ending, executor, embedded
):
    # The last request before the commit lists the source again. The build is held there, with
    # every shard written and validated, and may go on once the signal has been sent.
    site.files["/a.txt"], signalled = b"a", threading.Event()
    dataset, respond = tmp_path / "tokenmill-store" / "datasets" / "a", site.respond
    held = threading.Event()

    def hold_before_the_commit(request):
        if list(dataset.glob("details/*.chunks")):
            held.set()
            signalled.wait(120)
        respond(request)

    site.respond = hold_before_the_commit
    server = {"server": None} if embedded else {}
    process = start("build", f"{site.url}/a.txt", "--executor", executor, **server)
    assert held.wait(180)
    family = psutil.Process(process.pid).children(recursive=True)
    assert len(family) >= (executor == "processes") + embedded
    process.send_signal(ending)
    signalled.set()
    _, err = process.communicate(timeout=120)
    wait_for(
        lambda: not any(map(is_alive, family)),
        "its processes to end",
    )
    assert process.returncode not in (0, 2)
    assert {path.name for path in dataset.iterdir()} == {"shards", "details"}
    if not embedded:
        assert "Traceback" not in err
        assert last_run(api).state.name in ("Crashed", "Cancelled")


@pytest.mark.parametrize("executor", ["threads", "processes"])
def test_ctrl_c_ends_a_task_that_is_waiting_to_retry(start, site, executor):
    site.files["/a.txt"], site.script = b"a", [(503, {"Retry-After": "500"})]
    process = start("build", f"{site.url}/a.txt", "--executor", executor)
    wait_for(site.downloads, "the download")
    family = psutil.Process(process.pid).children(recursive=True)
    process.send_signal(signal.SIGINT)
    assert "Traceback" not in process.communicate(timeout=120)[1]
    wait_for(lambda: not any(map(is_alive, family)), "its processes to end")
    assert (process.returncode not in (0, 2), len(site.downloads())) == (True, 1)


def test_the_version_is_that_of_the_package(cli):
    assert cli("--version").out == f"tokenmill {importlib.metadata.version('tokenmill')}\n"


def test_the_stages_run_without_prefect(tmp_path):
    """`plan` goes through the stages from fetch to encode, here with Prefect out of reach."""
    sources = [{"name": "web", "path": write(tmp_path / "in", {"a.jsonl": jsonl(texts(20))})}]
    build(tmp_path / "store", sources)
    write(tmp_path, {"r.json": json.dumps(recipe_of(sources, store="store", framing="bos"))})
    script = "import sys; sys.modules['prefect'] = None; from tokenmill.cli import main; main()"
    command = [sys.executable, "-c", script, "plan", tmp_path / "r.json", "--json"]
    found = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    assert (found["encode"]["shards"], found["encode"]["exact"]) == (1, True)


def test_commands_that_run_no_flow_do_not_import_prefect(shared):
    for arguments in (
        ["--help"],
        ["inspect", shared.folder, "--document", "0"],
        ["verify", shared.folder],
        ["versions", shared.folder],
    ):
        done = subprocess.run(
            [sys.executable, "-X", "importtime", *TOKENMILL[1:], *arguments],
            capture_output=True,
            text=True,
            check=True,
        )
        assert not re.search(r"\| +(prefect|pyarrow|numba)$", done.stderr, re.M)
