"""Prints a model's bits per byte on each source of a split. Needs torch and transformers.

    python examples/bits_per_byte.py s3://bucket/store/datasets/NAME run

Unlike the loss for each token, this figure can be compared between tokenizers.
"""

import argparse
import math

import torch
from torch.nn.functional import cross_entropy
from transformers import AutoModelForCausalLM, PreTrainedModel

import tokenmill
from tokenmill.pytorch import Batches

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@torch.no_grad()
def bits_per_byte(model: PreTrainedModel, batches: Batches, token_bytes: torch.Tensor) -> float:
    nats = size = 0.0
    for batch in batches:
        targets = batch["targets"].flatten()
        output = model(batch["inputs"], position_ids=batch.get("position_ids"), use_cache=False)
        logits = output.logits.flatten(0, 1).float()
        # Neither a masked target nor a control token stands for any text.
        sizes = token_bytes[targets.clamp(min=0)] * (targets >= 0)
        nats += cross_entropy(logits, targets, reduction="none")[sizes > 0].sum().item()
        size += sizes.sum().item()
    return nats / math.log(2) / size


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", help="the dataset's folder, or one of its manifests")
    parser.add_argument("model", help="a folder that transformers has saved a model in")
    parser.add_argument("--split", default="validation")
    parser.add_argument("--seq-len", type=int, default=128)
    arguments = parser.parse_args()

    model = AutoModelForCausalLM.from_pretrained(arguments.model).to(DEVICE).eval()
    dataset = tokenmill.open_dataset(arguments.dataset, vocab_size=model.config.vocab_size)
    split, token_bytes = dataset[arguments.split], torch.tensor(dataset.token_bytes, device=DEVICE)
    for source in split.sources:
        evaluation = split.source(source).evaluation(arguments.seq_len, 16, long_chats="truncate")
        batches = Batches(evaluation, device=DEVICE)
        print(f"{source}: {bits_per_byte(model, batches, token_bytes):.4f} bits per byte")


if __name__ == "__main__":
    main()
