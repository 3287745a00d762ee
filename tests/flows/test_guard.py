"""Whom the embedded server answers, and how the password of `serve` is kept."""

import os

import httpx
import pytest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from tokenmill import StorageError
from tokenmill.deployments.login import stored_password


@pytest.fixture
def status(prefect_url):
    own = tuple(os.environ["PREFECT_API_AUTH_STRING"].split(":"))

    def of_request(auth=own, **headers):
        url = f"{prefect_url}/flows/filter"
        return httpx.post(url, auth=auth, headers=headers, trust_env=False).status_code

    return of_request


def test_the_embedded_server_wants_its_password(status):
    assert [status(), status(None), status(("tokenmill", ""))] == [200, 401, 401]


@pytest.mark.parametrize(
    ("host", "wanted"),
    [
        *((host, 200) for host in ("localhost:1", "LOCALHOST", "127.0.0.1", "[::1]", "[::1]:80")),
        *((host, 403) for host in ("a.test", "127.0.0.1.a.test:80", "localhost:1@a.test", "")),
    ],
)
def test_it_answers_only_at_a_loopback_name(status, host, wanted):
    assert status(Host=host) == wanted


def test_it_answers_only_its_own_origin(status, prefect_url):
    assert status(Origin=prefect_url.removesuffix("/api")) == 200
    others = ["http://a.test", "http://127.0.0.1:1", "http://127.0.0.1", "null"]
    assert {status(Origin=origin) for origin in others} == {403}


def test_a_websocket_from_another_origin_is_refused(prefect_url):
    url = prefect_url.replace("http", "ws") + "/events/out"
    with connect(url, subprotocols=["prefect"], proxy=None) as socket:
        assert socket.subprotocol == "prefect"
    with pytest.raises(InvalidStatus, match="403"):
        connect(url, subprotocols=["prefect"], proxy=None, origin="http://a.test").close()


def test_no_page_can_frame_it(prefect_url):
    assert httpx.get(f"{prefect_url}/health", trust_env=False).headers["x-frame-options"] == "DENY"


def test_the_password_lasts_until_others_could_read_it(tmp_path):
    first = stored_password(home := tmp_path / "home")
    path = home / "tokenmill-password"
    assert (stored_password(home), path.stat().st_mode & 0o777) == (first, 0o600)
    path.chmod(0o644)
    assert (stored_password(home) != first, path.stat().st_mode & 0o777) == (True, 0o600)
    path.write_text("")
    assert len(stored_password(home)) > 40
    with pytest.raises(StorageError, match="set PREFECT_HOME"):
        stored_password(path)
