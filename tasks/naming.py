"""Names a flow run for what it works on, unless a person has named it."""

from datetime import UTC, datetime
from importlib.resources import files
from typing import Any

from coolname.loader import load_config
from prefect import get_client, runtime


def name_run(subject: str) -> None:
    if not is_generated_name(runtime.flow_run.name):
        return
    with get_client(sync_client=True) as client:
        name = f"{subject} {datetime.now(UTC):%Y-%m-%d %H:%M:%S}"
        client.update_flow_run(runtime.flow_run.id, name=name)


def is_generated_name(name: str) -> bool:
    """Tells whether Prefect's server could have made up this name, such as `brave-otter`.

    A run does not record who named it, so this looks in the word lists that the server uses.
    """
    lists: dict[str, Any] = load_config(str(files("coolname") / "data"))
    words = {key: entry.get("words", ()) for key, entry in lists.items()}
    first, _, second = name.partition("-")
    is_animal = any(second in words[key] for key in words if key.startswith("animal"))
    return is_animal and any(first in found for found in words.values())
