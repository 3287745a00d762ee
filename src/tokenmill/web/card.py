"""Writes a dataset card in Markdown, from the manifest alone."""

import json
from collections.abc import Iterator

from tokenmill.dataset import summary
from tokenmill.dataset.hashing import concealed
from tokenmill.dataset.manifest import Manifest, SourceRecord
from tokenmill.dataset.summary import Table, markdown_table
from tokenmill.display import byte_size, counted, markdown_text, printable, redact
from tokenmill.storage import urls
from tokenmill.web.warnings import warnings_of


def card(manifest: Manifest, loading: str) -> str:
    """`loading` is the Python that opens the dataset."""
    tokens = sum(split.token_count for split in manifest.splits.values())
    parts = [
        f"# {markdown_text(manifest.name)}",
        f"A dataset of {counted(tokens, 'token')} for training language models, made with "
        f"tokenmill. Its version is `{manifest.version}`, in the format {manifest.format}.",
        "## Splits",
        markdown_table(summary.split_table(manifest)),
        "## Sources",
        "The manifest lists each source's files with their hashes. It records no licences.",
        markdown_table(_sources(manifest)),
        *(part for source in manifest.sources for part in _steps_and_drops(source)),
        "## Tokenizer",
        f"It {_tokenizer_origin(manifest)}, and its SHA-256 is `{manifest.tokenizer_sha256}`. It "
        f"has {markdown_text(summary.tokenizer_line(manifest))}.",
    ]
    if manifest.has_masks():
        parts.append("Chats have a loss mask, and the tokenizer's config has their template.")
    if (mixture := summary.mixture_table(manifest)).rows:
        parts += ["## Mixture", markdown_table(mixture)]
    if warnings := warnings_of(manifest):
        parts += ["## Warnings", "\n".join(f"- {markdown_text(text)}" for text in warnings)]
    recipe = manifest.recipe | {"sources": list(map(concealed, manifest.recipe["sources"]))}
    settings = json.dumps(recipe, indent=2, ensure_ascii=False)
    parts += ["## Loading", _code("python", loading), "## Settings", _code("json", settings)]
    return "\n\n".join(parts) + "\n"


def loading_code(manifest: Manifest, folder: str) -> str:
    """A local folder is left out, since it means nothing to the card's reader."""
    where = "path/of/the/dataset" if urls.is_local(folder) else redact(folder)
    version = manifest.version[:12]
    data = "dataset.mixture()" if "mixture" in manifest.recipe else 'dataset["train"]'
    more = "" if "mixture" in manifest.recipe else ", epochs=1"
    more += ', long_chats="truncate"' * any(source.framing for source in manifest.sources)
    return (
        "import tokenmill\n\n"
        f'dataset = tokenmill.open_dataset({json.dumps(where)}, version="{version}")\n'
        f"loader = {data}.loader(seq_len=2048, global_batch_size=64{more})\n"
        "for batch in loader:\n"
        "    batch.inputs, batch.targets\n"
        "    batch.state  # Save this. To resume, call loader.load_state_dict(state)."
    )


def _code(language: str, text: str) -> str:
    """No line of JSON or of our Python starts with a backtick, so none can end the block."""
    return f"```{language}\n{printable(text)}\n```"


def _sources(manifest: Manifest) -> Table:
    hubs = {s["name"]: s.get("hub", {}).get("dataset") for s in manifest.recipe["sources"]}
    rows = [
        [
            source.name,
            hubs.get(source.name) or "-",
            source.revision or "-",
            f"{len(source.files):,}",
            byte_size(sum(file.size for file in source.files)),
            f"{source.records_read:,}",
            f"{source.documents_published:,}",
        ]
        for source in manifest.sources
    ]
    return Table(
        ["source", "on the Hub", "revision", "files", "size", "records", "published"], rows
    )


def _steps_and_drops(source: SourceRecord) -> Iterator[str]:
    if source.steps or source.dropped:
        yield f"### {markdown_text(source.name)}"
    if source.steps:
        rows = [
            [
                s.name,
                f"{s.documents_before:,}",
                f"{s.documents_after:,}",
                f"{s.documents_changed:,}",
            ]
            for s in source.steps
        ]
        yield markdown_table(Table(["step", "documents before", "after", "changed"], rows))
    if source.dropped:
        rows = [[reason, f"{count:,}"] for reason, count in source.dropped.items()]
        yield markdown_table(Table(["dropped as", "records"], rows))


def _tokenizer_origin(manifest: Manifest) -> str:
    origin = manifest.recipe["tokenizer"].get("load")
    if origin is None:
        return "was trained for this dataset"
    return f"was loaded from {'a file' if origin == 'tokenizer.json' else markdown_text(origin)}"
