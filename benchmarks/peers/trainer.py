"""Pretraining with transformers' Trainer: AdamW, warmup and a cosine, over a number of `steps` or of `seconds`."""

import json
import math
import sys
import tempfile
import time
from types import SimpleNamespace

import numpy as np
import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainerCallback, TrainingArguments

UNTIMED_STEPS = 2  # the clock starts after these, so compiling costs the Trainer nothing
WARMUP = 0.05

job = SimpleNamespace(**{"steps": None, "out": None} | json.loads(sys.argv[1]))
rows = torch.from_numpy(np.load(job.rows)).long()
marks = []  # the start of training, and the end of each step


def progress(step):
    """The share of the run that is over after this many steps."""
    if job.steps:
        return step / job.steps
    return (time.perf_counter() - marks[UNTIMED_STEPS]) / job.seconds if step > UNTIMED_STEPS else 0.0


def rate(step):
    done = min(progress(step), 1)
    if done < WARMUP:
        return done / WARMUP
    return (1 + math.cos(math.pi * (done - WARMUP) / (1 - WARMUP))) / 2


class Clock(TrainerCallback):
    def on_train_begin(self, *arguments, **options):
        marks.append(time.perf_counter())

    def on_step_end(self, args, state, control, **options):
        marks.append(time.perf_counter())
        control.should_training_stop = progress(state.global_step) >= 1


torch.manual_seed(0)
model = LlamaForCausalLM(LlamaConfig(**job.config, use_cache=False, attn_implementation="sdpa")).to(job.device)
matrices, vectors = ([each for each in model.parameters() if (each.ndim > 1) == kind] for kind in (True, False))
groups = [{"params": matrices, "weight_decay": 0.1}, {"params": vectors, "weight_decay": 0.0}]
optimizer = torch.optim.AdamW(groups, lr=job.lr, betas=(0.9, 0.95), fused=True)
with tempfile.TemporaryDirectory() as folder:
    passes = job.batch_size // job.micro_batch
    options = {"per_device_train_batch_size": job.micro_batch, "gradient_accumulation_steps": passes}
    options |= {"max_steps": 10**9, "torch_compile": job.compile, "bf16": job.precision == "bfloat16"}
    options |= {"use_cpu": job.device == "cpu", "save_strategy": "no", "logging_strategy": "no", "report_to": "none"}
    Trainer(
        model,
        TrainingArguments(folder, disable_tqdm=True, dataloader_drop_last=True, **options),
        train_dataset=[{"input_ids": row, "labels": row} for row in rows],
        optimizers=(optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, rate)),
        callbacks=[Clock()],
    ).train()
if job.out:
    model.save_pretrained(job.out)
seconds = np.diff(marks).tolist()
tokens = [job.batch_size * rows.shape[1]] * len(seconds)
print(json.dumps({"seconds": seconds, "tokens": tokens, "untimed_steps": UNTIMED_STEPS}))
