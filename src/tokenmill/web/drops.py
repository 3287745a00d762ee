"""Explains a version's drops: what each reason means, and why each example met it."""

import json
from collections import Counter
from typing import Any, NamedTuple

from tokenmill.corpus.ledger import BAD, EXCERPT_BYTES
from tokenmill.dataset.details import DropExample, DropNote, Examples
from tokenmill.dataset.hashing import is_concealed
from tokenmill.dataset.manifest import Manifest
from tokenmill.display import counted, quoted
from tokenmill.manage.recorded import LISTED_STEPS

# Each reason has its meaning and the recipe key that controls it.
_REASONS = {
    "bad": ("The record cannot be read, or would encode to a special token.", "max_bad_records"),
    "binary": ("The file is binary, in a source of code.", "format"),
    "filtered": ("The record fails a test on one of its fields.", "where"),
    "joined": (
        "The row became part of an earlier row's document, and is not lost.",
        "join or group",
    ),
    "empty": ("The text is null, empty or only white space.", "text_field"),
    "too_short": ("The text has fewer bytes than its source allows.", "min_length"),
    "too_long": ("The text has more bytes than its source allows.", "max_length"),
    "excluded": ("The list to exclude names the document or a copy of it.", "exclude"),
    "contaminated": ("The document shares a run of words with evaluation data.", "decontaminate"),
    "duplicate": ("The document is an exact copy of another.", "dedup"),
    "near_duplicate": ("The document has most of its text in common with another.", "dedup"),
    "dedup.lines": ("The document has only lines that stand in many others.", "dedup"),
    "dedup.passages": ("Little is left of the document without its repeated passages.", "dedup"),
    "reference": ("The source only removes its copies from the others.", "reference"),
    "no_text_layer": ("The PDF file has only pictures of its text.", "pdf"),
    "not_a_page": (
        "The record is a request, an error, a redirect or another kind of file.",
        "path",
    ),
    "unreadable_page": ("The page's HTTP response is damaged or cut off.", "path"),
    "page_too_large": ("The page is past a limit on its size, depth or elements.", "html"),
    "nothing_to_train_on": ("The chat has no reply of the assistant to train on.", "chat"),
    "no_tokens": ("The tokenizer gives the text no tokens.", "tokenizer"),
}
_LIMITS = {"too_short": "min_length", "too_long": "max_length"}
# An excerpt ends before a character that does not fit, so only a shorter one is surely whole.
_SURELY_WHOLE_BYTES = EXCERPT_BYTES - 4


class ExplainedExample(NamedTuple):
    """A dropped record, with a sentence on why it was dropped and the start of its text."""

    origin: DropExample
    why: str
    excerpt: str
    is_cut: bool
    kept_excerpt: str = ""  # The start of the near-duplicate that was kept.


class ReasonDrops(NamedTuple):
    """The records of all sources that met one reason."""

    reason: str
    records: int
    kept: bool  # With `action: count`, documents that overlap evaluation data are only counted.
    meaning: str  # This and the key are empty for a reason that the report does not know.
    key: str
    examples: list[ExplainedExample]


def reason_label(reason: str) -> str:
    """Spells one of tokenmill's own reasons as words, and leaves a step's name as it is."""
    return reason.replace("_", " ") if reason in _REASONS else reason


def meaning_of(reason: str) -> tuple[str, str]:
    """Returns what a reason means, and the key of the recipe that controls it."""
    title, _, name = reason.partition(":")
    if not (step := LISTED_STEPS.get(title.partition("#")[0])):
        return _REASONS.get(reason, ("", ""))
    for rule in step.rules:
        if rule.name == name:
            side = "below" if rule.op == ">=" else "above"
            return f"Its {rule.measure} is {side} the limit.", f"{step.name}.{rule.setting}"
    return step.meaning, "steps"


def drops_by_reason(manifest: Manifest, examples: Examples) -> list[ReasonDrops]:
    """Groups the drops and their examples by reason, with the commonest reason first."""
    dropped: Counter[str] = Counter()
    for source in manifest.sources:
        dropped.update(source.dropped)
    kept = Counter(contaminated=sum(s.counted.get("contaminated", 0) for s in manifest.sources))
    groups = []
    for reason, records in (dropped + kept).most_common():
        meaning, key = meaning_of(reason)
        explained = [
            explain(manifest, example, note)
            for example, note in zip(examples.drops, examples.notes, strict=True)
            if example.reason == reason
        ]
        groups.append(ReasonDrops(reason, records, reason not in dropped, meaning, key, explained))
    return groups


def explain(manifest: Manifest, example: DropExample, note: DropNote) -> ExplainedExample:
    if example.reason == BAD:  # Its text is the cause.
        return ExplainedExample(example, example.text, "", False)
    shown, length = len(example.text.encode()), note.length
    if length is None and 0 < shown <= _SURELY_WHOLE_BYTES:
        length = shown
    why = note.failed_test or _why(manifest.recipe, example, length)
    if note.copy_of:
        why = f"It is a {'near-' if note.copy_excerpt else ''}duplicate of {note.copy_of}."
    is_cut = length != shown if note.is_cut is None else note.is_cut
    return ExplainedExample(example, why, example.text, is_cut, note.copy_excerpt)


def _why(recipe: dict[str, Any], example: DropExample, length: int | None) -> str:
    """Says what follows from the recipe and the text's length, if that is known."""
    sources = recipe.get("sources", [])
    source: dict[str, Any] = next((s for s in sources if s.get("name") == example.source), {})
    if (key := _LIMITS.get(example.reason, "")) in source:
        if length is None:
            comparison = "fewer" if example.reason == "too_short" else "more"
            return f"It has {comparison} bytes than {key}, which is {source[key]:,}."
        return f"It has {counted(length, 'byte')}, and {key} is {source[key]:,}."
    if example.reason == "filtered" and "where" in source:
        tests = [_condition(condition) for condition in source["where"]]
        return f"It fails {'the test' if len(tests) == 1 else 'one of'} {'; '.join(tests)}."
    if example.evaluation_file:
        words = counted(recipe["decontaminate"]["words"], "word")
        shared = f"It shares {words} in a row with {quoted(example.evaluation_file)}"
        return f"{shared}, from here on:" if example.text else f"{shared}."
    return ""


def _condition(condition: dict[str, Any]) -> str:
    value = json.dumps(condition["value"], ensure_ascii=False)
    if is_concealed(condition["value"]):
        value = "what the recipe names"
    return f"{condition['field']} {condition.get('op', '==')} {value}"
