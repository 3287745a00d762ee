"""`tokenmill serve` on one machine, and the report in a real browser."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager
from datetime import timedelta
from typing import NamedTuple

import httpx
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
from tokenmill.dataset import log

pytestmark = pytest.mark.service
TOKENMILL = [sys.executable, "-m", "tokenmill"]


class Served(NamedTuple):
    api: SyncPrefectClient
    process: psutil.Process
    address: str
    link: str
    export: str  # the line to paste into a shell
    password: str
    explorer: str


@pytest.fixture
def serving(tmp_path):
    """Serves r.json, always with the same database, and sees that stopping leaves no process."""

    @contextmanager
    def serve(*options, ending=signal.SIGTERM, chosen=None):
        port = processes.free_port()
        command, log = [*TOKENMILL, "serve", "r.json", "--port", str(port)], tmp_path / str(port)
        environment = os.environ | {"PREFECT_HOME": str(tmp_path / "home")}
        environment |= {"PREFECT_SERVER_API_AUTH_STRING": chosen} if chosen else {}
        process = processes.start([*command, *options], log, cwd=tmp_path, env=environment)
        try:
            wait_for(lambda: process.poll() or "command line: " in log.read_text(), "serve")
            printed, address = log.read_text(), f"http://127.0.0.1:{port}"
            assert "build-dataset/nightly-test" in printed
            pattern = r"UI is at (\S+)\n.*?explorer is at (\S+)\n.*?(export .*)"
            link, explorer, export = re.search(pattern, printed).groups()
            password = chosen or export.partition("PREFECT_API_AUTH_STRING=")[2]
            with SyncPrefectClient(f"{address}/api", auth_string=password) as api:
                yield Served(
                    api, psutil.Process(process.pid), address, link, export, password, explorer
                )
            family = psutil.Process(process.pid).children(recursive=True)
        finally:
            process.send_signal(ending)
            process.wait()
        wait_for(lambda: not any(map(processes.is_alive, family)), "its processes to end")

    return serve


def log_in(page, link):
    page.goto(link)
    page.get_by_role("link", name="Deployments").first.wait_for()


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
    with serving("--store", "store", "--cron", "5 4 29 2 *") as served:
        api, process, ui = served.api, served.process, f"{served.address}/v2"
        log_in(page, served.link)
        nightly = api.read_deployment_by_name("build-dataset/nightly-test").id
        edit_schedule(page, f"{ui}/deployments/deployment/{nightly}", "* * * * *")
        (schedule,) = api.read_deployment(nightly).schedules
        assert (schedule.slug, schedule.parameters["store"]) == ("nightly", None)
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
        page.get_by_test_id("flow-run-artifacts-grid").get_by_text("test-summary").click()
        page.get_by_text(f"{store}/datasets/test/versions/").first.wait_for()
        page.get_by_role("link", name="Open the report").click()
        page.locator("svg[role=img]").first.wait_for()
        assert page.url.endswith(f"/runs/{run.id}/report")
        assert httpx.get(page.url, trust_env=False).status_code == 401
        page.goto(f"{ui}/runs")
        page.get_by_text(run.state.message).first.wait_for()
    assert tokenmill.open_dataset(f"{store}/datasets/test")["train"].document_count == 50
    assert not (tmp_path / "elsewhere").exists()


def test_a_versions_page_leads_to_a_filled_form_and_its_run_leads_back(
    serving, explored, tmp_path, page
):
    store, first = shutil.copytree(explored.store, tmp_path / "store"), explored.first.version[:12]
    write(tmp_path, {"r.json": json.dumps(recipe_of("data"))})
    with serving("--store", "store", "--cron", "5 4 29 2 *") as served:
        log_in(page, served.link)
        page.goto(served.explorer)
        page.get_by_role("link", name="test", exact=True).click()
        page.get_by_role("link", name=first).click()
        page.get_by_role("link", name="Roll back to this version").click()
        with page.expect_response("**/create_flow_run"):
            page.get_by_role("button", name="Submit").click()
        wait_for(lambda: log.head(f"{store}/datasets/test").action == "rollback", "the rollback")
        done = FlowRunFilter(state={"type": {"any_": ["COMPLETED"]}})
        (run,) = wait_for(lambda: served.api.read_flow_runs(flow_run_filter=done), "the run to end")

        page.goto(served.explorer)
        page.get_by_role("row", name=first).get_by_role("link").click()
        page.get_by_role("row", name="rollback").get_by_role("link", name="run ").click()
        page.get_by_text(run.name).first.wait_for()
        page.goto(f"{served.address}/v2/runs/flow-run/{run.id}")
        page.get_by_role("tab", name="Artifacts").click()
        page.get_by_test_id("flow-run-artifacts-grid").get_by_text("test-history").click()
        link = page.get_by_role("link", name="in the explorer").get_attribute("href")
        page.goto(link)
        assert page.url == f"{served.explorer}/datasets/test/{first}"
        assert httpx.get(page.url, trust_env=False).status_code == 401


START_A_RUN = """async ([address, deployment, password]) => {
  const url = `${address}/api/deployments/${deployment}/create_flow_run`;
  const headers = {"Content-Type": "application/json", Authorization: `Basic ${btoa(password)}`};
  const post = (options) => fetch(url, {method: "POST", ...options}).then(r => r.status, () => 0);
  const opens = await new Promise((resolve) => {
    const socket = new WebSocket(`${address.replace("http", "ws")}/api/events/in`, "prefect");
    socket.onopen = () => resolve(true);
    socket.onerror = () => resolve(false);
  });
  // A blob has no content type, so this request needs no preflight.
  await post({mode: "no-cors", credentials: "include", body: new Blob(["{}"])});
  return [await post({headers, body: "{}"}), opens];
}"""


def test_only_the_printed_link_and_line_can_start_a_run(serving, site, store, tmp_path, page):
    recipe = recipe_of("data", store="elsewhere")
    write(tmp_path, {"data/a.jsonl": jsonl(texts(50)), "r.json": json.dumps(recipe)})
    site.files["/page.html"] = b"<!doctype html><p>Another origin"
    with serving("--store", "store", "--cron", "5 4 29 2 *") as served:
        api, address = served.api, served.address
        assert httpx.post(f"{address}/api/flows/filter", trust_env=False).status_code == 401
        assert httpx.get(address, headers={"Host": "a.test"}, trust_env=False).status_code == 403
        page.goto(served.link + "0")
        page.get_by_text("does not have the server's password").wait_for()
        log_in(page, served.link)
        assert served.password not in page.url

        adhoc = api.read_deployment_by_name("build-dataset/adhoc").id
        runs, call = FlowRunFilter(deployment_id={"any_": [adhoc]}), [address, str(adhoc)]
        page.goto(f"{site.url}/page.html")
        assert page.evaluate(START_A_RUN, [*call, served.password]) == [0, False]
        assert api.read_flow_runs(flow_run_filter=runs) == []

        line = f"prefect deployment run build-dataset/adhoc -p recipe={tmp_path}/r.json --watch"
        done = subprocess.run("sh", input=f"{served.export}\n{line}", text=True, cwd=tmp_path)
        assert done.returncode == 0
        family = [served.process, *served.process.children(recursive=True)]
        secret = served.password.partition(":")[2]
        assert secret not in repr([member.as_dict(["cmdline"]) for member in family])

        page.goto(f"{address}/v2/deployments")  # The same script works from the UI's own origin.
        assert page.evaluate(START_A_RUN, [*call, served.password]) == [201, True]
    assert tokenmill.open_dataset(f"{store}/datasets/test")["train"].document_count == 50
    assert not (tmp_path / "elsewhere").exists()
    files = [path for path in (tmp_path / "home").rglob("*") if path.is_file()]
    holding = {p.name: p.stat().st_mode & 0o777 for p in files if secret.encode() in p.read_bytes()}
    assert holding == {"tokenmill-password": 0o600}


def test_a_password_that_the_user_chose_is_used_and_not_printed(serving, tmp_path):
    write(tmp_path, {"r.json": json.dumps(recipe_of("data"))})
    with serving(chosen="me:chosen") as served:
        assert served.api.read_work_pool("tokenmill").type == "process"
        assert served.link == served.address
    assert "me:chosen" not in (tmp_path / served.address.rpartition(":")[2]).read_text()
    assert not (tmp_path / "home/tokenmill-password").exists()


def test_a_restart_frees_the_nightly_build_and_keeps_what_was_set(serving, site, tmp_path):
    gate = threading.Event()
    site.files["/a.txt"], site.script = b"a", [lambda: gate.wait(300) and None]
    write(tmp_path, {"r.json": json.dumps(recipe_of(f"{site.url}/a.txt", store="first"))})
    with serving("--cron", "5 4 29 2 *", ending=signal.SIGHUP) as first:
        api = first.api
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

    with serving() as second:
        api = second.api
        assert second.password == first.password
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
