"""Runs the stages under a lease, and again whenever the store changes beneath them."""

import random
import time
from collections.abc import Callable
from typing import TypeVar

from tokenmill.errors import RestartBuild, StorageError
from tokenmill.history.leases import Lease, lease
from tokenmill.stages import repair
from tokenmill.stages.build import Build
from tokenmill.stages.publish import start

R = TypeVar("R")

_MOST_PASSES = 25


def until_done(build: Build, one_pass: Callable[[Build, Lease], R]) -> R:
    for attempt in range(_MOST_PASSES):
        build.used.clear()
        try:
            with lease(build.store, build.recipe.name) as held:
                current = start(build).manifest if build.repair else None
                if current and (found := repair.mark_damage(build, current)):
                    build.warn(found)
                result = one_pass(build, held)
                if build.mending:
                    repair.report_what_is_left(build)
                return result
        except RestartBuild as error:
            build.warn(reason := str(error))
            time.sleep(random.uniform(0, 0.05 * attempt))  # so that racers fall out of step
    raise StorageError(f"The build had to start over {_MOST_PASSES} times, and gave up. {reason}")
