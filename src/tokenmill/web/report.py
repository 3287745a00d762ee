"""Renders the report, which is one HTML page that needs no other file and runs no script."""

from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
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
from tokenmill.display import byte_size, counted, quoted
from tokenmill.errors import DatasetError
from tokenmill.manage.verify import CHECKS
from tokenmill.parallel import prefetch_map
from tokenmill.storage import urls
from tokenmill.tokenizer.model import Tokenizer
from tokenmill.tokenizer.spec import spec_of
from tokenmill.web import figures
from tokenmill.web.drops import drops_by_reason, reason_label
from tokenmill.web.figures import DecodedToken, decode_masked, token_labels
from tokenmill.web.funnel import step_of
from tokenmill.web.templating import environment, percent
from tokenmill.web.warnings import warnings_of

_EXCERPT_TOKENS = 160
_AROUND_A_CHANGE, _SHOWN_CHANGES = 16, 12
_MAX_EXCERPTS = 12
_LISTED_TOKENS = 24
_LISTED_SPECIAL = 10
_MIN_LENGTH_BARS = 14


class DocumentExcerpt(NamedTuple):
    """The ends of a document, and the places where its mask changes, decoded for the report."""

    split: str
    origin: Origin
    length: int
    parts: list[tuple[int, list[DecodedToken]]]  # Each follows so many tokens that are left out.


def report_renderer(folder: str, manifest: Manifest) -> Callable[[Examples], str]:
    """Reads a version once. The result gives its report, with any examples of its drops."""
    files = VersionFiles(folder, manifest, True, None)
    tokenizer = Tokenizer(files.tokenizer_file(), manifest.roles)
    totals = figures.train_totals(folder, manifest)
    length_bars = max(_MIN_LENGTH_BARS, np.flatnonzero(totals.length_counts)[-1] + 1)
    before = previous_version(folder, manifest.version)
    render = partial(
        environment().get_template("report.html").render,
        manifest=manifest,
        splits=summary.split_table(manifest),
        sources=summary.source_table(manifest),
        mixture=summary.mixture_table(manifest),
        trained=figures.trained_in_train(manifest),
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

    def with_examples(examples: Examples) -> str:
        warnings = [*examples.warnings, *warnings_of(manifest)]
        return render(
            overview=[_size(manifest), _change(before, manifest), _attention(manifest, warnings)],
            warnings=warnings,
            drops=drops_by_reason(manifest, examples),
            has_excerpts=any(example.text for example in examples.drops),
        )

    return with_examples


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
    shares = figures.split_parts(version_files.manifest)[:_MAX_EXCERPTS]
    thirds = (1, 2) if 2 * len(shares) <= _MAX_EXCERPTS else (1,)
    for part in shares:
        stream = TokenStream(version_files, part.split, part.source)
        for document in sorted({stream.document_starts[-1] * third // 3 for third in thirds}):
            start, stop = stream.document_span(document)
            mask, parts, shown = stream.mask(start, stop), [], 0
            for first, last in _shown_spans(mask):
                ids = stream.tokens(start + first, start + last).tolist()
                decoded = decode_masked(tokenizer, ids, mask[first:last].tolist())
                parts.append((first - shown, list(decoded)))
                shown = last
            yield DocumentExcerpt(part.split, stream.origin(document), stop - start, parts)


def _shown_spans(mask: NDArray[np.bool_]) -> list[list[int]]:
    is_shown, changes = np.zeros(len(mask), bool), np.flatnonzero(np.diff(mask)) + 1
    is_shown[: _EXCERPT_TOKENS * 3 // 4] = is_shown[-_EXCERPT_TOKENS // 4 :] = True
    for change in [*changes[: _SHOWN_CHANGES - 2], *changes[-2:]]:
        is_shown[max(0, change - _AROUND_A_CHANGE) : change + _AROUND_A_CHANGE] = True
    edges = np.flatnonzero(np.diff(is_shown, prepend=False, append=False))
    return list(edges.reshape(-1, 2).tolist())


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


def _change(before: LoggedVersion | None, manifest: Manifest) -> str:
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
        for reason, count in drops.items():
            lost[step_of(reason)] += count
        if sum(drops.values()) > _NOTABLE_LOSS * source.records_read:
            heavy.append(source.name)
    if not lost:
        return f"{sentences[0]} No record was lost."
    records = sum(source.records_read for source in manifest.sources)
    sentences.append(
        f"The build dropped {lost.total():,} of {counted(records, 'record')} "
        f"({percent(lost.total() / records)}), most often as "
        f"{quoted(reason_label(lost.most_common(1)[0][0]))}."
    )
    if heavy:
        others = f" and {counted(len(heavy) - 1, 'other')}" if len(heavy) > 1 else ""
        sentences.append(f"Source {quoted(heavy[0])}{others} lost more records than were kept.")
    return " ".join(sentences)
