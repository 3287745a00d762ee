"""One process of Hugging Face's Trainer: an unbroken run, and one that stops and resumes."""

import json
import sys
from pathlib import Path

import torch
import transformers

import tokenmill
from tokenmill.pytorch import Samples

SEQ_LEN, ROWS, ACCUMULATION, STOP = 32, 3, 2, 18


class Recording(transformers.Trainer):
    def training_step(self, model, inputs, *others):
        self.seen.append(inputs["labels"].tolist())
        return super().training_step(model, inputs, *others)


class Stop(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        control.should_save = control.should_training_stop = state.global_step == STOP


def train(dataset, folder, stop=False, resume=False):
    settings = transformers.TrainingArguments(
        str(folder),
        per_device_train_batch_size=ROWS,
        gradient_accumulation_steps=ACCUMULATION,
        train_sampling_strategy="sequential",
        num_train_epochs=1,
        save_strategy="no",
        use_cpu=True,
        disable_tqdm=True,
    )
    loader = dataset.mixture().loader(SEQ_LEN, ROWS * settings.world_size, seed=3)
    transformers.set_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=dataset.vocab_size, num_hidden_layers=1, **sizes)
    model = transformers.LlamaForCausalLM(config)
    trainer = Recording(model, settings, train_dataset=Samples(loader), callbacks=[Stop] * stop)
    trainer.seen = []
    trainer.train(resume_from_checkpoint=resume)
    weights = torch.cat([part.detach().flatten() for part in model.parameters()])
    return {"seen": trainer.seen, "weights": weights.tolist(), "rank": settings.process_index}


if __name__ == "__main__":
    dataset, folder = tokenmill.open_dataset(sys.argv[1]), Path(sys.argv[2])
    runs = {"unbroken": train(dataset, folder / "unbroken")}
    runs["stopped"] = train(dataset, folder / "broken", stop=True)
    if torch.distributed.is_initialized():
        torch.distributed.barrier()
    runs["resumed"] = train(dataset, folder / "broken", resume=True)
    (folder / f"{runs['unbroken']['rank']}.json").write_text(json.dumps(runs))
