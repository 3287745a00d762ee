"""Classifiers and regression heads in the layout of `transformers`, from a folder or the Hub.

Only a model's settings, tokenizer and weights are fetched, so no code of its own can run.
"""

import fnmatch
import json
import os
import queue
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenmill import progress, storage
from tokenmill.dataset.hashing import key
from tokenmill.errors import StorageError, TransientError, UsageError, require_extra
from tokenmill.steps.files import local_copy
from tokenmill.steps.step import FetchFile, StepFile
from tokenmill.storage import access, hub, urls

HUB_MODEL = re.compile(r"(?!.*\.(?:bin|ftz)$)(\w[\w.-]*/\w[\w.-]*)(?:@(\S+))?", re.ASCII)
_CONFIG = "config.json"
_SETTINGS = (
    *(_CONFIG, "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"),
    *("added_tokens.json", "vocab.txt", "vocab.json", "merges.txt", "*.model"),
)
_WEIGHTS = ("model*.safetensors*", "pytorch_model*.bin*")  # The first kind that it has is used.
_TORCH_MEMORY = 1 << 30
_BATCH_TOKENS = {"cpu": 1024, "cuda": 32768}
_CHARACTERS_PER_TOKEN = 12  # So much of a long text nearly always fills the model's context.
_SPARE_TOKENS = 32
_MAX_LOADED = 2


def fetch_model(where: str, fetch: FetchFile) -> StepFile:
    require_extra("classifiers", "torch", "transformers")
    files, commit = _listed(where)
    weights = next(filter(None, (fnmatch.filter(files, pattern) for pattern in _WEIGHTS)), [])
    if _CONFIG not in files or not weights:
        raise UsageError(
            f"there is no file at {where}, and no folder with {_CONFIG} and weights. "
            "Check the path."
        )
    # The settings come first, since they may show that the weights are not worth fetching.
    head_of(StepFile("", listed={"model": {f"model/{_CONFIG}": fetch(files[_CONFIG])}}))
    names = [name for pattern in _SETTINGS for name in fnmatch.filter(files, pattern)] + weights
    fetched = {f"model/{name}": fetch(files[name]) for name in sorted(names)}
    return StepFile(
        sha256=key({name: file.sha256 for name, file in fetched.items()}),
        listed={"model": fetched},
        revision=commit,
        memory=_TORCH_MEMORY + 2 * sum(file.size for file in fetched.values()),
    )


def _listed(where: str) -> tuple[dict[str, str], str | None]:
    """Returns the location of each of a model's files, and its commit on the Hub."""
    if not (model := HUB_MODEL.fullmatch(where)):
        access.require("SOURCES", where)
        found = {} if urls.is_web(where) else storage.walk(where, enter=lambda folder: False)
        return {name: file.url for name, file in found.items() if "/" not in name}, None
    try:
        repository = hub.Repository("model", model[1], model[2])
        files = repository.folder().files
    except TransientError:
        raise
    except StorageError as error:
        raise UsageError(f"there is no file at {where}, and no such Hub model. {error}") from None
    return {name: file.entry.url for name, file in files.items()}, repository.commit


class Head(NamedTuple):
    labels: list[str]
    is_regression: bool
    is_multi_label: bool

    def scores(self, logits: NDArray[np.float64]) -> NDArray[np.float64]:
        if self.is_regression:
            return logits
        if self.is_multi_label:
            return np.asarray(np.exp(-np.logaddexp(0, -logits)))
        return np.asarray(np.exp(logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)))


def head_of(file: StepFile) -> Head:
    with file.listed["model"][f"model/{_CONFIG}"].open() as content:
        try:
            config = json.loads(content.read())
            names = config.get("id2label") or {
                str(number): f"LABEL_{number}" for number in range(config.get("num_labels", 2))
            }
            labels = [str(names[number]) for number in sorted(names, key=int)]
        except (ValueError, AttributeError, TypeError):
            raise UsageError(f"its model's {_CONFIG} is damaged. Get it again.") from None
    if config.get("auto_map"):
        raise UsageError(
            "its model needs code from its own repository, which tokenmill never runs. "
            "Call it from a python step with batch_size."
        )
    kinds = config.get("architectures") or ["ForSequenceClassification"]
    if not any(str(kind).endswith("ForSequenceClassification") for kind in kinds):
        raise UsageError(f"its model is a {kinds[0]}, which does not classify a text.")
    is_multi_label = config.get("problem_type") == "multi_label_classification"
    has_one_output = len(labels) == 1 and not is_multi_label
    return Head(
        labels, has_one_output or config.get("problem_type") == "regression", is_multi_label
    )


