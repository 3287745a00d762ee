"""Who may open the explorer, and what it may read."""

import re
import signal
import socket
import sys

import httpx
import psutil
import pytest

from support import processes

PATHS = ["/", "/datasets/test", "/datasets/test/current/documents/0-0", "/manage", "/nothing"]


def test_the_command_listens_on_loopback_and_wants_its_token(explored, tmp_path):
    command = [sys.executable, "-m", "tokenmill", "explore", explored.last.folder, "--port", "0"]
    process = processes.start(command, log := tmp_path / "log")
    try:
        link = processes.wait_for(lambda: re.search(r"http\S+(?=\n)", log.read_text()), "it")[0]
        address = link.partition("/?")[0]
        with httpx.Client(base_url=address, trust_env=False, timeout=99) as client:
            for path in (*PATHS, "/?token=wrong", "/?token="):
                assert client.get(path).status_code == 401
            assert client.get(link).headers["location"] == "/"
            assert explored.last.version[:12] in client.get("/").text
            assert link.rpartition("=")[2] not in str(client.cookies)
            assert client.post("/").status_code == 405
            for headers in ({"Host": "other.test"}, {"Origin": "http://127.0.0.1:1"}):
                assert client.get("/", headers=headers).status_code == 403
        sockets = psutil.Process(process.pid).net_connections()
        assert {own.laddr.ip for own in sockets if own.status == "LISTEN"} == {"127.0.0.1"}
        process.send_signal(signal.SIGINT)
        assert process.wait() == 0
        assert "Traceback" not in log.read_text()
    finally:
        processes.kill(process)


def test_the_command_names_what_is_wrong(cli, explored, tmp_path, monkeypatch):
    assert "has no datasets" in cli("explore", tmp_path / "nothing", code=1).err
    assert "a folder or S3" in cli("explore", "https://127.0.0.1:9/data", code=2).err
    with socket.create_server(("127.0.0.1", 0)) as busy:
        port = busy.getsockname()[1]
        assert "Choose another" in cli("explore", explored.store, "--port", port, code=2).err
    monkeypatch.setenv("TOKENMILL_ALLOW_STORES", str(tmp_path))
    assert "is not allowed" in cli("explore", explored.store, code=2).err


def test_a_link_does_not_lead_out_of_the_allowed_stores(explore, explored, tmp_path, monkeypatch):
    (tmp_path / "datasets").mkdir()
    (tmp_path / "datasets/test").symlink_to(explored.last.folder)
    visit = explore(tmp_path)
    assert explored.last.version[:12] in visit("/").text
    monkeypatch.setenv("TOKENMILL_ALLOW_STORES", str(tmp_path))
    assert explored.last.version[:12] not in visit("/").text
    assert "is not allowed" in visit("documents", 403).text


@pytest.mark.parametrize("name", ["%2E%2E", "..%2Fdatasets%2Ftest"])
def test_an_address_names_no_location(visit, name):
    visit(f"/datasets/{name}/current", 404)


def test_datasets_of_one_name_in_two_stores_stay_apart(explore, explored, shared):
    page = explore(explored.store, shared.folder)("/")
    versions = [page.click(name).all("//header//code")[0] for name in page.all("//tbody//a")]
    assert versions == [explored.last.version[:12], shared.version[:12]]
