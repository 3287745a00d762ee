"""`tokenmill serve` on one machine, and the report in a real browser."""

import json
import os
import signal
import sys

import psutil
import pytest

import tokenmill
from support import processes
from support.building import recipe_of
from support.corpora import jsonl, texts, write

pytestmark = pytest.mark.service


def test_serve_gives_the_ui_and_builds_on_a_schedule(data, store, tmp_path):
    write(tmp_path, {"data/a.jsonl": jsonl(texts(50)), "r.json": json.dumps(recipe_of("data"))})
    port, log = processes.free_port(), tmp_path / "log"
    command = [
        sys.executable,
        "-m",
        "tokenmill",
        "serve",
        "r.json",
        "--store",
        "store",
        "--port",
        str(port),
        "--cron",
        "* * * * *",
    ]
    process = processes.start(
        command, log, cwd=tmp_path, env=os.environ | {"PREFECT_HOME": str(tmp_path / "home")}
    )
    try:
        processes.wait_for(
            lambda: process.poll() or os.path.exists(f"{store}/datasets/test/manifest.json"),
            "the build",
            300,
        )
        assert "build-dataset/nightly-test" in log.read_text()
        assert processes.answers(f"http://127.0.0.1:{port}/dashboard")
        family = psutil.Process(process.pid).children(recursive=True)
        listening = {
            c.laddr.ip for p in family[:2] for c in p.net_connections() if c.status == "LISTEN"
        }
    finally:
        process.send_signal(signal.SIGTERM)
        process.wait()
    assert listening == {"127.0.0.1"}
    assert tokenmill.open_dataset(f"{store}/datasets/test")["train"].document_count == 50
    processes.wait_for(
        lambda: not any(p.is_running() and p.status() != "zombie" for p in family),
        "its processes to end",
    )


@pytest.mark.parametrize("width", [1360, 360])
def test_the_report_fits_the_window_and_asks_for_nothing(shared, page, width):
    asked = []
    page.on("request", lambda request: asked.append(request.url))
    page.set_viewport_size({"width": width, "height": 800})
    page.goto(f"file://{shared.result.report}")
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert page.locator("svg[role=img]").count() == 2
    assert asked == [f"file://{shared.result.report}"]
