"""The commands about attributes: query and train-classifier."""

from itertools import islice
from json import dumps
from typing import Annotated, Any

from typer import Argument, Option

from tokenmill.cli.options import Dataset, Json, Version, open_version
from tokenmill.cli.output import plain, say, say_json, say_table, warn
from tokenmill.display import printable, redact

_TABLE_ROWS = 1000  # Columns are aligned within this many rows, so that any number can be printed.


def query(
    dataset: Dataset,
    sql: Annotated[str, Argument(metavar="SQL", help="A query on the table `documents`.")],
    version: Version = None,
    json: Json = False,
) -> None:
    """Run SQL on the documents of a dataset, kept and dropped, and on their attributes."""
    from tokenmill.manage import query

    opened = query.Version(*open_version(dataset, version))
    with query.open_database({"documents": opened}) as database:
        if database.lacks_dropped and any(source.dropped for source in opened.manifest.sources):
            warn(["The store's work files are not here, so no dropped document is in the table."])
        names, rows = database.select(sql)
        if json:
            keys = [n if n not in names[:at] else f"{n}_{at + 1}" for at, n in enumerate(names)]
            before = '{"rows": ['
            for row in rows:
                print(f"{before}\n  {dumps(plain(dict(zip(keys, row, strict=True))))}", end="")
                before = ","
            print("\n]}" if before == "," else '{"rows": []}')
            return
        say_table(names, [list(map(_cell, row)) for row in islice(rows, _TABLE_ROWS)])
        while more := [list(map(_cell, row)) for row in islice(rows, _TABLE_ROWS)]:
            say()
            say_table(names, more)


def _cell(value: Any) -> str:
    value = plain(value)
    if isinstance(value, float):
        return f"{value:.6g}" if abs(value) < 10**5 else f"{value:.0f}"
    text = value if isinstance(value, str) else dumps(value, ensure_ascii=False)
    return "-" if value is None else printable(text).replace("\n", r"\n")


_EXAMPLES = "A file, folder or glob, or a recipe for any other source. It may be given again."


def train_classifier(
    positive: Annotated[list[str], Option(metavar="PATH", help=f"Good documents. {_EXAMPLES}")],
    negative: Annotated[list[str], Option(metavar="PATH", help="Bad documents, likewise.")],
    output: Annotated[str, Option(metavar="FILE", help="Where to save the model.")],
    max_documents: Annotated[
        int, Option(min=10, help="The most examples to take from each side.")
    ] = 100_000,
    json: Json = False,
) -> None:
    """Train a fastText model for `classify`, which gives good documents the label `positive`."""
    from tokenmill.pipeline.classifier import train_classifier

    found = train_classifier(positive, negative, output, max_documents)
    warn(found.warnings)
    if json:
        say_json(found)
        return
    taught, held = found.trained_on, found.held_back
    say(f"Trained on {taught['positive']:,} good and {taught['negative']:,} bad documents.")
    say(
        f"On {held['positive']:,} good and {held['negative']:,} bad ones that were held back, "
        f"precision is {found.precision:.2f} and recall is {found.recall:.2f}."
    )
    say(f"Saved {redact(output)}")
