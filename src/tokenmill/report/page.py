"""Renders the report, which is one HTML page that needs no other file and runs no script."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenmill.checks.shards import CHECKS
from tokenmill.format import summary
from tokenmill.format.details import Examples
from tokenmill.format.manifest import Manifest
from tokenmill.loader.files import VersionFiles
from tokenmill.loader.stream import Origin, TokenStream
from tokenmill.report import figures
from tokenmill.report.drops import drops_by_reason
from tokenmill.report.markup import page_template
from tokenmill.report.overview import overview
from tokenmill.report.tokens import DecodedToken, decode_masked, token_labels
from tokenmill.report.warnings import warnings_of
from tokenmill.tokenizer.model import Tokenizer
from tokenmill.tokenizer.spec import spec_of

_EXCERPT_TOKENS = 160
_MOST_EXCERPTS = 12
_LISTED_TOKENS = 24
_LISTED_SPECIAL = 10
_LEAST_LENGTH_BARS = 14


class DocumentExcerpt(NamedTuple):
    """The first and last tokens of a document, decoded for the report."""

    split: str
    origin: Origin
    length: int
    start: list[DecodedToken]
    end: list[DecodedToken]  # This is empty if `start` is the whole document.
    left_out: int  # This counts the tokens between the two.


def report_renderer(folder: str, manifest: Manifest) -> Callable[[Examples], str]:
    """Reads a version once. The result gives its report, with any examples of its drops."""
    files = VersionFiles(folder, manifest, True, None)
    tokenizer = Tokenizer(files.tokenizer_file(), manifest.roles)
    totals = figures.train_totals(folder, manifest)
    length_bars = max(_LEAST_LENGTH_BARS, np.flatnonzero(totals.length_counts)[-1] + 1)
    warnings = warnings_of(manifest)
    render = partial(
        page_template().render,
        manifest=manifest,
        overview=overview(folder, manifest, warnings),
        warnings=warnings,
        splits=summary.split_table(manifest),
        sources=summary.source_table(manifest),
        mixture=summary.mixture_table(manifest),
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
    parts = figures.split_parts(version_files.manifest)[:_MOST_EXCERPTS]
    thirds = (1, 2) if 2 * len(parts) <= _MOST_EXCERPTS else (1,)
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
