"""The Compose stack: PostgreSQL, Prefect's server, SeaweedFS, a worker and Dask."""

import json
import re
import tempfile
import urllib.error
import urllib.request
from datetime import UTC, datetime, timedelta

import httpx
import psutil
import pytest
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.filters import ArtifactFilter, FlowRunFilter
from prefect.states import Cancelling, Scheduled

import tokenmill
from support import processes
from support.building import build, build_recipe, recipe_of
from support.corpora import jsonl, texts, write
from support.processes import is_alive, wait_for
from support.stack import ROOT, SECRETS, Stack, compose_config
from tokenmill import storage
from tokenmill.dataset import log

pytestmark = pytest.mark.service
DATASETS = "s3://tokenmill/store/datasets"


@pytest.fixture(scope="module")
def stack():
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        running = Stack(folder)
        try:
            running.up()
            patch.setenv("AWS_ENDPOINT_URL", running.environment("worker")["AWS_ENDPOINT_URL"])
            yield running
        finally:
            running.down()


@pytest.fixture(scope="module")
def api(stack):
    url = stack.environment("worker")["PREFECT_API_URL"]
    with SyncPrefectClient(url, auth_string=SECRETS["PREFECT_AUTH_STRING"]) as client:
        yield client


def submit(api, deployment, job_variables=None, **parameters):
    found = api.read_deployment_by_name(deployment)
    return api.create_flow_run_from_deployment(
        found.id, parameters=parameters, job_variables=job_variables
    ).id


def ended(api, run):
    return wait_for(lambda: (state := api.read_flow_run(run).state).is_final() and state, "the run")


def bring_forward(api, deployment, count):
    """Makes runs that Prefect planned from a deployment's schedule fall due at one moment.

    A schedule for the next seconds would not do: Prefect may take a minute to notice it.
    """
    wanted = FlowRunFilter(
        deployment_id={"any_": [api.read_deployment_by_name(deployment).id]},
        state={"type": {"any_": ["SCHEDULED"]}},
    )

    def planned():
        runs = api.read_flow_runs(flow_run_filter=wanted, limit=count)
        return len(runs) == count and [run.id for run in runs]

    runs = wait_for(planned, "the schedule's runs")
    due = datetime.now(UTC) + timedelta(seconds=15)  # a worker takes a run up to 10 s early
    for run in runs:
        api.set_flow_run_state(run, Scheduled(scheduled_time=due))
    return runs


def corpus(name, files=1, documents=100):
    return write(
        f"s3://tokenmill/corpora/{name}",
        {f"{n}.jsonl": jsonl(texts(documents, n)) for n in range(files)},
    )


def test_the_file_is_pinned_closed_and_needs_its_secrets():
    services = json.loads(compose_config().stdout)["services"]
    for name, service in services.items():
        assert (
            re.search(r":\d+\.\d+", service["image"])
            if "image" in service
            else service["user"] == "1000"
        )
        assert "healthcheck" in service or name == "setup"
        assert {port["host_ip"] for port in service.get("ports", ())} <= {"127.0.0.1"}
    assert "ports" not in services["worker"]
    for secret in SECRETS:
        assert secret in compose_config(SECRETS | {secret: ""}).stderr


def test_the_workers_get_the_token_for_the_hub():
    services = json.loads(compose_config(SECRETS | {"HF_TOKEN": "dummy"}).stdout)["services"]
    given = {name for name, service in services.items() if service["environment"].get("HF_TOKEN")}
    assert given == {"setup", "worker", "dask-worker"}
    assert "PREFECT_API_AUTH_STRING" not in services["dask-worker"]["environment"]


def test_the_api_and_s3_want_their_secrets(stack):
    settings = stack.environment("worker")
    for url in (
        settings["PREFECT_API_URL"] + "/admin/settings",
        settings["AWS_ENDPOINT_URL"] + "/tokenmill/recipes/demo.yaml",
    ):
        with pytest.raises(urllib.error.HTTPError, match=r"40[13]"):
            urllib.request.urlopen(url)


