"""Compares a new version with the current one, and refuses or warns of likely mistakes."""

from typing import TYPE_CHECKING

from msgspec.structs import replace

from tokenmill.dataset import layout, log
from tokenmill.dataset.hashing import concealed, key
from tokenmill.dataset.manifest import Manifest, SourceRecord
from tokenmill.display import byte_size, counted, listed, quoted, redact
from tokenmill.errors import InputError
from tokenmill.manage.work_files import VersionRoots, read_roots
from tokenmill.pipeline.build import Build
from tokenmill.pipeline.published import published_documents
from tokenmill.sources.listing import Listing
from tokenmill.sources.settings import Source
from tokenmill.steps.corpus_step import Documents, Past
from tokenmill.steps.exclude.takedowns import read_takedowns, write_takedowns

if TYPE_CHECKING:
    from tokenmill.pipeline.publish import NewVersion
    from tokenmill.pipeline.train import BuildTokenizer

# A kept tokenizer is doubted once a token covers less than this share of the text that it did.
_MIN_COMPRESSION = 0.8


def location_hash(source: Source) -> str:
    return key(redact(str(source.location())))


def require_documents(build: Build, new: Manifest) -> None:
    """Refuses a source of which nothing is left by its own settings."""
    for source in new.sources:
        if not _usable(source) and not build.options.allow_shrink:
            raise InputError(
                f"Source {quoted(source.name)} gives no documents: it has {_accounts(source)}. "
                "Nothing was published. Check its files and filters with `tokenmill preview`, "
                "remove it from the recipe, or build with --allow-shrink."
            )


def require_known_text(build: Build, new: Manifest) -> None:
    """Refuses a source of which the tokenizer cannot represent much."""
    for source in new.sources:
        shards = [shard for shard in new.shards() if shard.source == source.name]
        tokens = sum(shard.token_count - new.framing_tokens(shard) for shard in shards)
        unknown = source.counted.get("unknown_tokens", 0) / max(1, tokens)
        lost = source.counted.get("lost_bytes", 0) / max(1, sum(s.text_bytes for s in shards))
        if (share := max(unknown, lost)) > build.recipe.tokenizer.max_unknown:
            what = "tokens are unknown" if share == unknown else "bytes have no token"
            raise InputError(
                f"The tokenizer cannot represent source {quoted(source.name)}: {share:.0%} of its "
                f"{what}. Nothing was published. Use another tokenizer, or accept the loss by "
                "raising tokenizer.max_unknown."
            )


def _usable(source: SourceRecord) -> int:
    """Counts the documents that passed the source's own settings, whatever select then did."""
    selected = ["excluded", "contaminated", "duplicate", "near_duplicate", "reference"]
    selected += ["dedup.lines", "dedup.passages"]
    return source.documents_published + sum(source.dropped.get(why, 0) for why in selected)


def _accounts(source: SourceRecord) -> str:
    drops = [f"{count:,} {why}" for why, count in source.dropped.items()]
    return ", ".join([f"{counted(source.records_read, 'record')} read", *drops])


def check_shrinking(build: Build, listings: list[Listing], old: Manifest, new: Manifest) -> None:
    """Refuses a source that lost over half with no change that explains it, and warns otherwise."""
    recorded = read_roots(build.store.url, old.name, old.version)
    before = {record.name: record for record in old.sources}
    for listing, now in zip(listings, new.sources, strict=False):  # Evaluation sources come last.
        if (was := before.get(now.name)) is None:
            continue
        source = f"Source {quoted(now.name)}"
        read_less = 2 * now.text_bytes_read < was.text_bytes_read
        read_less |= 2 * now.records_read < was.records_read
        counts = f"it had {_amount_read(was)} and now has {_amount_read(now)}"
        keeps_less = 2 * _usable(now) < _usable(was)
        if keeps_less and not read_less:
            counts = f"it gave {counted(_usable(was), 'document')}, and now has {_accounts(now)}"
        is_unexplained = not _was_redefined(listing, old, recorded, was, now)
        if (read_less or keeps_less) and is_unexplained and not build.options.allow_shrink:
            raise InputError(
                f"{source} has lost more than half: {counts}. Nothing was published. "
                "If it is complete, build with --allow-shrink."
            )
        if 2 * now.documents_published < was.documents_published:
            build.warn(
                f"{source} gives {counted(now.documents_published, 'document')}, where the last "
                f"version had {was.documents_published:,}. Check its path and its filters."
            )
        elif read_less:
            build.warn(f"{source} has lost more than half: {counts}. Check its path.")
    gone = [record for name, record in before.items() if name not in {s.name for s in new.sources}]
    if gone and 2 * _documents(new) < _documents(old):
        build.warn(
            f"The dataset has {counted(_documents(new), 'document')}, where the last version had "
            f"{_documents(old):,}. Source {quoted(gone[0].name)} is gone or was renamed."
        )


