"""Defines the arguments and options that several commands share."""

from typing import Annotated

from typer import Argument, Option

Dataset = Annotated[
    str,
    Argument(
        metavar="DATASET", help="The dataset's folder or one of its manifests, local or remote."
    ),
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