def test_the_api_lets_no_other_origin_read_it(stack):
    url = stack.environment("worker")["PREFECT_API_URL"] + "/flows/filter"
    headers = {"Origin": "http://other.test", "Access-Control-Request-Method": "POST"}
    answer = httpx.options(url, headers=headers, trust_env=False)
    assert (answer.status_code, "access-control-allow-origin" in answer.headers) == (400, False)


def test_the_deployments(stack, api):
    found = {(d.entrypoint.rpartition(".")[2], d.name): d for d in api.read_deployments()}
    assert set(found) == {
        ("build_dataset", "adhoc"),
        ("build_dataset", "nightly-demo"),
        ("train_tokenizer", "adhoc"),
        ("manage_dataset", "adhoc"),
        ("verify_dataset", "weekly-demo"),
        ("collect_garbage", "weekly-demo"),
    }
    assert {d.work_pool_name for d in found.values()} == {"tokenmill"}
    assert [key for key, d in found.items() if d.paused] == [("collect_garbage", "weekly-demo")]
    assert len(found["build_dataset", "nightly-demo"].schedules) == 1
    schema = found["build_dataset", "adhoc"].parameter_openapi_schema
    for fields in (schema, schema["definitions"]["Recipe"], schema["definitions"]["Source"]):
        assert all(field.get("description") for field in fields["properties"].values())


def test_an_adhoc_run_then_scheduled_runs_that_queue_and_publish_nothing(stack, api):
    done = stack.run(
        [
            "prefect",
            "deployment",
            "run",
            "build-dataset/adhoc",
            "-p",
            "recipe=s3://tokenmill/recipes/demo.yaml",
            "--watch",
        ]
    )
    assert done.returncode == 0, done.stdout
    dataset = tokenmill.open_dataset(f"{DATASETS}/demo")
    assert "import" in tokenmill.load_tokenizer(dataset.url).decode(
        dataset["train"].tokens(0, 50_000)
    )

    nights = bring_forward(api, "build-dataset/nightly-demo", 2)
    assert [ended(api, run).name for run in nights] == ["Completed"] * 2
    first, second = sorted(map(api.read_flow_run, nights), key=lambda run: run.start_time)
    assert [(run.auto_scheduled, run.expected_start_time.hour) for run in (first, second)] == [
        (True, 2)
    ] * 2
    assert "AwaitingConcurrencySlot" in [s.name for s in api.read_flow_run_states(second.id)]
    assert first.end_time <= second.start_time
    assert api.read_task_runs(flow_run_filter=FlowRunFilter(id={"any_": nights})) == []
    assert len(log.entries(f"{DATASETS}/demo")) == 1


def test_the_other_deployments(api, tmp_path):
    built = build("s3://tokenmill/store", corpus("upkeep"), name="upkeep")
    output = "s3://tokenmill/store/tokenizers/upkeep"
    runs = [
        submit(
            api,
            "train-tokenizer/adhoc",
            recipe=recipe_of(corpus("upkeep"), name="upkeep"),
            output=output,
        ),
        submit(api, "verify-dataset/weekly-demo", dataset=built.folder),
        submit(api, "collect-garbage/weekly-demo", where=built.folder),
    ]
    assert [ended(api, run).name for run in runs] == ["Completed"] * 3
    assert tokenmill.load_tokenizer(output).sha256 == built.manifest["tokenizer_sha256"]
    storage.remove(f"{built.folder}/{built.shards()[0]['path']}")
    state = ended(api, run := submit(api, "verify-dataset/weekly-demo", dataset=built.folder))
    artifacts = api.read_artifacts(artifact_filter=ArtifactFilter(flow_run_id={"any_": [run]}))
    assert "1 damaged object" in {found.key: found.data for found in artifacts}["summary"]
    assert (state.name, state.message[:7]) == ("Failed", "Version")
    assert f"{built.shards()[0]['path']} is missing" in state.message


