"""The one kind of step: it measures documents, and then decides by what it has measured.

Measuring may be costly, so its columns are cached, and a step's limits are not part of their key.
Deciding is cheap, and is done anew whenever a limit changes.
"""

import io
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, BinaryIO, ClassVar, Literal, NamedTuple, Self

import numpy as np
import pyarrow as pa
from msgspec import Struct
from numpy.typing import ArrayLike, NDArray
from pydantic import AfterValidator, Field, PrivateAttr

from tokenmill.corpus.attributes import attribute_column, checked_name
from tokenmill.corpus.batch import TEXT, DocumentBatch
from tokenmill.corpus.ledger import EXAMPLES_PER_REASON, Drop
from tokenmill.corpus.store import Blob, Store
from tokenmill.corpus.texts import Texts, is_utf8
from tokenmill.dataset.hashing import sha256
from tokenmill.display import listed
from tokenmill.settings import Section, Text
from tokenmill.sources.raw import open_blob
from tokenmill.steps.conditions import Condition, Conditions, failures

if TYPE_CHECKING:
    from tokenmill.sources.settings import Source
    from tokenmill.steps.corpus_step import Selection

NOTICES = "notices"
SOURCE = "source"  # `when` and `unless` can test the source's name as they would an attribute.
Place = Literal["steps", "source", "recipe"]
Measures = Mapping[str, ArrayLike | pa.Array]
AttributeName = Annotated[Text, AfterValidator(checked_name)]
AttributeTypes = dict[str, type | None]  # Each is float or str, or None if only the data can tell.


class StepFile(Struct, frozen=True):
    """A step's model or code. A small one travels with the job, and a large one is in the store."""

    sha256: str
    content: bytes = b""
    stored: tuple[Store, Blob, Blob | None] | None = None  # A large one has a table of chunks.
    # Code has the files listed for it, each under its key and then its path in the folder.
    listed: "dict[str, dict[str, StepFile]]" = {}
    imports: dict[str, str] = {}  # Each module that code imports has its version or its hash.
    revision: str | None = None  # The commit of a model on the Hub.
    limits: bytes = b""  # Limits that the file sets. No measure depends on them.
    memory: int = 0  # What a process needs to hold the model.

    @classmethod
    def of(cls, content: bytes) -> "StepFile":
        return cls(sha256(content), content)

    @property
    def size(self) -> int:
        return self.stored[1].size if self.stored else len(self.content)

    def listed_hashes(self) -> dict[str, dict[str, str]]:
        return {
            key: {path: file.sha256 for path, file in files.items()}
            for key, files in self.listed.items()
        }

    def open(self) -> BinaryIO:
        return open_blob(*self.stored) if self.stored else io.BytesIO(self.content)


# It copies the file at a location into the store.
FetchFile = Callable[[str], StepFile]


class StepFailure(Exception):
    """A step cannot go on with the document in this row."""

    def __init__(self, row: int, cause: str) -> None:
        super().__init__(cause)
        self.row = row


# A limit of null turns its rule off.
ShareLimit = Annotated[float, Field(ge=0, le=1)] | None
NumberLimit = Annotated[float, Field(ge=0, allow_inf_nan=False)] | None
CountLimit = Annotated[int, Field(strict=True, ge=0)] | None


class Rule(NamedTuple):
    """A limit on one of a step's columns."""

    name: str  # A drop is counted as STEP:NAME, or as STEP if this is empty.
    setting: str  # Holds the limit, and starts with min or max.
    column: str
    measure: str  # Completes "Its ... is 0.3".

    @property
    def op(self) -> Literal[">=", "<="]:
        """How a document that stays compares with the limit."""
        return ">=" if self.setting.startswith("min") else "<="


class Threshold(NamedTuple):
    """A limit on an attribute that is a number, as the explorer shows and moves it."""

    attribute: str
    op: str  # A document stays if `attribute op limit`.
    limit: float | None  # None if it is off, or if the recipe gives no one number.
    reason: str  # What a document that fails it is dropped as.
    setting: str = ""  # The key that holds the limit. Without one, it is a test of `where`.
    measure: str = ""
    besides: Sequence[Condition] = ()  # The step's other tests.


class Decision(NamedTuple):
    """What a step makes of a batch. Documents are given by their rows."""

    drops: Mapping[int, str] = {}  # The name of the rule that each breaks.
    explain: Callable[[int], str] = lambda row: ""
    notices: Mapping[int, str] = {}  # Things that are counted, and drop nothing.
    bad_records: Mapping[int, Drop] = {}


