"""Says how a build ended, in the run's state and in a tag, which the list of runs shows."""

import re
from typing import cast

from prefect import get_client, runtime
from prefect.states import Completed

from tokenmill.display import counted
from tokenmill.pipeline.result import BuildResult

_EARLIER_OUTCOME = re.compile(r"(published|unchanged|held) [0-9a-f]{12}(, [\d,]+ warnings?)?")


def completed(result: BuildResult) -> BuildResult:
    """Returns the run's final state, which Prefect unwraps, so that callers get `result`.

    The state keeps the name Completed, because events are named after it and automations wait
    for `prefect.flow-run.Completed`.
    """
    outcome = f"{result.status} {result.version[:12]}"
    if result.warnings:
        outcome += f", {counted(len(result.warnings), 'warning')}"
    with get_client(sync_client=True) as client:
        run = client.read_flow_run(runtime.flow_run.id)
        others = [tag for tag in run.tags if not _EARLIER_OUTCOME.fullmatch(tag)]
        client.update_flow_run(run.id, tags=[outcome, *others])
    return cast(BuildResult, Completed(message=outcome, data=result))