def test_the_documented_automation_starts_a_run_from_the_event(stack, api, tmp_path):
    follower = api.read_deployment_by_name("verify-dataset/weekly-demo").id
    automation = re.search(r"```yaml\n(.*?)```", (ROOT / "docs/operations.md").read_text(), re.S)[1]
    automation = automation.replace("YOUR-DEPLOYMENT-ID", str(follower))
    write(tmp_path, {"a.yaml": automation.replace("dataset.stories", "dataset.followed")})
    done = stack.run(["prefect", "automation", "create", "--from-file", tmp_path / "a.yaml"])
    assert done.returncode == 0, done.stdout
    ended(api, submit(api, "build-dataset/adhoc", recipe=recipe_of(corpus("f"), name="followed")))
    tagged = FlowRunFilter(deployment_id={"any_": [follower]}, tags={"all_": ["followed"]})
    (run,) = wait_for(lambda: api.read_flow_runs(flow_run_filter=tagged), "the automation's run")
    assert run.parameters["dataset"] == tokenmill.open_dataset(f"{DATASETS}/followed").url
    assert ended(api, run.id).name == "Completed"


def test_wrong_runs_fail_before_any_work(api, tmp_path):
    private, source = write(tmp_path, {"a.txt": "private"}), "s3://tokenmill/corpora/none"
    roles = {"special_tokens": {"pad": "<pad>", "eos": "<eos>"}}
    lifted = {"env": {"TOKENMILL_ALLOW_SOURCES": private}}
    wanted = {
        submit(api, "train-tokenizer/adhoc", recipe=recipe_of(source)): "The run needs an output",
        submit(api, "build-dataset/adhoc", recipe="name: a\nsources: [a"): "The recipe, line 2",
        submit(
            api, "build-dataset/adhoc", recipe=recipe_of(source, shardsize=1)
        ): 'The recipe: unknown key "shardsize". Did you mean',
        submit(
            api, "build-dataset/adhoc", recipe=recipe_of(source, tokenizer=roles)
        ): "tokenizer.special_tokens sets ids by its order",
        submit(
            api, "build-dataset/adhoc", recipe=recipe_of(source), store="here"
        ): "here: in a deployed run, a store must be",
        submit(
            api, "build-dataset/adhoc", lifted, recipe=recipe_of(private)
        ): f"{private} is not allowed on this worker",
    }
    for run, message in wanted.items():
        assert ended(api, run).message.startswith(message)
    assert api.read_task_runs(flow_run_filter=FlowRunFilter(id={"any_": list(wanted)})) == []


def test_dask_gives_the_same_version_when_a_worker_is_killed(stack, api, store):
    stack.start("dask-scheduler")
    workers = [stack.start_dask_worker() for _ in range(2)]
    code = write(
        "s3://tokenmill/code", {"a.py": "def loud(document): return document.text.upper()"}
    )
    source = {"path": corpus("dask", 3, 600), "steps": [{"python": {"call": f"{code}/a.py:loud"}}]}
    recipe = recipe_of(source, name="dask", shard_size="40kB", dedup={"near": 0.8})
    run = submit(
        api,
        "build-dataset/adhoc",
        recipe=recipe,
        executor=stack.native("tcp://dask-scheduler:8786"),
    )
    wait_for(lambda: len(storage.walk(f"{DATASETS}/dask/shards")) >= 6, "some shards")
    processes.kill(workers[0])
    assert not storage.stat(f"{DATASETS}/dask/manifest.json")
    assert ended(api, run).name == "Completed"
    assert tokenmill.open_dataset(f"{DATASETS}/dask").version == build_recipe(store, recipe).version


