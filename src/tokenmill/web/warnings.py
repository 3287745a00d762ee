"""Finds what deserves a second look before training, from the manifest alone."""

from collections.abc import Iterator

from tokenmill.dataset.buckets import bucket_name
from tokenmill.dataset.manifest import Manifest
from tokenmill.dataset.summary import MAX_EPOCHS, BucketShare, PhaseShare, buckets_in, shares_in
from tokenmill.display import counted, quoted

_NEARLY_ALL, _MIN_JUDGED = 0.95, 10
# Each counter in a source's `counted` has the noun that it counts and the rest of its sentence.
_CONCERNS = {
    "also_in_train": ("held-out document", "with a duplicate in train. Set dedup: true."),
    "contaminated": ("train document", "in overlap with evaluation data, and not dropped."),
    "left_out_by_template": (
        "chat",
        "of which the template leaves out some reasoning, or the text beside a tool call.",
    ),
    "typed_control_tokens": (
        "chat",
        "in which a message spells a control token. That stays text, unless you list the token "
        "under parse_special_tokens.",
    ),
    "null_in_template": ("document", "in which a null field of the template was left empty."),
    "repaired": ("document", "in which a lone surrogate became U+FFFD."),
    "unknown_tokens": ("unknown token", "for text that the tokenizer cannot represent."),
    "lost_bytes": ("byte", "of text that the tokenizer has no token for and left out."),
}


def warnings_of(manifest: Manifest) -> list[str]:
    return [
        *_source_warnings(manifest),
        *_dataset_warnings(manifest),
        *epoch_warnings(shares_in(manifest), buckets_in(manifest)),
    ]


def _source_warnings(manifest: Manifest) -> Iterator[str]:
    for source in manifest.sources:
        name = f"Source {quoted(source.name)}"
        if not (source.documents_published or "reference" in source.dropped):
            yield f"{name} gave no documents. Check its files and filters."
        if bad := source.dropped.get("bad"):
            yield f"{name} has {counted(bad, 'bad record')}, listed in {manifest.rejects_path}."
        if scans := source.dropped.get("no_text_layer"):
            yield f"{name} has {counted(scans, 'PDF file')} with no text layer, which need OCR."
        for step in (step for step in source.steps if step.name != "group"):
            before, after = step.documents_before, step.documents_after
            if before >= _MIN_JUDGED and after <= (1 - _NEARLY_ALL) * before:
                yield (
                    f"{name} loses {before - after:,} of {before:,} documents in the step "
                    f"{step.name}. Check its settings with `tokenmill preview`."
                )
        for what, (noun, remark) in _CONCERNS.items():
            if count := source.counted.get(what):
                yield f"{name} has {counted(count, noun)} {remark}"


def _dataset_warnings(manifest: Manifest) -> Iterator[str]:
    if len(manifest.splits) == 1 and manifest.recipe.get("holdout") is None:
        yield "No document fell into the default 1% holdout, so there is no validation split."
    asked = manifest.recipe.get("tokenizer", {}).get("train", {}).get("vocab_size", 0)
    if manifest.vocab_size < asked:
        yield too_few_tokens(manifest.vocab_size, asked)
    for overlap in manifest.overlaps:
        if overlap.short_records:
            yield (
                f"Evaluation file {quoted(overlap.file)} has "
                f"{counted(overlap.short_records, 'record')} with too few words to be looked for. "
                "Lower decontaminate.min_words to find such text."
            )


def epoch_warnings(shares: list[PhaseShare], buckets: list[BucketShare]) -> Iterator[str]:
    for source in dict.fromkeys(share.source for share in shares):
        epochs = sum(share.epochs or 0 for share in shares if share.source == source)
        if epochs > MAX_EPOCHS:
            yield (
                f"The mixture repeats source {quoted(source)} for {epochs:,.2f} epochs. Past "
                f"{MAX_EPOCHS}, a repeat is worth much less. Lower its weight, or add data."
            )
        elif many := [b for b in buckets if b.source == source and sum(b.epochs) > MAX_EPOCHS]:
            most = max(many, key=lambda bucket: sum(bucket.epochs))
            yield (
                f"The mixture repeats {counted(len(many), 'bucket')} of source {quoted(source)} "
                f"for over {MAX_EPOCHS} epochs, and {quoted(bucket_name(most.bucket))} for "
                f"{sum(most.epochs):,.2f}. Such a repeat is worth much less than the first pass."
            )


def too_few_tokens(found: int, asked: int) -> str:
    """Returns the warning for a trained vocabulary that is smaller than was asked for."""
    return (
        f"The tokenizer has {found:,} tokens, not the {asked:,} asked for: the sample ran out of "
        "pairs to merge. Add data, or lower min_frequency."
    )