class _Model:
    """One copy of a model for each GPU, or one that uses all cores. Threads take turns at them."""

    def __init__(self, folder: str) -> None:
        import torch

        gpus = [f"cuda:{number}" for number in range(torch.cuda.device_count())]
        self._free: queue.SimpleQueue[tuple[Any, Any]] = queue.SimpleQueue()
        for device in gpus or ["cpu"]:
            tokenizer, network = _from_folder(folder)
            self._free.put((tokenizer, network.to(device).eval()))

    @contextmanager
    def _a_copy(self) -> Iterator[tuple[Any, Any]]:
        copy = self._free.get()
        try:
            yield copy
        finally:
            self._free.put(copy)

    def logits(self, texts: list[str]) -> NDArray[np.float64]:
        import torch

        with self._a_copy() as (tokenizer, network), torch.inference_mode():
            inputs = _tokenized(tokenizer, texts, _context_of(tokenizer, network))
            lengths = np.array([len(own["input_ids"]) for own in inputs])
            # A model that cannot tell padding from text gets texts of one length together.
            pad = tokenizer.pad_token_id
            can_pad = pad is not None and getattr(network.config, "pad_token_id", None) == pad
            found = np.empty((len(texts), network.config.num_labels))
            budget = _BATCH_TOKENS[network.device.type] if can_pad else 1
            for rows in _batches_by_length(lengths, budget):
                batch = [inputs[row] for row in rows]
                padded = tokenizer.pad(
                    batch, padding=can_pad, padding_side="right", return_tensors="pt"
                )
                found[rows] = network(**padded.to(network.device)).logits.cpu().numpy()
                progress.advance(0)
            return found


def _from_folder(folder: str) -> tuple[Any, Any]:
    import torch
    import transformers

    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    transformers.logging.disable_progress_bar()
    safely = {"trust_remote_code": False, "local_files_only": True}
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, **safely)
        network, loading = transformers.AutoModelForSequenceClassification.from_pretrained(
            folder, dtype=torch.float32, weights_only=True, output_loading_info=True, **safely
        )
    except Exception as error:  # Each library below it has errors of its own.
        cause = str(error).partition("\n")[0]
        raise UsageError(
            f"transformers cannot load the model of a classify step: {cause}"
        ) from None
    if loading["missing_keys"] or len(tokenizer) <= len(tokenizer.all_special_ids):
        lacking = min(loading["missing_keys"], default="a tokenizer")
        raise UsageError(
            f"The model of a classify step lacks {lacking}, so its scores would be random. "
            "Name a model that was trained to classify, and saved with its tokenizer."
        )
    return tokenizer, network


def _context_of(tokenizer: Any, network: Any) -> int:
    """Returns how many tokens the model takes. RoBERTa's first positions stand for padding."""
    positions = getattr(network.config, "max_position_embeddings", None) or 512
    embeddings = getattr(getattr(network.base_model, "embeddings", None), "padding_idx", None)
    return int(min(tokenizer.model_max_length, positions - (embeddings + 1 if embeddings else 0)))


def _tokenized(tokenizer: Any, texts: list[str], context: int) -> list[dict[str, list[int]]]:
    """Truncates as the tokenizer would, but shows it only the start of a long text."""
    size = context * _CHARACTERS_PER_TOKEN
    if tokenizer.truncation_side == "right":
        starts = [text if len(text) <= size else text[:size].rpartition(" ")[0] for text in texts]
        ids = tokenizer(starts, truncation=True, max_length=context + _SPARE_TOKENS)["input_ids"]
        is_enough = (len(own) == context + _SPARE_TOKENS for own in ids)
        texts = [a if ok else b for a, b, ok in zip(starts, texts, is_enough, strict=True)]
    found = tokenizer(texts, truncation=True, max_length=context)
    return [{name: column[row] for name, column in found.items()} for row in range(len(texts))]


def _batches_by_length(lengths: NDArray[np.int64], tokens: int) -> Iterator[list[int]]:
    order = np.argsort(-lengths, kind="stable").tolist()
    start = 0
    while start < len(order):
        count = max(1, tokens // max(1, lengths[order[start]]))
        yield order[start : (start := start + count)]


_loaded: dict[str, _Model] = {}
_loading = threading.Lock()


def scores(file: StepFile, texts: list[str]) -> NDArray[np.float64]:
    """Returns a row for each text, with a score for each of the head's labels."""
    require_extra("classifiers", "torch", "transformers")
    with _loading:
        if file.sha256 not in _loaded:
            if len(_loaded) == _MAX_LOADED:
                del _loaded[next(iter(_loaded))]
            _loaded[file.sha256] = _Model(local_copy(file.listed["model"]))
        model = _loaded[file.sha256]
    return head_of(file).scores(model.logits(texts))
