"""`tokenmill serve` on one machine, and the report in a real browser."""

import json
import os
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager
from datetime import timedelta

import psutil
import pytest
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import DeploymentUpdate, WorkPoolUpdate
from prefect.client.schemas.filters import FlowRunFilter
from prefect.client.schemas.schedules import IntervalSchedule

import tokenmill
from support import processes
from support.building import recipe_of
from support.corpora import jsonl, texts, write
from support.processes import wait_for

pytestmark = pytest.mark.service
TOKENMILL = [sys.executable, "-m", "tokenmill"]


@pytest.fixture
def serving(tmp_path):
    """Serves r.json, always with the same database, and sees that stopping leaves no process."""

    @contextmanager
    def serve(*options, ending=signal.SIGTERM):
        port = processes.free_port()
        command, log = [*TOKENMILL, "serve", "r.json", "--port", str(port)], tmp_path / str(port)
        environment = os.environ | {"PREFECT_HOME": str(tmp_path / "home")}
        process = processes.start([*command, *options], log, cwd=tmp_path, env=environment)
        try:
            wait_for(lambda: process.poll() or "UI is at" in log.read_text(), "serve")
            assert "build-dataset/nightly-test" in log.read_text()
            with SyncPrefectClient(f"http://127.0.0.1:{port}/api") as api:
                yield api, psutil.Process(process.pid)
            family = psutil.Process(process.pid).children(recursive=True)
        finally:
            process.send_signal(ending)
            process.wait()
        wait_for(lambda: not any(map(processes.is_alive, family)), "its processes to end")

    return serve


def edit_schedule(page, url, cron):
    page.goto(url)
    page.get_by_role("complementary").get_by_role("button", name="Open menu").click()
    page.get_by_role("menuitem", name="Edit").click()
    form = page.get_by_role("dialog")
    form.get_by_role("heading", name="Parameter Overrides").wait_for()
    form.get_by_label("Value").fill(cron)
    form.get_by_role("button", name="Save").click()
    form.wait_for(state="hidden")


def test_an_edited_schedule_builds_into_the_served_store_and_a_click_opens_the_report(
    serving, data, store, tmp_path, page
):
    recipe = recipe_of("data", store="elsewhere")
    write(tmp_path, {"data/a.jsonl": jsonl(texts(50)), "r.json": json.dumps(recipe)})
    with serving("--store", "store", "--cron", "5 4 29 2 *") as (api, process):
        ui = str(api.api_url).replace("/api/", "/v2")
        nightly = api.read_deployment_by_name("build-dataset/nightly-test").id
        edit_schedule(page, f"{ui}/deployments/deployment/{nightly}", "* * * * *")
        assert api.read_deployment(nightly).schedules[0].parameters["store"] is None
        page.goto("about:blank")
        wait_for(lambda: os.path.exists(f"{store}/datasets/test/manifest.json"), "the build", 300)
        assert processes.answers(str(api.api_url).replace("/api/", "/dashboard"))
        sockets = [c for child in (process, *process.children()) for c in child.net_connections()]
        assert {c.laddr.ip for c in sockets if c.status == "LISTEN"} == {"127.0.0.1"}

        api.pause_deployment(nightly)
        done = FlowRunFilter(state={"type": {"any_": ["COMPLETED"]}})
        run = wait_for(lambda: api.read_flow_runs(flow_run_filter=done), "the run to end")[0]
        page.goto(f"{ui}/runs/flow-run/{run.id}")
        with page.expect_popup() as opened:
            page.get_by_role("link", name=f"/runs/{run.id}/report").click()
        assert "test" in opened.value.locator("h1").inner_text()
        page.get_by_role("tab", name="Artifacts").click()
        page.get_by_test_id("flow-run-artifacts-grid").get_by_role("link").first.click()
        page.get_by_text(f"{store}/datasets/test/versions/").first.wait_for()
        page.get_by_role("link", name="Open the report").click()
        page.locator("svg[role=img]").first.wait_for()
        assert page.url.endswith(f"/runs/{run.id}/report")
        page.goto(f"{ui}/runs")
        page.get_by_text(run.state.message).first.wait_for()
    assert tokenmill.open_dataset(f"{store}/datasets/test")["train"].document_count == 50
    assert not (tmp_path / "elsewhere").exists()


def test_a_restart_frees_the_nightly_build_and_keeps_what_was_set(serving, site, tmp_path):
    gate = threading.Event()
    site.files["/a.txt"], site.script = b"a", [lambda: gate.wait(300) and None]
    write(tmp_path, {"r.json": json.dumps(recipe_of(f"{site.url}/a.txt", store="first"))})
    with serving("--cron", "5 4 29 2 *", ending=signal.SIGHUP) as (api, _):
        nightly = api.read_deployment_by_name("build-dataset/nightly-test")
        gc = api.read_deployment_by_name("collect-garbage/weekly-test")
        wanted = gc.parameters | {"keep": 50}
        api.update_deployment(gc.id, DeploymentUpdate(paused=False, parameters=wanted))
        verify = api.read_deployment_by_name("verify-dataset/weekly-test")
        api.update_deployment(verify.id, DeploymentUpdate(parameters={"dataset": "/typed"}))
        yearly = IntervalSchedule(interval=timedelta(days=365))
        api.create_deployment_schedules(gc.id, [(yearly, False)])
        api.update_work_pool("tokenmill", WorkPoolUpdate(concurrency_limit=3))
        cut_short = api.create_flow_run_from_deployment(nightly.id).id
        wait_for(site.downloads, "the download")
    gate.set()

    with serving() as (api, _):
        assert api.read_flow_run(cut_short).state.name == "Crashed"
        gc, nightly = api.read_deployment(gc.id), api.read_deployment(nightly.id)
        assert (gc.paused, gc.parameters, len(gc.schedules)) == (False, wanted, 2)
        assert api.read_deployment(verify.id).parameters == {"dataset": "/typed"}
        assert [item.schedule.cron for item in nightly.schedules] == ["5 4 29 2 *"]
        assert api.read_work_pool("tokenmill").concurrency_limit == 3
        write(tmp_path, {"r.json": json.dumps(recipe_of(f"{site.url}/a.txt", store="second"))})
        run = api.create_flow_run_from_deployment(nightly.id).id
        wait_for(lambda: api.read_flow_run(run).state.is_final(), "the next run")
    assert tokenmill.open_dataset(tmp_path / "second/datasets/test")["train"].document_count == 1
    assert not (tmp_path / "first/datasets").exists()


@pytest.mark.parametrize(
    ("options", "message"), [([], "names no store"), (["--store", "s"], "Set PREFECT_API_URL")]
)
def test_deploy_needs_a_store_and_a_server(tmp_path, options, message):
    write(tmp_path, {"r.json": json.dumps(recipe_of("data"))})
    command = [*TOKENMILL, "deploy", "r.json", *options]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, message in done.stderr) == (2, True)


@pytest.mark.parametrize("width", [1360, 360])
def test_the_report_fits_the_window_and_asks_for_nothing(shared, page, width):
    asked = []
    page.on("request", lambda request: asked.append(request.url))
    page.set_viewport_size({"width": width, "height": 800})
    page.goto(f"file://{shared.result.report}")
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert page.locator("svg[role=img]").count() == 2
    assert asked == [f"file://{shared.result.report}"]
