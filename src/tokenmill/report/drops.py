"""Explains a version's drops: what each reason means, and why each example met it."""

import json
from collections import Counter
from typing import Any, NamedTuple

from tokenmill.display import counted, quoted
from tokenmill.documents.ledger import BAD, EXCERPT_BYTES
from tokenmill.format.details import DropExample
from tokenmill.format.manifest import Manifest

# Each reason has its meaning and the recipe key that controls it.
_REASONS = {
    "bad": ("The record cannot be read, or would encode to a special token.", "max_bad_records"),
    "binary": ("The file is binary, in a source of code.", "format"),
    "filtered": ("The record fails a test on one of its fields.", "where"),
    "joined": ("The row became part of an earlier row's document, and is not lost.", "join"),
    "empty": ("The text is null, empty or only white space.", "text_field"),
    "too_short": ("The text has fewer bytes than its source allows.", "min_length"),
    "too_long": ("The text has more bytes than its source allows.", "max_length"),
    "contaminated": ("The document shares a run of words with evaluation data.", "decontaminate"),
    "duplicate": ("The document is an exact copy of another.", "dedup"),
    "no_tokens": ("The tokenizer gives the text no tokens.", "tokenizer"),
}
# An excerpt ends before a character that does not fit, so only a shorter one is surely whole.
_SURELY_WHOLE_BYTES = EXCERPT_BYTES - 4


class ExplainedExample(NamedTuple):
    """A dropped record, with a sentence on why it was dropped and the start of its text."""

    origin: DropExample
    why: str
    excerpt: str
    is_cut: bool


class ReasonDrops(NamedTuple):
    """The records of all sources that met one reason."""

    reason: str
    records: int
    kept: bool  # With `action: count`, documents that overlap evaluation data are only counted.
    meaning: str  # This and the key are empty for a reason that the report does not know.
    key: str
    examples: list[ExplainedExample]


def drops_by_reason(manifest: Manifest, examples: list[DropExample]) -> list[ReasonDrops]:
    """Groups the drops and their examples by reason, with the commonest reason first."""
    dropped: Counter[str] = Counter()
    for source in manifest.sources:
        dropped.update(source.dropped)
    kept = Counter(contaminated=sum(s.counted.get("contaminated", 0) for s in manifest.sources))
    groups = []
    for reason, records in (dropped + kept).most_common():
        meaning, key = _REASONS.get(reason, ("", ""))
        explained = [_explain(manifest, found) for found in examples if found.reason == reason]
        groups.append(ReasonDrops(reason, records, reason not in dropped, meaning, key, explained))
    return groups


def _explain(manifest: Manifest, example: DropExample) -> ExplainedExample:
    if example.reason == BAD:  # Its text is the cause.
        return ExplainedExample(example, example.text, "", False)
    is_cut = len(example.text.encode()) > _SURELY_WHOLE_BYTES
    return ExplainedExample(example, _why(manifest.recipe, example, is_cut), example.text, is_cut)


def _why(recipe: dict[str, Any], example: DropExample, is_cut: bool) -> str:
    sources = recipe.get("sources", [])
    source: dict[str, Any] = next((s for s in sources if s.get("name") == example.source), {})
    if example.reason in ("too_short", "too_long"):
        key = _REASONS[example.reason][1]
        length = counted(len(example.text.encode()), "byte")
        if is_cut:
            length = "fewer bytes" if example.reason == "too_short" else "more bytes"
            return f"It has {length} than {key}, which is {source[key]:,}."
        return f"It has {length}, and {key} is {source[key]:,}."
    if example.reason == "filtered":
        tests = [_condition(condition) for condition in source["where"]]
        return f"It fails {'the test' if len(tests) == 1 else 'one of'} {'; '.join(tests)}."
    if example.evaluation_file:
        words = counted(recipe["decontaminate"]["words"], "word")
        return f"It shares {words} in a row with {quoted(example.evaluation_file)}, from here on:"
    return ""


def _condition(condition: dict[str, Any]) -> str:
    value = json.dumps(condition["value"], ensure_ascii=False)
    return f"{condition['field']} {condition.get('op', '==')} {value}"
