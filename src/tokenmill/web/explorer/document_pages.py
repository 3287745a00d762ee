"""The pages that ask the table of documents: lists, thresholds, copies and a run's batches."""

import math
import random
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

from msgspec import Meta
from starlette.requests import Request
from starlette.responses import Response

from tokenmill.dataset import summary
from tokenmill.dataset.buckets import bucket_name
from tokenmill.display import quoted
from tokenmill.errors import UsageError
from tokenmill.manage.query import identifier
from tokenmill.steps.dedup.exact import DUPLICATE
from tokenmill.steps.dedup.near import NEAR_DUPLICATE
from tokenmill.web.explorer import batches, thresholds
from tokenmill.web.explorer import document as about
from tokenmill.web.explorer.differences import differences
from tokenmill.web.explorer.pages import VersionPage
from tokenmill.web.explorer.search import search
from tokenmill.web.explorer.table import (
    KEY,
    SIMILARITY,
    Filter,
    Row,
    VersionTable,
    as_number,
    key_of,
)
from tokenmill.web.funnel import funnel_rows

_DOCUMENTS, _PAIRS, _SAMPLES, _PIECES = 20, 5, 16, 4  # On one page.
_MAX_SORTED_PAGES = 500  # Sorting holds all rows before the page.

Count = Annotated[int, Meta(ge=0, le=2**53)]
PageNumber = Annotated[int, Meta(ge=1, le=2**40)]


@dataclass(frozen=True)
class _Listing:
    order: Literal["lowest", "highest", "random"] | None = None
    seed: Count = 0
    page: PageNumber = 1
    q: Annotated[str, Meta(max_length=1000)] = ""
    within: Literal["text", "name"] = "text"
    start: Count = 0  # Where a search goes on.


def _source_in(page: VersionPage, default: str = "") -> str:
    names = [source.name for source in page.manifest.sources]
    if (name := page.query.get("source", names[0] if len(names) == 1 else default)) not in (
        "",
        *names,
    ):
        raise UsageError(
            f"This version has no source {quoted(name)}. The funnel lists its sources."
        )
    return name


def _order(table: VersionTable, wanted: Filter, listing: _Listing) -> str:
    if listing.order == "random":
        return f"hash({KEY} + {listing.seed}::BIGINT * 1000003, {listing.seed})"
    if listing.order and wanted.attribute:
        table.require_attribute(wanted.attribute)
        is_number = table.is_number(wanted.attribute, wanted.source)
        column = as_number(wanted.attribute) if is_number else identifier(wanted.attribute)
        return f"{column} {'ASC' if listing.order == 'lowest' else 'DESC'}"
    return SIMILARITY if wanted.reason == NEAR_DUPLICATE else ""


def _sorted_page(
    table: VersionTable, wanted: Filter, order: str, number: int, size: int
) -> tuple[int, list[Row]]:
    if order and number > _MAX_SORTED_PAGES:
        raise UsageError(f"A sorted list ends after {_MAX_SORTED_PAGES} pages. Narrow the filter.")
    return table.page(table.matching(wanted), order, size, (number - 1) * size)


