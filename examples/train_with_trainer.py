"""Trains a tiny Llama with Hugging Face's `Trainer`. Needs torch, transformers and accelerate.

    python examples/train_with_trainer.py s3://bucket/store/datasets/NAME --output run

It follows the recipe's mixture, or else makes one pass over the train split. After a stop, run it
again with --resume. For several GPUs, start it with torchrun.
"""

import argparse

from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments, set_seed

import tokenmill
from tokenmill.pytorch import Samples

CONTEXT = 128


def new_model(dataset: tokenmill.Dataset) -> LlamaForCausalLM:
    set_seed(0)
    config = LlamaConfig(
        vocab_size=dataset.vocab_size,
        max_position_embeddings=CONTEXT,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=2,
        bos_token_id=dataset.special_tokens.ids.get("bos"),
        eos_token_id=dataset.special_tokens.ids.get("eos"),
        use_cache=False,  # With a cache, attention would cross the ends of packed documents.
    )
    return LlamaForCausalLM(config)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", help="a version's manifest, or a dataset that does not change")
    parser.add_argument("--output", default="run", help="the folder for checkpoints and the model")
    parser.add_argument("--resume", action="store_true", help="go on from the last checkpoint")
    arguments = parser.parse_args()

    settings = TrainingArguments(
        arguments.output,
        per_device_train_batch_size=8,
        learning_rate=3e-3,
        save_steps=100,
        # The loader has shuffled the samples, and knows how many there are.
        train_sampling_strategy="sequential",
        num_train_epochs=1,
    )
    dataset = tokenmill.open_dataset(arguments.dataset)
    options = {
        "seq_len": CONTEXT,
        "global_batch_size": settings.train_batch_size * settings.world_size,
        "packing": True,
        "boundaries": True,
    }
    if "mixture" in dataset.manifest["recipe"]:
        loader = dataset.mixture().loader(**options)
    else:
        loader = dataset["train"].loader(**options, epochs=1)
    trainer = Trainer(new_model(dataset), settings, train_dataset=Samples(loader))
    trainer.train(resume_from_checkpoint=arguments.resume)
    trainer.save_model()


if __name__ == "__main__":
    main()
