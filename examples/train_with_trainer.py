"""Trains a tiny Llama with Hugging Face's `Trainer`. Needs torch, transformers and accelerate.

    python examples/train_with_trainer.py s3://bucket/store/datasets/NAME --output run

It follows the recipe's mixture, or else makes one pass over the train split. After a stop, run it
again with --resume, and it goes on in the version that it began with. Add --move-on to go on in the
newest one. For several GPUs, start it with torchrun.
"""

import argparse

from transformers import LlamaConfig, LlamaForCausalLM, TrainingArguments, set_seed

import tokenmill
from tokenmill.pytorch import Trainer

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
        eos_token_id=dataset.stop_token_ids or None,
    )
    return LlamaForCausalLM(config)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", help="the dataset's folder, or one of its manifests")
    parser.add_argument("--output", default="run", help="the folder for checkpoints and the model")
    parser.add_argument("--resume", action="store_true", help="go on from the last checkpoint")
    parser.add_argument("--move-on", action="store_true", help="and in the dataset's new version")
    arguments = parser.parse_args()

    settings = TrainingArguments(
        arguments.output,
        per_device_train_batch_size=8,
        learning_rate=3e-3,
        save_steps=100,
        num_train_epochs=1,
    )
    dataset = tokenmill.open_dataset(arguments.dataset)
    trainer = Trainer(
        new_model(dataset), settings, train_dataset=dataset, seq_len=CONTEXT, long_chats="truncate"
    )
    trainer.train(resume_from_checkpoint=arguments.resume, move_on=arguments.move_on)
    trainer.save_model()


if __name__ == "__main__":
    main()
