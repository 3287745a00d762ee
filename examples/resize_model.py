"""Gives a model the ids that `tokenizer.extend` has added. Needs torch and transformers.

    python examples/resize_model.py HuggingFaceTB/SmolLM2-135M STORE/datasets/NAME --output resized

Each new token's embedding starts as the mean of the old tokens that it was merged from, so the
model begins with some idea of it. The output has the model and the dataset's tokenizer.
"""

import argparse
import json

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

import tokenmill


def parts_of_new_tokens(
    old: dict[str, int], tokenizer: tokenmill.Tokenizer
) -> dict[int, list[int]]:
    """Returns the old ids that each merged token stands for."""
    model = json.loads(tokenizer.file)["model"]
    if any(model["vocab"].get(token) != number for token, number in old.items()):
        raise SystemExit("The dataset's tokenizer does not extend this model's.")
    parts = {token: [number] for token, number in old.items()}
    for left, right in model["merges"]:
        if left + right not in parts:
            parts[left + right] = parts[left] + parts[right]
    return {model["vocab"][token]: ids for token, ids in parts.items() if token not in old}


@torch.no_grad()
def resize(model: PreTrainedModel, vocab_size: int, parts: dict[int, list[int]]) -> None:
    if vocab_size > model.get_input_embeddings().num_embeddings:  # Some models have rows to spare.
        model.resize_token_embeddings(vocab_size, pad_to_multiple_of=64)
    for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
        for rows in layer.parameters():
            for new, old in parts.items():
                rows[new] = rows[old].mean(dim=0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a Hub model, or a model's folder")
    parser.add_argument("dataset", help="the dataset's folder, or one of its manifests")
    parser.add_argument("--output", default="resized", help="the folder to write")
    arguments = parser.parse_args()

    dataset = tokenmill.open_dataset(arguments.dataset)
    old = AutoTokenizer.from_pretrained(arguments.model).get_vocab()
    parts = parts_of_new_tokens(old, dataset.tokenizer)
    model = AutoModelForCausalLM.from_pretrained(arguments.model)
    resize(model, dataset.vocab_size, parts)
    model.save_pretrained(arguments.output)
    dataset.tokenizer.save(arguments.output)
    print(f"Saved the model with {len(parts):,} new tokens in {arguments.output}")


if __name__ == "__main__":
    main()
