"""Defines the arguments and options that several commands share."""

from typing import Annotated

from typer import Argument, Option

from tokenmill.errors import UsageError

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
Quick = Annotated[
    bool, Option("--quick", help="Check only that each object exists and has its size.")
]


def one_version(named: str | None, option: str | None) -> str | None:
    """Returns the version that an argument or `--version` gives, and refuses two at once."""
    if named is not None and option is not None:
        raise UsageError("The version is named already. Give it only once: leave out --version.")
    return option if named is None else named
