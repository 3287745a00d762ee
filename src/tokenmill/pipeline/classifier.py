"""Trains a fastText classifier on good and bad examples, and measures it on some held back."""

import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import xxhash
from msgspec import Struct

from tokenmill import storage
from tokenmill.corpus.runner import Runner
from tokenmill.corpus.selection import DROPPED
from tokenmill.corpus.store import Store
from tokenmill.display import counted
from tokenmill.errors import InputError, UsageError, require_extra
from tokenmill.pipeline.build import Build
from tokenmill.pipeline.extract import read_corpus
from tokenmill.pipeline.select import select
from tokenmill.recipe.files import is_recipe_file, load_recipe
from tokenmill.steps.models.fasttext import LABEL
from tokenmill.storage import urls
from tokenmill.storage.objects import copy_file, stored_sha256

MIN_EXAMPLES = 10
_HELD_BACK = 10  # One in this many.
_LONGEST_EXAMPLE = 20_000  # Characters.
_UPDATES = 200_000  # Few examples need many epochs.
# With one thread, the same examples give the same file.
_SETTINGS = {"dim": 16, "wordNgrams": 2, "bucket": 500_000, "lr": 0.5, "thread": 1, "verbose": 0}

_MIN_LEAD = 0.2  # Of the share of good examples that a model accepts, over that of bad ones.


class ClassifierResult(Struct, frozen=True):
    """What `tokenmill train-classifier --json` prints."""

    output: str
    sha256: str
    trained_on: dict[str, int]
    held_back: dict[str, int]
    precision: float  # Both are for the label `positive`, at a score of 0.5.
    recall: float
    warnings: list[str]


def train_classifier(
    positive: Sequence[str], negative: Sequence[str], output: str, max_documents: int
) -> ClassifierResult:
    require_extra("language", "fasttext_new")
    import fasttext_new

    url, warnings = urls.absolute(output), list[str]()
    storage.require_writable(url)
    if urls.is_local(url) and Path(url).is_dir():
        raise UsageError(f"{output} is a folder. Name the model's file, such as quality.bin.")
    with tempfile.TemporaryDirectory(prefix="tokenmill-classifier-") as scratch:
        examples = {
            label: _examples(label, inputs, Store(f"{scratch}/store"), max_documents, warnings)
            for label, inputs in (("positive", positive), ("negative", negative))
        }
        if both := examples["positive"].keys() & examples["negative"].keys():
            warnings.append(
                f"{counted(len(both), 'text')} stood on both sides, and taught nothing."
            )
        held_back, taught = {}, list[tuple[int, str, str]]()
        for label, found in examples.items():
            own = sorted(item for item in found.items() if item[0] not in both)
            if len(own) < MIN_EXAMPLES:
                raise InputError(
                    f"--{label} gives {counted(len(own), 'example')} of its own, and needs "
                    f"{MIN_EXAMPLES}. Add some, or divide long files with `documents` in a recipe."
                )
            held_back[label] = [text for _, text in own[::_HELD_BACK]]
            del own[::_HELD_BACK]
            # Another hash mixes the sides evenly, though each was chosen by the first.
            taught += [(_hash(text, seed=1), label, text) for _, text in own]
        with open(lines := f"{scratch}/examples.txt", "w", encoding="utf-8") as file:
            file.writelines(f"{LABEL}{label} {text}\n" for _, label, text in sorted(taught))
        epochs = min(50, max(5, _UPDATES // len(taught)))
        model = fasttext_new.train_supervised(lines, epoch=epochs, minCount=2, **_SETTINGS)
        model.save_model(saved := f"{scratch}/model.bin")
        copy_file(saved, url, digest := stored_sha256(saved) or "")
    accepted = {
        label: model.predict_batch(texts, threads=1)[0].count([f"{LABEL}positive"])
        for label, texts in held_back.items()
    }
    recall, mistaken = (accepted[side] / len(held_back[side]) for side in ("positive", "negative"))
    if recall - mistaken < _MIN_LEAD:
        warnings.append(
            "The model hardly tells the held-back examples apart, so its scores will mean little. "
            "Give it more examples, or ones that differ more."
        )
    return ClassifierResult(
        output=url,
        sha256=digest,
        trained_on={side: sum(label == side for _, label, _ in taught) for side in examples},
        held_back={label: len(texts) for label, texts in held_back.items()},
        precision=accepted["positive"] / max(1, sum(accepted.values())),
        recall=recall,
        warnings=warnings,
    )


def _hash(text: str, seed: int = 0) -> int:
    return xxhash.xxh3_64_intdigest(text.encode(), seed)


def _examples(
    label: str, inputs: Sequence[str], store: Store, count: int, warnings: list[str]
) -> dict[int, str]:
    """Returns the different texts with the least hashes, which are an even sample."""
    found: dict[int, str] = {}
    for location in inputs:
        plain = {"name": label, "sources": [{"name": label, "path": location, "split": "train"}]}
        build = Build(load_recipe(location if is_recipe_file(location) else plain), Runner(store))
        for text in _texts_of(build):
            words = text[:_LONGEST_EXAMPLE].replace(LABEL, " ").replace("</s>", " ")
            line = words.replace("\n", " ").replace("\r", " ")
            found[_hash(line)] = line
            if len(found) >= 2 * count:
                found = dict(sorted(found.items())[:count])
        warnings += build.warnings
    return dict(sorted(found.items())[:count])


def _texts_of(build: Build) -> Iterator[str]:
    for selected in select(build, read_corpus(build)).blocks:
        rows = (selected.read_splits(build.store) != DROPPED).nonzero()[0]
        yield from (t.decode() for t in selected.block.read_texts(build.store, rows).to_pylist())
