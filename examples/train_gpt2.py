"""Trains a tiny GPT-2 on a tokenmill dataset, on a CPU or a GPU. Needs torch and transformers.

    python examples/train_gpt2.py s3://bucket/store/datasets/NAME --steps 300 --checkpoint run.pt

Run it again with more steps, and it goes on exactly where the checkpoint left off. With --move-on,
it goes on in the dataset's newest version. The loader's state is saved as run.json too.
"""

import argparse
import json
import math
from pathlib import Path

import torch
from torch.nn.functional import cross_entropy
from transformers import GPT2Config, GPT2LMHeadModel

import tokenmill
from tokenmill.pytorch import Batches

CONTEXT, BATCH_SIZE, VALIDATION_BATCHES = 128, 16, 20
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def new_model(dataset: tokenmill.Dataset) -> GPT2LMHeadModel:
    ids = dataset.special_tokens.ids
    config = GPT2Config(
        vocab_size=dataset.vocab_size,
        n_positions=CONTEXT,
        n_embd=96,
        n_layer=3,
        n_head=3,
        bos_token_id=ids.get("bos"),
        eos_token_id=dataset.stop_token_ids or None,
        # With no dropout, the data's order is all the randomness there is.
        resid_pdrop=0.0,
        embd_pdrop=0.0,
        attn_pdrop=0.0,
    )
    torch.manual_seed(0)
    return GPT2LMHeadModel(config).to(DEVICE)


def total_loss(model: GPT2LMHeadModel, batch: dict[str, torch.Tensor]) -> torch.Tensor:
    # Packed rows have positions, which keep their documents apart only if there is no cache.
    logits = model(batch["inputs"], position_ids=batch.get("position_ids"), use_cache=False).logits
    return cross_entropy(logits.flatten(0, 1), batch["targets"].flatten(), reduction="sum")


@torch.no_grad()
def report(step: int, model: GPT2LMHeadModel, split: tokenmill.Split) -> None:
    batches = Batches(split.evaluation(CONTEXT, BATCH_SIZE, long_chats="truncate"), device=DEVICE)
    total = tokens = 0.0
    for _, batch in zip(range(VALIDATION_BATCHES), batches, strict=False):
        total += total_loss(model, batch).item()
        tokens += (batch["targets"] >= 0).sum().item()
    loss = total / tokens
    print(f"step {step}: validation loss {loss:.6f}, perplexity {math.exp(loss):.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", help="the dataset's folder, or one of its manifests")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--checkpoint", type=Path, help="resume from this file, and save to it")
    parser.add_argument("--move-on", action="store_true", help="resume in the newest version")
    arguments = parser.parse_args()

    path = arguments.checkpoint
    saved = torch.load(path, map_location=DEVICE) if path and path.exists() else None
    version = saved["loader"]["version"] if saved and not arguments.move_on else None
    dataset = tokenmill.open_dataset(arguments.dataset, version=version)
    loader = dataset["train"].loader(CONTEXT, BATCH_SIZE, seed=0, long_chats="truncate")
    model = new_model(dataset)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    if saved:
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        loader.load_state_dict(saved["loader"], move_on=arguments.move_on)
    print(f"{sum(weights.numel() for weights in model.parameters()):,} parameters")

    position = loader.state_dict()
    first = loader.start // BATCH_SIZE
    report(first, model, dataset["validation"])
    steps = range(first + 1, arguments.steps + 1)
    for step, batch in zip(steps, Batches(loader, device=DEVICE), strict=False):
        optimizer.zero_grad()
        (total_loss(model, batch) / batch["targets"].numel()).backward()
        optimizer.step()
        position = batch["state"]
        if step % 100 == 0 or step == arguments.steps:
            report(step, model, dataset["validation"])
    if path:
        states = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
        torch.save(states | {"loader": position}, path)
        path.with_suffix(".json").write_text(json.dumps(position))  # For `find` and `inspect`.


if __name__ == "__main__":
    main()
