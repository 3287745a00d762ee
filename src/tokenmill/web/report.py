"""Renders the report, which is one HTML page that needs no other file and runs no script."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cache, partial
from importlib.resources import files
from typing import Any, NamedTuple

import jinja2
import numpy as np
from markupsafe import Markup
from msgspec import Struct
from numpy.typing import NDArray

from tokenmill import storage
from tokenmill.corpus.ledger import JOINED
from tokenmill.dataset import details, layout, summary
from tokenmill.dataset.details import Examples
from tokenmill.dataset.loader.files import VersionFiles
from tokenmill.dataset.loader.stream import Origin, TokenStream
from tokenmill.dataset.manifest import Hash, Manifest, Positive
from tokenmill.dataset.versions import list_files
from tokenmill.display import byte_size, counted, printable, quoted, record_location
from tokenmill.errors import DatasetError
from tokenmill.manage.verify import CHECKS
from tokenmill.parallel import prefetch_map
from tokenmill.storage import urls
from tokenmill.tokenizer.model import Tokenizer
from tokenmill.tokenizer.spec import spec_of
from tokenmill.web import figures
from tokenmill.web.drops import drops_by_reason
from tokenmill.web.figures import DecodedToken, decode_masked, token_labels
from tokenmill.web.warnings import warnings_of

_EXCERPT_TOKENS = 160
_MAX_EXCERPTS = 12
_LISTED_TOKENS = 24
_LISTED_SPECIAL = 10
_MIN_LENGTH_BARS = 14


class DocumentExcerpt(NamedTuple):
    """The first and last tokens of a document, decoded for the report."""

    split: str
    origin: Origin
    length: int
    start: list[DecodedToken]
    end: list[DecodedToken]  # This is empty if `start` is the whole document.
    left_out: int  # Counts the tokens between the two.


def report_renderer(folder: str, manifest: Manifest) -> Callable[[Examples], str]:
    """Reads a version once. The result gives its report, with any examples of its drops."""
    files = VersionFiles(folder, manifest, True, None)
    tokenizer = Tokenizer(files.tokenizer_file(), manifest.roles)
    totals = figures.train_totals(folder, manifest)
    length_bars = max(_MIN_LENGTH_BARS, np.flatnonzero(totals.length_counts)[-1] + 1)
    warnings = warnings_of(manifest)
    render = partial(
        page_template().render,
        manifest=manifest,
        overview=overview(folder, manifest, warnings),
        warnings=warnings,
        splits=summary.split_table(manifest),
        sources=summary.source_table(manifest),
        mixture=summary.mixture_table(manifest),
        buckets=summary.bucket_table(summary.buckets_in(manifest)),
        tokenizer_line=summary.tokenizer_line(manifest),
        shares=figures.split_parts(manifest),
        lengths=totals.length_counts[:length_bars].tolist(),
        fitting=figures.share_within_contexts(totals.length_counts),
        curve=figures.frequency_curve(totals.token_counts),
        compression=figures.compression(manifest),
        checks=CHECKS,
        samples=list(_excerpts(files, tokenizer)),
        **_token_lists(tokenizer, totals.token_counts),
    )
    return lambda examples: render(
        drops=drops_by_reason(manifest, examples),
        has_excerpts=any(example.text for example in examples.drops),
    )


def _token_lists(tokenizer: Tokenizer, counts: NDArray[np.int64]) -> dict[str, Any]:
    """Returns the template's lists of the commonest, the unused and the special tokens."""

    def describe(ids: list[int]) -> list[tuple[int, str, int]]:
        return list(zip(ids, token_labels(tokenizer, ids), counts[ids].tolist(), strict=True))

    spec = spec_of(tokenizer.file)
    is_ordinary = ~spec.unassigned_ids
    is_ordinary[list(spec.special.values())] = False
    unused = np.flatnonzero(is_ordinary & (counts == 0))
    spacing = max(1, len(unused) // _LISTED_TOKENS)
    commonest = np.argsort(-counts, kind="stable")[:_LISTED_TOKENS]
    first_special = sorted(spec.special.values())[:_LISTED_SPECIAL]
    special = {*tokenizer.special_tokens.ids.values(), *first_special}
    return {
        "commonest": describe([token for token in commonest.tolist() if counts[token]]),
        "unused": describe(unused[::spacing][:_LISTED_TOKENS].tolist()),
        "unused_count": len(unused),
        "special": describe(sorted(special)),
        "more_special": len(spec.special) - len(special),
    }


def _excerpts(version_files: VersionFiles, tokenizer: Tokenizer) -> Iterator[DocumentExcerpt]:
    """Yields the documents a third and two thirds of the way through each source of each split."""
    parts = figures.split_parts(version_files.manifest)[:_MAX_EXCERPTS]
    thirds = (1, 2) if 2 * len(parts) <= _MAX_EXCERPTS else (1,)
    for part in parts:
        stream = TokenStream(version_files, part.split, part.source)
        for document in sorted({stream.document_starts[-1] * third // 3 for third in thirds}):
            start, stop = stream.document_span(document)
            cut = stop if stop - start <= _EXCERPT_TOKENS else start + _EXCERPT_TOKENS * 3 // 4
            resume = max(cut, stop - _EXCERPT_TOKENS // 4)
            first, last = (
                list(
                    decode_masked(
                        tokenizer, stream.tokens(*span).tolist(), stream.mask(*span).tolist()
                    )
                )
                for span in ((start, cut), (resume, stop))
            )
            yield DocumentExcerpt(
                part.split,
                stream.origin(document),
                stop - start,
                first,
                last,
                resume - cut,
            )


# These stay on one line if they can: a long name, and a count such as "3 too short".
_UNIT = re.compile(r"(\S{20,}|\d[\d,]* (?:too short|too long|no tokens),?)")
# A long name may wrap after a separator, and a SHA-256 in its middle.
_NAME_PART = re.compile(r"[0-9a-f]{32}|[^-_./]+[-_./]*|[-_./]+")


@cache
def page_template() -> jinja2.Template:
    """Returns the page's template, which escapes HTML and spells out control characters."""
    environment = jinja2.Environment(
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    environment.filters.update(
        number="{:,}".format, counted=counted, byte_size=byte_size, percent=percent, wrapped=wrapped
    )
    environment.globals["record_location"] = record_location
    return environment.from_string(files(__package__).joinpath("page.html").read_text("utf-8"))


def percent(share: float) -> str:
    """Returns a share as in `12.5%`, and never rounds it to nothing or to everything."""
    if 0 < share < 0.001:
        return "<0.1%"
    return ">99.9%" if 0.999 < share < 1 else f"{share:.1%}"


def wrapped(text: str) -> Markup:
    """Escapes text, and lets a long name in it wrap between its parts if no line can hold it."""
    pieces = _UNIT.split(printable(text))
    pieces[1::2] = [
        Markup('<bdi class="name">{}</bdi>').format(Markup("<wbr>").join(_NAME_PART.findall(word)))
        for word in pieces[1::2]
    ]
    return Markup().join(pieces)


# Finds the version that a report compares with, in the dataset's log. The log outlives the versions
# that gc removes and only grows, so the answer is the same before the commit and at any time after
# it.


class LoggedVersion(Struct, frozen=True):
    """What an entry of the log says of its version."""

    version: Hash
    tokens: Positive
    tokenizer_sha256: Hash


def previous_version(folder: str, version: str) -> LoggedVersion | None:
    """Returns the version that this one first replaced, or would replace if it were committed."""
    if urls.is_web(folder):  # A web server lists no folder.
        return None
    files = list_files(folder, layout.LOG_ENTRY, "number")
    in_order = [files[number] for number in sorted(files, key=int)]
    previous = None
    for logged in filter(None, prefetch_map(_read, in_order, storage.io_concurrency(folder))):
        if logged.version == version:
            break
        previous = logged
    return previous


def _read(file: storage.FileInfo) -> LoggedVersion | None:
    """Returns None for a damaged entry, which is for `verify` to report."""
    try:
        return details.decode(storage.read(file.url), LoggedVersion, file.url)
    except DatasetError:
        return None


_NOTABLE_LOSS = 0.5  # A source that loses more than this share of its records is pointed out.


def overview(folder: str, manifest: Manifest, warnings: list[str]) -> list[str]:
    """Returns a short paragraph on each of the three."""
    return [_size(manifest), _change(folder, manifest), _attention(manifest, warnings)]


def _size(manifest: Manifest) -> str:
    shards = manifest.shards()
    tokens = sum(shard.token_count for shard in shards)
    documents = sum(shard.document_count for shard in shards)
    train_share = manifest.splits["train"].token_count / tokens
    return (
        f"This version has {counted(tokens, 'token')} in {counted(documents, 'document')}, from "
        f"{byte_size(sum(shard.text_bytes for shard in shards))} of text in "
        f"{counted(len(manifest.sources), 'source')}. "
        f"The train split has {percent(train_share)} of the tokens."
    )


def _change(folder: str, manifest: Manifest) -> str:
    before = previous_version(folder, manifest.version)
    if before is None:
        return "No earlier version was found to compare it with."
    gain = sum(split.token_count for split in manifest.splits.values()) - before.tokens
    size = "as many tokens"
    if gain:
        direction = "more" if gain > 0 else "fewer"
        size = f"{counted(abs(gain), 'token')} {direction} ({percent(abs(gain) / before.tokens)})"
    tokenizer = "the same tokenizer"
    if before.tokenizer_sha256 != manifest.tokenizer_sha256:
        tokenizer = "another tokenizer, so its ids do not suit a model trained on that version"
    return f"Compared with version {before.version[:12]}, it has {size} and {tokenizer}."


def _attention(manifest: Manifest, warnings: list[str]) -> str:
    sentences = [
        f"It has {counted(len(warnings), 'warning')} to read before you train."
        if warnings
        else "It has no warnings."
    ]
    lost: Counter[str] = Counter()
    heavy = []
    for source in manifest.sources:
        # A joined row lives on inside a document.
        drops = {reason: count for reason, count in source.dropped.items() if reason != JOINED}
        lost.update(drops)
        if sum(drops.values()) > _NOTABLE_LOSS * source.records_read:
            heavy.append(source.name)
    if not lost:
        return f"{sentences[0]} No record was lost."
    records = sum(source.records_read for source in manifest.sources)
    sentences.append(
        f"The build dropped {lost.total():,} of {counted(records, 'record')} "
        f"({percent(lost.total() / records)}), most often as "
        f"{quoted(lost.most_common(1)[0][0].replace('_', ' '))}."
    )
    if heavy:
        others = f" and {counted(len(heavy) - 1, 'other')}" if len(heavy) > 1 else ""
        sentences.append(f"Source {quoted(heavy[0])}{others} lost more records than were kept.")
    return " ".join(sentences)
