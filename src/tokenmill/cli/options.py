"""Defines the arguments and options that several commands share."""

from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Option

from tokenmill.errors import UsageError

if TYPE_CHECKING:
    from tokenmill.dataset.manifest import Manifest

Dataset = Annotated[
    str,
    Argument(
        metavar="DATASET", help="The dataset's folder or one of its manifests, local or remote."
    ),
]
Version = Annotated[
    str | None, Option("--version", help="One of the dataset's versions, or its first characters.")
]
Json = Annotated[bool, Option("--json", help="Print the result as one JSON object.")]
Store = Annotated[
    str | None,
    Option(
        help="A folder or an s3:// URL. Default: the recipe's, "
        "else TOKENMILL_STORE, else ./tokenmill-store."
    ),
]
Settings = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="Change a key of the recipe, as in name=trial."),
]
LongChats = Annotated[
    Literal["truncate", "drop", "split"] | None,
    Option(help="What to do with a chat that is longer than a row."),
]
State = Annotated[
    str | None,
    Option(metavar="FILE", help="A training job's state, as JSON, or a checkpoint of the Trainer."),
]
GlobalBatchSize = Annotated[
    int | None, Option(min=1, help="The samples in a step. Default: as the state says.")
]
Quick = Annotated[
    bool, Option("--quick", help="Check only that each object exists and has its size.")
]


def one_version(named: str | None, option: str | None) -> str | None:
    """Returns the version that an argument or `--version` gives, and refuses two at once."""
    if named is not None and option is not None:
        raise UsageError("The version is named already. Give it only once: leave out --version.")
    return option if named is None else named


def open_version(dataset: str, version: str | None) -> tuple[str, "Manifest"]:
    """Returns a dataset's folder, and the manifest that the argument and `--version` name."""
    from tokenmill.dataset.versions import locate, read_manifest, version_named_by

    folder, url = locate(dataset)
    if version is None:
        return folder, read_manifest(url)
    from tokenmill.dataset.log import DatasetFolder

    one_version(version_named_by(url), version)
    return folder, DatasetFolder(folder).manifest(version)
