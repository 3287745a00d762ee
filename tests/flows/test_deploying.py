"""What the deployments have after they are deployed again."""

import uuid

import pytest
from prefect.client.schemas.actions import DeploymentUpdate
from prefect.client.schemas.schedules import CronSchedule

from tokenmill import UsageError
from tokenmill.deployments.deploy import DeployTarget, deploy


@pytest.fixture
def deployed(api):
    """Deploys one recipe, and returns its nightly build, its verification and its gc."""
    name = uuid.uuid4().hex

    def again(store=None, cron=None):
        names = deploy([DeployTarget(name, "/r.yaml", store or "/recipe", bool(store))], cron)
        return [api.read_deployment_by_name(found) for found in names if name in found]

    return again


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
    api, deployed, first, typed, second, wanted
):
    nightly, *_ = deployed(first)
    edited = nightly.parameters | {"store": typed}
    api.update_deployment(nightly.id, DeploymentUpdate(parameters=edited))
    nightly, verify, gc = deployed(second)
    assert nightly.parameters == {"recipe": "/r.yaml", "store": wanted}
    folder = f"{wanted or '/recipe'}/datasets/{nightly.name.removeprefix('nightly-')}"
    assert (verify.parameters["dataset"], gc.parameters["where"]) == (folder, folder)


def test_new_deployments_queue_their_runs_and_gc_starts_paused(deployed):
    found = [
        (
            item.paused,
            [(s.schedule.cron, s.schedule.timezone, s.active) for s in item.schedules],
            item.global_concurrency_limit.limit,
            item.concurrency_options.collision_strategy,
        )
        for item in deployed()
    ]
    assert found == [
        (False, [("0 2 * * *", "UTC", True)], 1, "ENQUEUE"),
        (False, [("0 5 * * 0", "UTC", True)], 1, "ENQUEUE"),
        (True, [("0 12 * * 0", "UTC", False)], 1, "ENQUEUE"),
    ]


def test_whatever_an_operator_edited_stays(api, deployed):
    def settings(deployment):
        limit = deployment.global_concurrency_limit.limit
        return limit, deployment.model_dump(exclude={"updated", "global_concurrency_limit"})

    edits = DeploymentUpdate(
        description="Ask {{ Ada }} first.",
        tags=["team-a"],
        concurrency_limit=3,
        concurrency_options={"collision_strategy": "CANCEL_NEW"},
        work_pool_name="tokenmill",
        work_queue_name="urgent",
        paused=True,
    )
    edited = []
    for deployment in deployed(cron="1 1 * * *"):
        api.update_deployment(deployment.id, edits)
        berlin = CronSchedule(cron="7 7 * * *", timezone="Europe/Berlin")
        api.update_deployment_schedule(deployment.id, deployment.schedules[0].id, schedule=berlin)
        edited.append(settings(api.read_deployment(deployment.id)))
    assert edited[0][1]["tags"] == ["team-a"]
    for cron in ("1 1 * * *", None, "1 1 * * *"):
        assert list(map(settings, deployed(cron=cron))) == edited


def test_another_cron_moves_the_schedule_and_leaves_its_pause(api, deployed):
    def schedules(cron):
        return [(s.slug, s.schedule.cron, s.active) for s in deployed(cron=cron)[0].schedules]

    nightly = deployed(cron="1 1 * * *")[0]
    api.update_deployment_schedule(nightly.id, nightly.schedules[0].id, active=False)
    assert schedules("2 2 * * *") == [("nightly", "2 2 * * *", False)]
    api.delete_deployment_schedule(nightly.id, nightly.schedules[0].id)
    assert schedules("2 2 * * *") == []
    assert schedules("3 3 * * *") == [("nightly", "3 3 * * *", True)]
    with pytest.raises(UsageError, match='--cron "at night" is not a schedule'):
        schedules("at night")


def test_the_served_store_reaches_the_adhoc_deployments_until_it_is_left_out(api):
    def stores(adhoc):
        *builds, manage = (api.read_deployment_by_name(n) for n in deploy([], None, adhoc))
        assert "store" not in manage.parameters
        return [deployment.parameters["store"] for deployment in builds]

    assert stores({"store": "/flag"}) == ["/flag", "/flag"]
    assert stores(None) == ["/flag", "/flag"]  # as `tokenmill deploy` does
    assert stores({"store": None}) == [None, None]
