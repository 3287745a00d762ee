"""Creates a run's artifacts so that the UI lists its summary first.

The UI sorts artifacts by id, from the highest, and the server draws each id at random. So an
artifact is made again until its id is in the right range, which takes a few tries.
"""

from collections.abc import Callable
from uuid import UUID

from prefect import get_client

_LOWEST_SUMMARY_ID = UUID("c0000000-0000-0000-0000-000000000000")  # A quarter of ids are higher.
_MOST_TRIES = 60


def create_in_order(create: Callable[[], object], first: bool = False) -> UUID:
    """Calls `create`, which returns a new artifact's id, and returns the id that was kept."""
    made = UUID(str(create()))
    for _ in range(_MOST_TRIES):
        # Ids that are not random, as a later server may give, would be no better on another try.
        if made.version != 4 or (made >= _LOWEST_SUMMARY_ID) == first:
            break
        with get_client(sync_client=True) as client:
            client.delete_artifact(made)
        made = UUID(str(create()))
    return made
