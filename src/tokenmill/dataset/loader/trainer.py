"""Hugging Face's `Trainer`, with the order, the collator and the version taken care of."""

import copy
import json
import math
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate.utils import broadcast_object_list
from torch.utils import data
from transformers.trainer_utils import get_last_checkpoint

from tokenmill import storage
from tokenmill.dataset.loader import Dataset, Loader, Mixture, Split
from tokenmill.dataset.loader.batch import keeping_apart
from tokenmill.dataset.loader.dataset import stop_token_ids
from tokenmill.dataset.loader.loader import (
    count_steps_of,
    samples_left,
    state_after,
    take_versions_of,
    versions_read_by,
)
from tokenmill.dataset.loader.packing import LongChats
from tokenmill.dataset.loader.pytorch import Samples, as_tensors, rows_of, uses_flash_attention
from tokenmill.dataset.loader.state import TRAINER_FILE
from tokenmill.errors import UsageError
from tokenmill.storage import urls

_PROBE_TOKENS = 32


class Trainer(transformers.Trainer):  # type: ignore[misc]
    """Trains on a dataset, and resumes from a checkpoint in that checkpoint's own version.

    It takes the arguments of `transformers.Trainer`, except `data_collator`.

    Args:
        train_dataset: A dataset, for its mixture or else its train split; or a split or a mixture.
        eval_dataset: A split, or several by name.
        seq_len: The number of tokens in a row.
        packing: As for `Split.loader`.
        long_chats: As for `Split.loader`.
        boundaries: As for `Split.loader`.
    """

    def __init__(
        self,
        model: Any = None,
        args: transformers.TrainingArguments | None = None,
        *,
        train_dataset: Dataset | Split | Mixture,
        eval_dataset: Split | dict[str, Split] | None = None,
        seq_len: int,
        packing: bool | None = None,
        long_chats: LongChats | None = None,
        boundaries: bool | None = None,
        **others: Any,
    ) -> None:
        if "data_collator" in others:
            raise UsageError("This Trainer has its own collator. Leave out data_collator.")
        if isinstance(train_dataset, Dataset):
            has_mixture = "mixture" in train_dataset.manifest["recipe"]
            train_dataset = train_dataset.mixture() if has_mixture else train_dataset["train"]
        if not isinstance(train_dataset, Split | Mixture):
            raise UsageError("train_dataset must be a tokenmill dataset, a split or a mixture.")
        args = copy.copy(args) if args else transformers.TrainingArguments()
        args.train_sampling_strategy, args.remove_unused_columns = "sequential", False
        args.dataloader_in_order, args.auto_find_batch_size = True, False
        self._options = {"packing": packing, "long_chats": long_chats, "boundaries": boundaries}
        self._seq_len, self._data = seq_len, train_dataset
        self._wanted_epochs = args.num_train_epochs
        self._loader: Loader | None = None
        super().__init__(model, args, eval_dataset=self._evaluation_rows(eval_dataset), **others)
        is_flash = uses_flash_attention(self.model)
        if is_flash and args.n_gpu > 1:
            raise UsageError("With FlashAttention on several GPUs, start the script with torchrun.")
        self.data_collator = partial(_collate, is_flash=is_flash)
        self._use(self._new_loader(), steps_done=0)

    def _evaluation_rows(self, splits: Any) -> Any:
        if isinstance(splits, dict):
            return {name: self._evaluation_rows(split) for name, split in splits.items()}
        if isinstance(splits, Split):
            return _AllRows(splits.evaluation(self._seq_len, 1, **self._options))  # type: ignore[arg-type]
        return splits

    def evaluate(self, eval_dataset: Any = None, *others: Any, **named: Any) -> Any:
        return super().evaluate(self._evaluation_rows(eval_dataset), *others, **named)

    def _samples_in_a_step(self) -> int:
        return int(self.get_total_train_batch_size(self.args))

    def _new_loader(self) -> Loader:
        """Leaves the epochs to the loader, which gives each a new order."""
        args, options = self.args, dict[str, Any](self._options)
        args.num_train_epochs = 1
        if isinstance(self._data, Split) and args.max_steps <= 0:
            options["epochs"] = math.ceil(self._wanted_epochs)
            args.num_train_epochs = self._wanted_epochs / options["epochs"]
        rows = self._samples_in_a_step() // args.gradient_accumulation_steps
        seed = args.seed if args.data_seed is None else args.data_seed
        loader = self._data.loader(self._seq_len, rows, seed=seed, **options)
        count_steps_of(loader, self._samples_in_a_step())
        return loader

    def _use(self, loader: Loader, steps_done: int) -> None:
        left, size = samples_left(loader), self._samples_in_a_step()
        if left is None and self.args.max_steps <= 0:
            raise UsageError("This mixture has no budget, and so no end. Set max_steps.")
        if left is not None and self.args.max_steps > (most := steps_done + -(-left // size)):
            raise UsageError(
                f"The mixture ends after {most:,} steps, and max_steps is {self.args.max_steps:,}. "
                "Leave max_steps out, or raise the mixture's tokens."
            )
        self._loader, self._steps_before, self._is_probed = loader, steps_done, False
        self.train_dataset = Samples(loader)
        self.train_dataset.begin_at(steps_done * size)

    def train(
        self, resume_from_checkpoint: Any = None, *others: Any, move_on: bool = False, **named: Any
    ) -> Any:
        """With `move_on`, a resumed run goes on in `train_dataset`, as in `load_state_dict`."""
        checkpoint = resume_from_checkpoint
        if checkpoint is True:
            checkpoint = get_last_checkpoint(self.args.output_dir)
        loader = self._new_loader()
        # The processes may have opened the dataset on either side of a publish.
        state, steps_done = broadcast_object_list([loader.state_dict()])[0], 0
        if checkpoint and not self.args.ignore_data_skip:
            saved, steps_done = _saved_position(Path(checkpoint))
            if move_on:
                take_versions_of(loader, state)
                self._require_room_for_ids(loader)
            loader.load_state_dict(saved, move_on=move_on)
        else:
            loader.load_state_dict(state)
        self._use(loader, steps_done)
        return super().train(checkpoint or resume_from_checkpoint, *others, **named)

    def _require_room_for_ids(self, loader: Loader) -> None:
        ids = versions_read_by(loader)[0].manifest.vocab_size
        if ids > (rows := self.model.get_input_embeddings().weight.shape[0] or ids):
            raise UsageError(
                f"The new version has {ids:,} ids, and the model has {rows:,}. Resize the model "
                "and its optimizer's state, or resume without move_on."
            )

    def training_step(self, model: Any, inputs: dict[str, Any], *others: Any, **named: Any) -> Any:
        if not self._is_probed:
            self._is_probed = True
            self._teach_stop_tokens()
            if "position_ids" in inputs and self.get_cp_size() == self.get_sp_size() == 1:
                self._require_documents_apart(model)
        return super().training_step(model, inputs, *others, **named)

    def _teach_stop_tokens(self) -> None:
        assert self._loader
        if config := getattr(self.model, "generation_config", None):
            own = config.eos_token_id
            own = [own] if isinstance(own, int) else own or []
            found = [n for files in versions_read_by(self._loader) for n in stop_token_ids(files)]
            config.eos_token_id = list(dict.fromkeys([*found, *own])) or None

    @torch.no_grad()  # type: ignore[untyped-decorator]
    def _require_documents_apart(self, model: Any) -> None:
        """Changes one document, to see if another's logits move. Some models ignore positions."""
        length = min(_PROBE_TOKENS, self._seq_len // 2)
        tokens, in_one = torch.arange(2 * length) + 10, torch.arange(2 * length)
        other = torch.cat([tokens[:length] + 2 * length, tokens[length:]])

        def movement(positions: torch.Tensor) -> float:
            logits = []
            for ids in (tokens, other):
                rows = [{"input_ids": ids, "position_ids": positions}] * 2
                with self.compute_loss_context_manager():
                    output = model(**self._prepare_inputs(self.data_collator(rows)))
                logits.append(output["logits"][:, length:].float())
            return float((logits[0] - logits[1]).abs().mean())

        model.eval()
        # Rounding may move them a little, as when experts get other tokens beside these.
        if length and movement(in_one % length) > 0.25 * movement(in_one):
            raise UsageError(
                f"{type(self.model).__name__} does not keep the documents in a row apart by their "
                "position_ids. To let them attend to each other, pass boundaries=False."
            )

    def save_model(self, output_dir: str | None = None, *others: Any, **named: Any) -> None:
        super().save_model(output_dir, *others, **named)
        if self._loader and self.args.should_save:
            steps = self.state.global_step
            taken = max(0, steps - self._steps_before) * self._samples_in_a_step()
            state = state_after(self._loader, taken)
            url = urls.join(urls.absolute(output_dir or self.args.output_dir), TRAINER_FILE)
            storage.write(url, json.dumps({"steps": steps, "loader": state}).encode())


def _saved_position(checkpoint: Path) -> tuple[dict[str, Any], int]:
    if (saved := storage.read_if_present(urls.absolute(checkpoint / TRAINER_FILE))) is None:
        raise UsageError(
            f"{checkpoint} has no {TRAINER_FILE}, so its version and position are unknown. Resume "
            "it as it was trained, or set ignore_data_skip=True to start the data anew."
        )
    fields = json.loads(saved)
    return fields["loader"], fields["steps"]


def _collate(rows: list[dict[str, Any]], is_flash: bool) -> dict[str, Any]:
    batch: dict[str, Any] = data.default_collate(rows)
    if "position_ids" not in batch:
        return batch
    if not is_flash:  # DataParallel would divide FlashAttention's lengths as if they were rows.
        return batch | {"use_cache": False}
    return batch | as_tensors(keeping_apart(batch["position_ids"].numpy()))


class _AllRows(data.Dataset):  # type: ignore[misc]
    def __init__(self, evaluation: Loader) -> None:
        self._evaluation, self._count = evaluation, evaluation.samples_per_epoch

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, number: int) -> dict[str, Any]:
        return rows_of(self._evaluation.sample(range(self._count)[number]))[0]
