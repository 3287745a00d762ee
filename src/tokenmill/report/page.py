"""Draws the report: one HTML page that needs no other file and runs no script."""

from collections.abc import Iterator
from importlib.resources import files
from typing import NamedTuple

import jinja2
import numpy as np

from tokenmill.checks.shards import CHECKS
from tokenmill.display import place, printable
from tokenmill.format import details
from tokenmill.format.details import Example
from tokenmill.format.manifest import Manifest, detail
from tokenmill.loader.dataset import tokenizer_file
from tokenmill.loader.files import Files
from tokenmill.loader.stream import Origin, TokenStream
from tokenmill.report import figures, summary
from tokenmill.report.tokens import Piece, pieces
from tokenmill.report.warnings import warnings_of
from tokenmill.store.datasets import read_object
from tokenmill.tokenizer.model import Tokenizer
from tokenmill.tokenizer.spec import spec_of

_SAMPLE_TOKENS = 160
_MOST_SAMPLES = 12
_LISTED_TOKENS = 24
_LISTED_SPECIAL = 10


class Sample(NamedTuple):
    split: str
    origin: Origin
    length: int
    start: list[Piece]
    end: list[Piece]  # empty if the start is all of it


def render(folder: str, manifest: Manifest) -> str:
    tokenizer = Tokenizer(tokenizer_file(folder, manifest), manifest.roles)
    of, totals = spec_of(tokenizer.file), figures.totals(folder, manifest)
    ordinary = ~of.gaps
    ordinary[list(of.special.values())] = False
    unused = np.flatnonzero(ordinary & (totals.token_counts == 0))
    ranked = np.argsort(-totals.token_counts, kind="stable")[:_LISTED_TOKENS]
    special = {*manifest.special_token_ids.values(), *sorted(of.special.values())[:_LISTED_SPECIAL]}
    examples = read_object(folder, detail(manifest.examples_path))

    def shown(ids: list[int]) -> list[tuple[int, str, int]]:
        return [(i, repr(tokenizer.decode([i]))[1:-1], int(totals.token_counts[i])) for i in ids]

    environment = jinja2.Environment(
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    environment.filters["number"] = "{:,}".format
    template = environment.from_string(files(__package__).joinpath("page.html").read_text("utf-8"))
    return template.render(
        manifest=manifest,
        warnings=warnings_of(manifest),
        splits=summary.split_table(manifest),
        sources=summary.source_table(manifest),
        tokenizer_line=summary.tokenizer_line(manifest),
        shares=figures.shares(manifest),
        examples=details.decode(examples, list[Example], manifest.examples_path),
        lengths=totals.length_counts[
            : max(14, np.flatnonzero(totals.length_counts)[-1] + 1)
        ].tolist(),
        fitting=figures.fitting(totals.length_counts),
        curve=figures.frequency_curve(totals.token_counts),
        commonest=shown([i for i in ranked.tolist() if totals.token_counts[i]]),
        unused=shown(unused[:: max(1, len(unused) // _LISTED_TOKENS)][:_LISTED_TOKENS].tolist()),
        unused_count=len(unused),
        compression=figures.compression(manifest),
        special=shown(sorted(special)),
        more_special=len(of.special) - len(special),
        checks=CHECKS,
        samples=list(_samples(Files(folder, manifest, True, None), tokenizer)),
        place=place,
    )


def _samples(stored: Files, tokenizer: Tokenizer) -> Iterator[Sample]:
    """Documents from a third and two thirds of the way through each source of each split."""
    shares = figures.shares(stored.manifest)[:_MOST_SAMPLES]
    for source, split, _ in shares:
        tape = TokenStream(stored, split, source)
        thirds = (1, 2) if 2 * len(shares) <= _MOST_SAMPLES else (1,)
        for document in sorted({tape.document_starts[-1] * third // 3 for third in thirds}):
            start, stop = tape.document_span(document)
            cut = stop if stop - start <= _SAMPLE_TOKENS else start + _SAMPLE_TOKENS * 3 // 4
            spans = (start, cut), (max(cut, stop - _SAMPLE_TOKENS // 4), stop)
            first, last = (list(pieces(tokenizer, tape.tokens(*span).tolist())) for span in spans)
            yield Sample(split, tape.origin(document), stop - start, first, last)
