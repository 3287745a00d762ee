"""What a run's links to its report, its manifest and its version give, and what they refuse."""

import shutil
import uuid

import httpx
import pytest
from prefect import settings
from prefect.client.schemas.actions import ArtifactCreate
from prefect.settings import get_current_settings

from tokenmill.deployments import explorer


@pytest.fixture
def get(api, shared):
    """Asks for the report of a run whose artifact records this location."""
    own = tuple(get_current_settings().api.auth_string.get_secret_value().split(":"))

    def request(location, kind="report", auth=own, **options):
        run = uuid.uuid4()
        recorded = {kind.replace("explore", "manifest"): location}
        api.create_artifact(ArtifactCreate(flow_run_id=run, metadata_=recorded))
        with explorer.serving_explorer([shared.folder], 0) as address:
            return httpx.get(f"{address}/runs/{run}/{kind}", trust_env=False, auth=auth, **options)

    return request


def test_it_gives_a_report_that_can_run_no_script_and_a_manifest(get, shared):
    answer = get(shared.result.report)
    with open(shared.result.report, "rb") as file:
        assert answer.content == file.read()
    assert answer.headers["content-security-policy"].startswith("sandbox; default-src 'none'")
    manifest = f"{shared.folder}/versions/{shared.version}.json"
    assert get(manifest, "manifest").json() == shared.manifest


def test_it_leads_to_the_runs_version_if_that_is_open(get, shared, explored):
    answer = get(f"{shared.folder}/versions/{shared.version}.json", "explore")
    assert answer.headers["location"] == f"/datasets/test/{shared.version[:12]}"
    other = f"{explored.last.folder}/versions/{explored.last.version}.json"
    assert "tokenmill explore" in get(other, "explore").text


def test_it_gives_no_other_file(get, shared, site, tmp_path):
    shard = f"{shared.folder}/{shared.shards()[0]['path']}"
    loose = shutil.copytree(f"{shared.folder}/reports", tmp_path / "reports")
    name = f"{shared.version}.html"
    for location in (shard, f"{loose}/{name}", f"{site.url}/datasets/a/reports/{name}"):
        assert get(location).status_code == 403
    assert get(shard, "shard").status_code == 404
    assert "gc may have removed" in get(f"{tmp_path}/datasets/a/reports/{name}").text


def test_it_reads_only_allowed_stores(get, shared, monkeypatch, tmp_path):
    (tmp_path / "datasets").symlink_to(f"{shared.folder}/..")
    monkeypatch.setenv("TOKENMILL_ALLOW_STORES", str(tmp_path))
    linked = f"{tmp_path}/datasets/test/reports/{shared.version}.html"
    assert [get(url).status_code for url in (shared.result.report, linked)] == [403, 403]
    monkeypatch.setenv("TOKENMILL_ALLOW_STORES", shared.folder)
    assert get(shared.result.report).status_code == 200


def test_it_wants_the_password(get, shared):
    for login in (None, ("tokenmill", "wrong")):
        assert get(shared.result.report, auth=login).status_code == 401


@pytest.mark.parametrize("headers", [{"Host": "other.test"}, {"Origin": "http://127.0.0.1:1"}])
def test_it_answers_no_other_name_or_origin(get, shared, headers):
    assert get(shared.result.report, headers=headers).status_code == 403


def test_it_answers_at_the_address_that_links_have(get, shared, monkeypatch):
    monkeypatch.setenv("TOKENMILL_REPORTS_URL", "https://Reports.test/")
    assert get(shared.result.report, headers={"Host": "reports.test"}).status_code == 200


def test_it_does_not_listen_beyond_loopback_without_a_password(monkeypatch):
    monkeypatch.setattr(explorer.uvicorn, "run", lambda *_, **__: pytest.fail("It listened."))
    with (
        settings.temporary_settings({settings.PREFECT_API_AUTH_STRING: None}),
        pytest.raises(SystemExit, match="Set PREFECT_API_AUTH_STRING"),
    ):
        explorer.main("0.0.0.0", "0")
