"""Runs the stages under a lease, and again whenever the store changes beneath them."""

import random
import time
from collections.abc import Callable
from typing import TypeVar

from tokenmill.checks.verify import verify
from tokenmill.display import counted
from tokenmill.errors import StartOver, StorageError
from tokenmill.history.leases import Lease, lease
from tokenmill.stages.build import Build
from tokenmill.stages.publish import start

R = TypeVar("R")

_MOST_PASSES = 25


def until_done(build: Build, one_pass: Callable[[Build, Lease], R]) -> R:
    for attempt in range(_MOST_PASSES):
        build.used.clear()
        try:
            with lease(build.store, build.recipe.name) as held:
                if build.repair and not attempt:
                    _mark_damage(build)
                return one_pass(build, held)
        except StartOver as error:
            build.warn(reason := str(error))
            time.sleep(random.uniform(0, 0.05 * attempt))  # so that racers fall out of step
    raise StorageError(f"The build had to start over {_MOST_PASSES} times, and gave up. {reason}")


def _mark_damage(build: Build) -> None:
    """Damaged objects stay in place until their replacements are renamed over them."""
    if manifest := start(build).manifest:
        damaged = verify(build.folder, manifest).damaged
        build.damaged.update(f"{build.dataset_path}/{item.path}" for item in damaged)
        if damaged:
            build.warn(f"The repair found {counted(len(damaged), 'damaged object')} to make again.")
