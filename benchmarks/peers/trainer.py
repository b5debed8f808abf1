"""Pretraining with transformers' Trainer for a set time: AdamW, with warm-up and a cosine that follow the clock."""

import json
import math
import sys
import tempfile
import time
from types import SimpleNamespace

import numpy as np
import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainerCallback, TrainingArguments

job = SimpleNamespace(**json.loads(sys.argv[1]))
rows = torch.from_numpy(np.load(job.rows)).long()
marks = []


def done():
    """Its clock starts after the first step, so compiling costs it nothing."""
    return (time.perf_counter() - marks[1]) / job.seconds if len(marks) > 1 else 0.0


def rate(step):
    return min(done() / 0.05, (1 + math.cos(math.pi * min(max(done() - 0.05, 0) / 0.95, 1))) / 2)


class Clock(TrainerCallback):
    def on_train_begin(self, *arguments, **options):
        marks.append(time.perf_counter())

    def on_step_end(self, args, state, control, **options):
        marks.append(time.perf_counter())
        control.should_training_stop = done() >= 1


torch.manual_seed(0)
model = LlamaForCausalLM(LlamaConfig(**job.config, use_cache=False, attn_implementation="sdpa")).to(job.device)
matrices, vectors = ([each for each in model.parameters() if (each.ndim > 1) == kind] for kind in (True, False))
groups = [{"params": matrices, "weight_decay": 0.1}, {"params": vectors, "weight_decay": 0.0}]
optimizer = torch.optim.AdamW(groups, lr=job.lr, betas=(0.9, 0.95), fused=True)
with tempfile.TemporaryDirectory() as folder:
    micro_batch = min(job.micro_batch, job.batch_size)
    options = {"per_device_train_batch_size": micro_batch, "gradient_accumulation_steps": job.batch_size // micro_batch}
    options |= {"max_steps": 10**9, "torch_compile": job.compile, "bf16": job.precision == "bfloat16"}
    options |= {"use_cpu": job.device == "cpu", "save_strategy": "no", "logging_strategy": "no", "report_to": "none"}
    Trainer(
        model,
        TrainingArguments(folder, disable_tqdm=True, dataloader_drop_last=True, **options),
        train_dataset=[{"input_ids": row, "labels": row} for row in rows],
        optimizers=(optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, rate)),
        callbacks=[Clock()],
    ).train()
model.save_pretrained(job.out)
print(json.dumps({"seconds": np.diff(marks).tolist(), "tokens": [job.batch_size * rows.shape[1]] * (len(marks) - 1)}))