class Step(Section):
    """Its fields are its settings. What it makes of a document depends on that document alone."""

    name: ClassVar[str]
    meaning: ClassVar[str] = ""  # What the report says of a document that it has dropped.
    # A recipe names it in a list of `steps`, or has its fields as keys of a source or of its own.
    place: ClassVar[Place] = "steps"
    rules: ClassVar[tuple[Rule, ...]] = ()
    limits: ClassVar[tuple[str, ...]] = ()  # Settings for `decide` alone, beside the rules' own.
    only_edits: ClassVar[bool] = False  # It drops nothing, so it can edit a chat's every message.
    suits_chats: ClassVar[bool] = True
    holds_gil: ClassVar[bool] = False  # It runs Python for each document.
    is_for_code: ClassVar[bool] = False  # A source that has it holds source code.
    short_form: ClassVar[Any] = None  # A type that a recipe may give in place of the settings.
    revision: ClassVar[int] = 1  # Raise it whenever the same settings would give another result.
    allows_missing_fields: ClassVar[bool] = False  # A record without one is then no bad record.
    has_any_attributes: ClassVar[bool] = False  # It reads all of them, and may give any.

    when: Conditions = Field(default=[])
    """Run the step only on the documents whose attributes pass all of these tests."""
    unless: Conditions = Field(default=[])
    """Spare the documents whose attributes pass all of these tests."""
    _ordinal: int = PrivateAttr(1)  # Among its source's steps that have the same title.

    @classmethod
    def lent_keys(cls) -> list[str]:
        return [name for name in cls.model_fields if name not in Step.model_fields]

    def reads(self) -> list[str]:
        """Names the columns that it needs: the text, a record's fields, or attributes."""
        return [TEXT]

    def writes(self) -> list[str]:
        """Names the columns that `measure` gives. A step that writes none is only a filter."""
        return list(dict.fromkeys(rule.column for rule in self.rules))

    def measure(self, batch: DocumentBatch, file: StepFile | None) -> Measures:
        """Returns a value for each row in each column that it writes.

        It may add TEXT, with the text that each row is to have, and NOTICES, with lists of things
        to count.
        """
        raise NotImplementedError

    def gives(self) -> AttributeTypes:
        """Names the attributes that it gives to documents."""
        return {self.attribute_of(rule): float for rule in self.rules}

    def attributes_in(self, measures: DocumentBatch) -> Mapping[str, pa.Array]:
        """Returns those attributes, given the same columns as `decide`."""
        return {self.attribute_of(rule): measures[rule.column] for rule in self.rules}

    def attribute_of(self, rule: Rule) -> str:
        return f"{self.title}.{rule.column}"

    def limit_of(self, rule: Rule) -> float | None:
        limit: float | None = getattr(self, rule.setting)
        return limit

    def thresholds(self) -> list[Threshold]:
        tests = {
            rule: Condition.model_construct(field=self.attribute_of(rule), op=rule.op, value=limit)
            for rule in self.rules
            if (limit := self.limit_of(rule)) is not None
        }
        return [
            Threshold(
                attribute=self.attribute_of(rule),
                op=rule.op,
                limit=self.limit_of(rule),
                reason=self.reason_for(rule.name),
                setting=rule.setting,
                measure=rule.measure,
                besides=[test for other, test in tests.items() if other != rule],
            )
            for rule in self.rules
        ]

    def conditions(self) -> list[Condition]:
        """Returns its tests on attributes, which a recipe checks before any work."""
        return [test for test in (*self.when, *self.unless) if test.field != SOURCE]

    def needs(self) -> list[str]:
        """Names the other attributes that it cannot do without."""
        return self.ranks_by()

    def ranks_by(self) -> list[str]:
        """Names those among them that must be numbers."""
        return []

    def check_source_names(self, names: list[str]) -> None:
        for test in (test for test in (*self.when, *self.unless) if test.field == SOURCE):
            for name in test.value if isinstance(test.value, list) else [test.value]:
                if name not in names:
                    raise ValueError(
                        f"{self.title} tests for the source {name!r}, and the sources are "
                        f"{listed(names)}"
                    )

    def for_source(self, name: str) -> Self | None:
        """Settles the tests on the source's name. Returns None if they spare the whole source."""
        when, unless = ([t for t in own if t.field != SOURCE] for own in (self.when, self.unless))
        is_meant, may_be_spared = (
            all(test.accepts(name) for test in own if test.field == SOURCE)
            for own in (self.when, self.unless)
        )
        if not is_meant or (self.unless and may_be_spared and not unless):
            return None
        return self.model_copy(update={"when": when, "unless": unless if may_be_spared else []})

    def applies_to(
        self, rows: NDArray[np.intp], read: Callable[[str], pa.Array]
    ) -> NDArray[np.intp]:
        """Returns the rows that `when` and `unless` leave to it. `read` gives a whole column."""

        def pass_all(tests: list[Condition]) -> NDArray[np.bool_]:
            found = failures(tests, lambda name: read(attribute_column(name)).take(rows), len(rows))
            for row, why in sorted(found.faults.items()):
                raise StepFailure(int(rows[row]), why)
            return ~np.isin(np.arange(len(rows)), list(found.failed))

        rows = rows[pass_all(self.when)] if self.when else rows
        return rows[~pass_all(self.unless)] if self.unless else rows

    def with_limits(self, measures: DocumentBatch, file: StepFile | None) -> DocumentBatch:
        """May add a column for a setting, with each row's own limit, or NaN for none."""
        return measures

    def decide(self, measures: DocumentBatch) -> Decision:
        """Drops each row by the first rule that it breaks. A filter gets the columns it reads."""
        broken: dict[int, Rule] = {}
        own = {
            name: np.asarray(measures[name])
            for name in measures.column_names
            if name in self._rule_settings()
        }
        for rule in reversed(self.rules):
            if (limit := own.get(rule.setting, self.limit_of(rule))) is not None:
                values = np.asarray(measures[rule.column])
                fails = values < limit if rule.op == ">=" else values > limit
                broken |= dict.fromkeys(np.flatnonzero(fails).tolist(), rule)

        def explain(row: int) -> str:
            rule = broken[row]
            its = own[rule.setting][row] if rule.setting in own else self.limit_of(rule)
            numbers: Any = measures[rule.column][row].as_py(), its
            found, limit = (f"{round(number, 3):,.10g}" for number in numbers)
            return f"Its {rule.measure} is {found}, and {rule.setting} is {limit}."

        return Decision({row: rule.name for row, rule in broken.items()}, explain)

    def _rule_settings(self) -> list[str]:
        return [rule.setting for rule in self.rules]

    @property
    def plain_title(self) -> str:
        return self.name

    @property
    def title(self) -> str:
        """Names it in messages and in the accounts. A second one of its kind is NAME#2."""
        return self.plain_title + (f"#{self._ordinal}" if self._ordinal > 1 else "")

    def reason_for(self, rule: str) -> str:
        """Says under which name the drops by one of its rules are counted."""
        return f"{self.title}:{rule}" if rule and self.plain_title == self.name else self.title

    def find_file(self, fetch: FetchFile) -> StepFile | None:
        """Returns its model or code, or raises UsageError. A build calls it before any work."""
        return None

    def settings(self) -> dict[str, Any]:
        """Returns its settings without any location."""
        return self.model_dump(mode="json", exclude_defaults=True)

    def measuring_settings(self) -> dict[str, Any]:
        """Returns the settings on which `measure` depends."""
        deciding = {*Step.model_fields, *self.limits, *self._rule_settings()}
        return {name: value for name, value in self.settings().items() if name not in deciding}