def test_cancelling_ends_its_processes_and_publishes_nothing(stack, api):
    worker = next(process for process in stack.running if process.args[:2] == ["prefect", "worker"])
    recipe = recipe_of(corpus("long", 2, 3000), name="long", shard_size="4kB")
    run = submit(api, "build-dataset/adhoc", recipe=recipe, executor="processes")
    wait_for(lambda: storage.walk(f"{DATASETS}/long/shards"), "a shard")
    family = psutil.Process(worker.pid).children(recursive=True)
    api.set_flow_run_state(run, Cancelling())
    assert ended(api, run).name == "Cancelled"
    wait_for(
        lambda: not any(map(is_alive, family)),
        "its processes to end",
    )
    assert len(family) >= 3
    assert not storage.walk(f"{DATASETS}/long/log")


def test_a_recipe_typed_into_the_ui(stack, api, page):
    address = stack.environment("worker")["PREFECT_API_URL"].removesuffix("/api")
    source = corpus("stories", documents=300)
    page.clock.install()
    page.goto(address)
    page.locator("input[type=password]").fill(SECRETS["PREFECT_AUTH_STRING"])
    page.keyboard.press("Enter")
    page.get_by_text("Deployments").first.wait_for()

    adhoc = api.read_deployment_by_name("build-dataset/adhoc")
    page.goto(f"{address}/deployments/deployment/{adhoc.id}/run")
    page.locator(".flow-run-name-input input").fill("typed-stories")
    page.get_by_role("button", name="Recipe", exact=True).click()
    page.get_by_role("button", name="Add item").first.click()
    fields = page.locator(".schema-form-property")
    fields.filter(has_text="The dataset's name").last.get_by_role("textbox").fill("stories")
    path = fields.filter(has_text="A file, folder or glob").last
    path.get_by_role("button", name="str", exact=True).click()
    path.get_by_role("textbox").fill(source)
    page.clock.run_for(5000)  # the form takes in a value on a timer, after it is typed
    page.get_by_role("button", name="Submit").click()

    named = FlowRunFilter(name={"like_": "typed-stories"})
    (run,) = wait_for(lambda: api.read_flow_runs(flow_run_filter=named), "the run")
    assert ended(api, run.id).name == "Completed"
    dataset = tokenmill.open_dataset(f"{DATASETS}/stories")
    assert sum(split.document_count for split in dataset.values()) == 300
    page.goto(f"{address}/runs/flow-run/{run.id}")
    page.get_by_text("Task Runs", exact=True).locator("visible=true").first.click()
    page.get_by_text("fetch: 0.jsonl").first.wait_for()
    page.get_by_text("Artifacts", exact=True).locator("visible=true").first.click()
    page.get_by_text("stories-summary").first.click()
    link = page.get_by_role("link", name="Open the report").get_attribute("href")
    with pytest.raises(urllib.error.HTTPError, match="401"):
        urllib.request.urlopen(link)
    user, _, password = SECRETS["PREFECT_AUTH_STRING"].partition(":")
    login = {"username": user, "password": password}
    report = page.context.browser.new_page(http_credentials=login)
    report.goto(link)
    assert "stories" in report.locator("h1").inner_text()
    report.goto(page.get_by_role("link", name="in the explorer").get_attribute("href"))
    assert report.locator("#history a", has_text="run ").get_attribute("href").endswith(str(run.id))
    report.get_by_role("link", name="Documents").click()
    assert report.locator("#count").inner_text() == "300 documents"


def test_the_file_of_deployments_works_as_it_stands(stack, api):
    done = stack.run(
        [
            "prefect",
            "--no-prompt",
            "deploy",
            "--all",
            "--prefect-file",
            ROOT / "deployments" / "prefect.yaml",
        ]
    )
    assert done.returncode == 0, done.stdout
    assert api.read_deployment_by_name("build-dataset/nightly").parameters == {
        "recipe": "s3://tokenmill/recipes/demo.yaml"
    }
