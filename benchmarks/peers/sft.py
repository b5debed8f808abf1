"""One epoch of LoRA with TRL's SFTTrainer, on answers only."""

import json
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, TrainerCallback
from trl import SFTConfig, SFTTrainer

job = SimpleNamespace(**{"modules": None, "experts": None, "out": None} | json.loads(sys.argv[1]))
tokens, seconds = [], []


def load(path):
    chats = (json.loads(line)["messages"] for line in Path(path).read_text(encoding="utf-8").splitlines())
    return Dataset.from_list([{"prompt": chat[:-1], "completion": chat[-1:]} for chat in chats])


def lora_targets(model):
    """Every linear layer, or those that the job names. A stack of experts is a bare parameter, and no module."""
    if job.modules is None:
        return {"target_modules": "all-linear"}
    parameters = dict(model.named_parameters())
    stacks = [name for name in job.modules if name in parameters]
    modules = [name for name in job.modules if f"{name}.weight" in parameters]
    if missing := set(job.modules) - {*stacks, *modules}:
        sys.exit(f"transformers' model has no {min(missing)}")
    return {"target_modules": modules, "target_parameters": stacks or None}


class Timed(SFTTrainer):
    def training_step(self, model, inputs, *rest):
        mask = inputs.get("attention_mask")  # without padding there is none
        tokens[-1] += int(inputs["input_ids"].numel() if mask is None else mask.sum())
        return super().training_step(model, inputs, *rest)


class Clock(TrainerCallback):
    def on_step_begin(self, *arguments, **options):
        tokens.append(0)
        seconds.append(-time.perf_counter())

    def on_step_end(self, *arguments, **options):
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        seconds[-1] += time.perf_counter()


with tempfile.TemporaryDirectory() as folder:
    options = {"use_cpu": job.device == "cpu", "save_strategy": "no", "report_to": "none", "disable_tqdm": True}
    experts = {"experts_implementation": job.experts} if job.experts else {}
    model = AutoModelForCausalLM.from_pretrained(job.model, dtype=getattr(torch, job.dtype), **experts)
    trainer = Timed(
        model,
        SFTConfig(folder, max_length=job.seq_len, num_train_epochs=1, **options | job.options),
        train_dataset=load(job.data),
        peft_config=LoraConfig(r=8, lora_alpha=16, task_type="CAUSAL_LM", **lora_targets(model)),
        callbacks=[Clock()],
    )
    trainer.train()
    if job.out:
        trainer.model.save_pretrained(job.out)
result = {"tokens": tokens, "seconds": seconds}
print(json.dumps(result | ({} if job.device == "cpu" else {"peak_bytes": torch.cuda.max_memory_reserved()})))