def numbered(steps: Iterable[Step]) -> Iterator[Step]:
    """Gives each of a source's listed steps a title of its own."""
    seen = Counter[str]()
    for step in steps:
        seen[step.plain_title] += step.place == "steps"
        own = step.model_copy()
        own._ordinal = seen[step.plain_title] if step.place == "steps" else 1
        yield own


class CorpusStep(Step):
    """A step that needs all documents, such as dedup. It runs rounds of jobs in select.

    Its jobs can give a block what any step can: columns, drops and new text. See `OpenBlock`.
    """

    place: ClassVar[Place] = "recipe"

    def run(self, selection: "Selection") -> None:
        raise NotImplementedError

    def run_on(self, selection: "Selection", source: int) -> None:
        """Takes the place of `run` in a step that stands in a list of `steps`."""
        raise NotImplementedError

    def check_inputs(self) -> None:
        """Refuses a file of its own that is missing or malformed, before any other work."""

    def evaluation_sources(self) -> "list[Source]":
        """Names the sources that must be read for it, beside those of the dataset."""
        return []


def drops_of(step: Step, decision: Decision, rows: NDArray[np.intp]) -> dict[int, Drop]:
    """Spells out a decision on these rows. Only the first few of each rule are explained."""
    drops, seen = {}, Counter[str]()
    plain = {rule: Drop(step.reason_for(rule)) for rule in set(decision.drops.values())}
    for row, rule in sorted(decision.drops.items()):
        drop = plain[rule]
        seen[drop.reason] += 1
        is_example = seen[drop.reason] <= EXAMPLES_PER_REASON
        drops[int(rows[row])] = drop._replace(why=decision.explain(row)) if is_example else drop
    return drops | {int(rows[row]): drop for row, drop in decision.bad_records.items()}


def require_utf8(texts: Texts, rows: Sequence[int]) -> None:
    """Checks the texts that a step gives some rows."""
    if not is_utf8(texts):
        broken = next(n for n in range(len(texts)) if not is_utf8(texts[n : n + 1]))
        raise StepFailure(rows[broken], "it leaves text that is not valid UTF-8. Correct it.")