def _was_redefined(
    listing: Listing,
    old: Manifest,
    recorded: VersionRoots | None,
    was: SourceRecord,
    now: SourceRecord,
) -> bool:
    """Says whether the recipe now asks for other data, and not for the same data elsewhere."""
    source = listing.source
    if source.settings() not in map(concealed, old.recipe["sources"]):
        return True
    if recorded is None or recorded.places.get(source.label) == location_hash(source):
        return False
    # A project that was moved or cloned picks files in the same way, and has some of the same.
    has_other_pattern = recorded.patterns.get(source.label, listing.pattern) != listing.pattern
    return has_other_pattern or set(was.files).isdisjoint(now.files)


def _amount_read(source: SourceRecord) -> str:
    return f"{counted(source.records_read, 'record')} ({byte_size(source.text_bytes_read)})"


def _documents(manifest: Manifest) -> int:
    return sum(source.documents_published for source in manifest.sources)


def require_same_places(build: Build, old: Manifest) -> None:
    """Refuses a kept tokenizer for wholly new documents, unless they lie where the old did."""
    recorded = read_roots(build.store.url, old.name, old.version)
    places = set(recorded.places.values() if recorded else ())
    if places.isdisjoint(map(location_hash, build.recipe.sources)):
        raise _other_corpus_error(build, old, "comes from another place")


def check_kept_tokenizer(
    build: Build, tokenizer: "BuildTokenizer", old: Manifest, new: Manifest
) -> None:
    """Says so if a trained tokenizer that is kept fits the corpus much worse than before."""
    if tokenizer.settings.load or not tokenizer.is_kept:
        return
    was, now = _bytes_per_token(old), _bytes_per_token(new)
    if now >= _MIN_COMPRESSION * was:
        return
    fall = f"bytes per token fell from {was:.2f} to {now:.2f}"
    if tokenizer.is_for_other_documents:
        raise _other_corpus_error(build, old, fall)
    build.warn(
        f"The tokenizer is kept from version {old.version[:12]}, so that ids do not change, but "
        f"{fall}. For a new one, build with --retrain or under another name."
    )


def _other_corpus_error(build: Build, old: Manifest, sign: str) -> InputError:
    return InputError(
        f"The dataset {quoted(old.name)} has a tokenizer that was trained on another corpus: this "
        f"one shares no document with version {old.version[:12]}, and {sign}. Nothing was "
        "published. Give the recipe another name, build with --retrain for new ids, or keep the "
        f"ids by setting tokenizer.load to {redact(build.folder)}."
    )


def _bytes_per_token(manifest: Manifest) -> float:
    """Leaves out the framing, which says nothing about the tokenizer."""
    shards = manifest.shards()
    tokens = sum(shard.token_count - manifest.framing_tokens(shard) for shard in shards)
    return sum(shard.text_bytes for shard in shards) / tokens


_FLAG = "build with --allow-restore"


def _url(build: Build) -> str:
    return build.store.url_of(layout.TAKEDOWNS.path(dataset=build.recipe.name))


def past_of(build: Build) -> Past:
    def published() -> Documents | None:
        current = log.current_manifest(build.folder, log.head(build.folder))
        return published_documents(build.store, current) if current else None

    return Past(read_takedowns(_url(build)), published)


def require_nothing_restored(build: Build, current: Manifest | None, new: "NewVersion") -> None:
    before, after, lost = new.takedowns
    if build.options.allow_restore:
        return
    if gone := [line for line in before or () if line not in after]:
        raise InputError(
            f"The list under `exclude` has lost {counted(len(gone), 'line')}: {listed(gone, 3)}. "
            f"Nothing was published. Put back what is missing or, to end a takedown, {_FLAG}."
        )
    if lost:
        more = f", and {counted(len(lost) - 1, 'other')} likewise" * (len(lost) > 1)
        raise InputError(
            f"In the list under `exclude`, {lost[0]}{more}. The source is read with other "
            "settings, so that text may be in other documents. Nothing was published. Remove it "
            f"from the source, or list those documents by their ids or hashes. Then {_FLAG}."
        )
    # Where the store has no record, as of a dataset that was copied into it, the counts tell.
    if before is None and current and new.manifest.excluded < current.excluded:
        raise InputError(
            f"Version {current.version[:12]} of {quoted(current.name)} left out "
            f"{counted(current.excluded, 'document')} by `exclude`, and this build finds "
            f"{new.manifest.excluded:,}. Nothing was published. Build once with that version's "
            f"list, steps and sources or, if the documents are gone or may come back, {_FLAG}."
        )


def record_takedowns(build: Build, head: log.LogEntry | None, new: "NewVersion") -> None:
    """Comes before the commit, so that no version is current whose takedowns could be forgotten."""
    entry = head.number + (head.version != new.manifest.version) if head else 1
    takedowns = {
        line: replace(found, since=entry) if found.documents and not found.since else found
        for line, found in new.takedowns.after.items()
    }
    if takedowns != (new.takedowns.before or {}):
        write_takedowns(_url(build), takedowns)