def documents(request: Request) -> Response:
    page = VersionPage(request)
    table, listing = page.table, page.asked(_Listing)
    wanted = replace(page.asked(Filter), source=_source_in(page))
    wanted = replace(wanted, name=listing.q if listing.within == "name" else "")
    sources = [source for source in page.manifest.sources if wanted.source in ("", source.name)]
    buckets = sources[0].buckets if wanted.source else []
    wanted = wanted if buckets else replace(wanted, bucket=None)
    rows = [row for source in sources for row in funnel_rows(page.manifest, source)]
    reasons = [own for row in rows for own in (row.name, *row.reasons) if row.reasons]
    form = {
        "wanted": wanted,
        "listing": listing,
        "reasons": list(dict.fromkeys(filter(None, [*reasons, wanted.reason]))),
        "buckets": [bucket_name(bucket.key) for bucket in buckets],
        "attributes": [*table.attributes(wanted.source), "tokens"],
        "new_seed": random.randrange(1, 10**6),
    }
    if listing.q and listing.within == "text":
        searched = search(table, wanted, listing.q, listing.start)
        found = table.rows([match.key for match in searched.matches])
        shown = [about.listed(table, row, with_excerpt=False) for row in found]
        return page.render("documents", searched=searched, shown=shown, **form)
    order = _order(table, wanted, listing)
    count, found = _sorted_page(table, wanted, order, listing.page, _DOCUMENTS)
    shown = [about.listed(table, row) for row in found]
    pages = -(-count // _DOCUMENTS)
    return page.render("documents", searched=None, shown=shown, count=count, pages=pages, **form)


def _pairs(table: VersionTable, rows: list[Row]) -> list[dict[str, Any]]:
    return [
        {
            "dropped": about.listed(table, row, with_excerpt=False),
            "kept": kept and about.listed(table, kept, with_excerpt=False),
            "differences": kept and differences(table.text(row), table.text(kept)),
        }
        for row, kept in zip(rows, about.kept_copies(table, rows), strict=True)
    ]


def document(request: Request) -> Response:
    page = VersionPage(request)
    table, number = page.table, page.asked(_Listing).page
    (row,) = table.rows([key_of(page.path_params["file"], page.path_params["place"] % (1 << 32))])
    shard, reason = table.shard_of(row.file), row.columns["dropped"]
    buckets = page.manifest.source(row.file.source).buckets
    context: dict[str, Any] = {
        "shown": about.listed(table, row, with_excerpt=False),
        "identity": None if row.is_excluded else about.identity_of(table, row),
        "edits": about.edits_of(table, row),
        "number": number,
    }
    if row.is_kept:
        tokens = about.tokens_on_page(table, row, number)
        return page.render(
            "document",
            tokens=tokens,
            page_size=about.TOKENS_ON_A_PAGE,
            pages=-(-tokens.total // about.TOKENS_ON_A_PAGE),
            bucket=bucket_name(buckets[shard.bucket].key)
            if shard and shard.bucket is not None
            else "",
            **context,
        )
    text, size, limit = table.text(row), about.CHARACTERS_ON_A_PAGE, about.broken_limit(table, row)
    copy = about.exact_copy(table, row) if reason == DUPLICATE else None
    return page.render(
        "document",
        text=text[(number - 1) * size : number * size],
        pages=-(-len(text) // size),
        why=about.why_dropped(table, row, limit),
        limit=limit,
        limit_number=limit and thresholds.number_of(table, row.file.source, limit),
        copy=copy and about.listed(table, copy, with_excerpt=False),
        pairs=_pairs(table, [row] if reason == NEAR_DUPLICATE else []),
        **context,
    )


def copies(request: Request) -> Response:
    page = VersionPage(request)
    number, wanted = page.asked(_Listing).page, Filter(_source_in(page), reason=NEAR_DUPLICATE)
    sources = [source for source in page.manifest.sources if wanted.source in ("", source.name)]
    count = sum(source.dropped.get(NEAR_DUPLICATE, 0) for source in sources)
    dedup = page.manifest.recipe.get("dedup")
    rows = _sorted_page(page.table, wanted, SIMILARITY, number, _PAIRS)[1] if count else []
    return page.render(
        "copies",
        near=dedup.get("near") if isinstance(dedup, dict) else None,
        source=wanted.source,
        count=count,
        pairs=_pairs(page.table, rows),
        number=number,
        pages=-(-count // _PAIRS),
    )


@dataclass(frozen=True)
class _Moved:
    attribute: str = ""
    of: Count = 0  # The limit's number among those on the attribute.
    limit: float | None = None


def threshold(request: Request) -> Response:
    page = VersionPage(request)
    table, moved = page.table, page.asked(_Moved)
    source = _source_in(page, page.manifest.sources[0].name)
    attributes = table.attributes(source)
    limited = [
        own.threshold.attribute
        for own in thresholds.recipe_limits(table, source)
        if own.threshold.attribute in attributes
        and own.threshold.reason in page.manifest.source(source).dropped
    ]
    attribute = moved.attribute or next(iter([*limited, *attributes]), "")
    context: dict[str, Any] = {"source": source, "attributes": attributes, "limited": limited}
    context |= {"attribute": attribute, "values": None, "axis": None}
    if not attribute:
        return page.render("thresholds", **context)
    table.require_attribute(attribute, source)
    if not table.remembered(VersionTable.is_number, attribute, source):
        values = table.remembered(thresholds.commonest_values, source, attribute)
        return page.render("thresholds", **context | {"values": values})
    if not (axis := table.remembered(thresholds.distribution, source, attribute)):
        return page.render("thresholds", **context)
    limits = thresholds.limits_on(table, source, attribute)
    limit = limits[moved.of] if moved.of < len(limits) else limits[0]
    in_recipe = thresholds.recipe_value(table, source, limit)
    loosest = axis.least if limit.keeps_high else axis.most
    value = next(own for own in (moved.limit, in_recipe, loosest) if own is not None)
    if not math.isfinite(value):
        raise UsageError("The limit must be a number. Type one.")
    if axis.is_whole and limit.threshold.setting:  # A count's key takes no fraction.
        value = math.ceil(value) if limit.keeps_high else math.floor(value)
    found = thresholds.outcome(table, source, limit, float(value))
    context |= {
        "axis": axis,
        "stops": [
            thresholds.typed(axis.value_at(n / thresholds.STOPS))
            for n in range(thresholds.STOPS + 1)
        ],
        "limits": limits,
        "limit": limit,
        "limit_number": limits.index(limit),
        "in_recipe": in_recipe,
        "value": value,
        "typed": thresholds.typed,
        "outcome": found,
        "has_hidden_tests": thresholds.has_hidden_tests(limit, attributes),
        "sides": [
            [about.listed(table, row) for row in table.rows(keys)]
            for keys in (found.inside, found.outside)
        ],
    }
    return page.render("thresholds", **context)


@dataclass(frozen=True)
class _Step:
    step: Count | None = None
    sample: Count | None = None  # One of the step's, to show whole.
    page: PageNumber = 1


def training(request: Request) -> Response:
    page = VersionPage(request)
    manifest, asked, run = page.manifest, page.asked(_Step), page.asked(batches.RunSettings)
    context: dict[str, Any] = {
        "phases": summary.phases_in(manifest.recipe),
        "shares": summary.shares_in(manifest),
        "sizes": summary.train_tokens(manifest),
        "buckets": summary.buckets_in(manifest),
        "bucket_name": bucket_name,
        "max_epochs": summary.MAX_EPOCHS,
        "run": run,
        "asked": asked,
    }
    rows, pages, problem = [], 0, ""
    try:
        if asked.step is not None:
            loader = batches.loader_for(page.table, run)
            samples = batches.samples_at(page.table, loader, asked.step)
            size = _SAMPLES if asked.sample is None else _SAMPLES * _PIECES
            window = slice((asked.page - 1) * size, asked.page * size)
            shown = samples[window] if asked.sample is None else [asked.sample]
            wanted = slice(0, _PIECES) if asked.sample is None else window
            rows = [(n, *batches.pieces_of(page.table, loader, n, wanted)) for n in shown]
            pages = -(-(len(samples) if asked.sample is None else rows[0][1]) // size)
    except UsageError as error:  # The form has the remedy, so the page stays.
        problem = str(error)
    return page.render("training", rows=rows, pages=pages, problem=problem, **context)
