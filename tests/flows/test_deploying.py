"""Which store the scheduled deployments have after they are deployed again."""

import uuid

import pytest
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import DeploymentUpdate
from ruamel.yaml import YAML

from support.stack import ROOT
from tokenmill.service.deploy import DeployTarget, _deployments, _full_name


@pytest.mark.parametrize(
    ("first", "typed", "second", "wanted"),
    [
        (None, "/typed", None, "/typed"),
        ("/flag", "/typed", "/flag", "/typed"),
        ("/flag", "/typed", None, "/typed"),
        ("/flag", "/typed", "/new", "/new"),
        ("/flag", None, "/flag", "/flag"),
        ("/flag", "/flag", None, None),
    ],
)
def test_a_store_from_the_form_stays_until_the_flag_names_another(
    prefect_url, first, typed, second, wanted
):
    name = uuid.uuid4().hex
    shipped = YAML(typ="safe").load(ROOT / "deployments" / "prefect.yaml")["deployments"]

    def deploy(api, flag):
        target = DeployTarget(name, "/r.yaml", flag or "/recipe", bool(flag))
        for item in _deployments(api, [d for d in shipped if "schedules" in d], [target], None):
            flow = api.create_flow_from_name(_full_name(item).partition("/")[0])
            made = api.create_deployment(
                flow, item["name"], version=item["version"], parameters=item["parameters"]
            )
            yield api.read_deployment(made)

    with SyncPrefectClient(prefect_url) as api:
        nightly, *_ = deploy(api, first)
        edited = nightly.parameters | {"store": typed}
        api.update_deployment(nightly.id, DeploymentUpdate(parameters=edited))
        nightly, verify, gc = deploy(api, second)
    assert nightly.parameters == {"recipe": "/r.yaml", "store": wanted}
    folder = f"{wanted or '/recipe'}/datasets/{name}"
    assert (verify.parameters["dataset"], gc.parameters["where"]) == (folder, folder)
