"""The command that shows what a recipe's steps do to a sample."""

from json import dumps
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from tokenmill.cli.options import Json, Settings
from tokenmill.cli.output import say, say_json, say_table, warn
from tokenmill.display import byte_size, counted, quoted, redact

if TYPE_CHECKING:
    from tokenmill.pipeline.preview import PreviewStep, SampledDocument, SourcePreview

_SHOWN_CHARACTERS = 100


def preview(
    recipe: Annotated[str, Argument(metavar="RECIPE", help="A recipe file.")],
    documents: Annotated[
        int, Option(min=1, max=1_000_000, help="How many documents to take from each source.")
    ] = 1000,
    output: Annotated[
        str | None, Option(help="A folder in which to save kept.jsonl and dropped.jsonl.")
    ] = None,
    settings: Settings = None,
    json: Json = False,
) -> None:
    """Show what the steps keep, drop and change in a sample. Nothing is published."""
    from tokenmill.pipeline.preview import ASSUMED_BYTES_PER_TOKEN, preview
    from tokenmill.recipe.files import load_recipe

    found, sampled = preview(load_recipe(recipe, settings or ()), documents)
    if output:
        _save(output, sampled)
    warn(warning for source in found.sources for warning in source.warnings)
    if json:
        say_json(found)
        return
    for source in found.sources:
        _say_source(source)
    if found.estimated_tokens is not None:
        assumed = "" if found.has_tokenizer else f", at {ASSUMED_BYTES_PER_TOKEN} bytes a token"
        say(f"In all: about {_rounded(found.estimated_tokens)} tokens before any dedup{assumed}.")
    if output:
        say(f"Saved kept.jsonl and dropped.jsonl in {redact(output)}")


def _say_source(source: "SourcePreview") -> None:
    files = f"{source.files_sampled:,} of {counted(source.files, 'file')}"
    say(f"{source.name}: {counted(source.documents, 'document')} from {files}")
    for what, counts in (
        ("Reading dropped", source.dropped_in_reading),
        ("Counted", source.counted),
    ):
        if counts:
            say(f"{what}: {', '.join(f'{count:,} {name}' for name, count in counts.items())}")
    if source.steps:
        say()
        header = ["step", "documents", "dropped", "changed", "kept", "text left"]
        say_table(header, [_row(step) for step in source.steps])
    for step in source.steps:
        _say_examples(step)
    say()
    tokens = source.estimated_tokens
    estimate = "" if tokens is None else f" The whole source gives about {_rounded(tokens)} tokens."
    say(f"Kept {source.kept:,} of {source.documents:,}.{estimate}")
    say()


def _row(step: "PreviewStep") -> list[str]:
    before, after = step.documents_before, step.documents_after
    counts = (f"{count:,}" for count in (before, before - after, step.documents_changed))
    return [
        step.name,
        *counts,
        f"{after / before:.0%}" if before else "-",
        byte_size(step.bytes_after),
    ]


def _say_examples(step: "PreviewStep") -> None:
    """Shows one example of each rule, from the commonest, and one change."""
    counts = sorted(step.dropped.items(), key=lambda item: -item[1])
    for reason, count in [*counts, ("", step.documents_changed)]:
        if example := next((found for found in step.examples if found.reason == reason), None):
            say()
            what = f"{reason} dropped" if reason else f"{step.name} changed"
            say(f"{what} {count:,}, such as {example.origin}")
            if example.why:
                say(f"    {example.why}")
            say(f"    {quoted(example.text, _SHOWN_CHARACTERS)}")
            if example.changed_to is not None:
                say(f" -> {quoted(example.changed_to, _SHOWN_CHARACTERS)}")


def _rounded(count: int) -> str:
    return f"{int(float(f'{count:.2g}')):,}"


def _save(folder: str, sampled: list["SampledDocument"]) -> None:
    from tokenmill import storage
    from tokenmill.storage import urls

    for name, is_dropped in (("kept.jsonl", False), ("dropped.jsonl", True)):
        records = (
            {key: value for key, value in document._asdict().items() if value}
            for document in sampled
            if bool(document.reason) == is_dropped
        )
        lines = "".join(dumps(record, ensure_ascii=False) + "\n" for record in records)
        storage.write(urls.join(urls.absolute(folder), name), lines.encode(errors="replace"))
