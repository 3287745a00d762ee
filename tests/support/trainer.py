"""One process of a Trainer: an unbroken run, and one that stops and resumes after a publish."""

import json
import sys
from pathlib import Path

import torch
import transformers

import tokenmill
from tokenmill.pytorch import Samples, Trainer

SEQ_LEN, ROWS, ACCUMULATION, STOP = 32, 3, 2, 18


def tiny_llama(vocab_size, **more):
    transformers.set_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2} | more
    config = transformers.LlamaConfig(vocab_size=vocab_size, num_hidden_layers=1, **sizes)
    return transformers.LlamaForCausalLM(config)


def arguments(folder, **more):
    usual = {"save_strategy": "no", "use_cpu": True, "disable_tqdm": True, "num_train_epochs": 1}
    return transformers.TrainingArguments(str(folder), **(usual | more))


def record(trainer):
    """Returns a list that fills with the labels of each batch that is trained on."""
    seen, step = [], trainer.training_step

    def recording(model, inputs, *others):
        seen.append(inputs["labels"].tolist())
        return step(model, inputs, *others)

    trainer.training_step = recording
    return seen


class Stop(transformers.TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, args, state, control, **_):
        control.should_save = control.should_training_stop = state.global_step == self.step


def train(where, folder, is_ours=True, stop=False, resume=False):
    dataset = tokenmill.open_dataset(where)
    sizes = {"per_device_train_batch_size": ROWS, "gradient_accumulation_steps": ACCUMULATION}
    model, callbacks = tiny_llama(dataset.vocab_size), [Stop(STOP)] * stop
    if is_ours:
        settings, options = arguments(folder, data_seed=3, **sizes), {"long_chats": "truncate"}
        trainer = Trainer(
            model, settings, train_dataset=dataset, seq_len=SEQ_LEN, callbacks=callbacks, **options
        )
    else:
        settings = arguments(folder, train_sampling_strategy="sequential", **sizes)
        loader = dataset.mixture().loader(
            SEQ_LEN, ROWS * settings.world_size, seed=3, long_chats="truncate"
        )
        trainer = transformers.Trainer(
            model, settings, train_dataset=Samples(loader), callbacks=callbacks
        )
    seen = record(trainer)
    trainer.train(resume_from_checkpoint=resume)
    weights = torch.cat([part.detach().flatten() for part in model.parameters()])
    return {"seen": seen, "weights": weights.tolist(), "rank": settings.process_index}


if __name__ == "__main__":
    where, folder, part = sys.argv[1], Path(sys.argv[2]), sys.argv[3]
    if part == "before":
        runs = {"unbroken": train(where, folder / "unbroken")}
        runs["stopped"] = train(where, folder / "broken", stop=True)
        runs["theirs"] = train(where, folder / "theirs", is_ours=False)
    else:
        runs = {"resumed": train(where, folder / "broken", resume=True)}
    rank = next(iter(runs.values()))["rank"]
    (folder / f"{part}-{rank}.json").write_text(json.dumps(runs))
