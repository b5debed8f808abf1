"""What dpo.py and grpo.py share: the job, the model with its adapters, and a clock for each step."""

import json
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, TrainerCallback

job = SimpleNamespace(**json.loads(sys.argv[1]))
QUIET = {"use_cpu": job.device == "cpu", "save_strategy": "no", "report_to": "none", "disable_tqdm": True}


def now():
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return getattr(time, job.clock)()


class Steps(TrainerCallback):
    def __init__(self):
        self.tokens, self.seconds = [], []

    def on_step_begin(self, *arguments, **options):
        self.tokens.append(0)
        self.seconds.append(-now())

    def on_step_end(self, *arguments, **options):
        self.seconds[-1] += now()

    def report(self, before=0.0):
        """`before` is the time of any work before step 1."""
        result = {"tokens": self.tokens, "seconds": [before + self.seconds[0], *self.seconds[1:]], "untimed_steps": 0}
        print(json.dumps(result | ({} if job.device == "cpu" else {"peak_bytes": torch.cuda.max_memory_reserved()})))


def trainer_arguments(steps):
    rows = [json.loads(line) for line in Path(job.data).read_text(encoding="utf-8").splitlines()]
    return {
        "model": AutoModelForCausalLM.from_pretrained(job.model, dtype=getattr(torch, job.dtype)),
        "train_dataset": Dataset.from_list(rows),
        "peft_config": LoraConfig(r=8, lora_alpha=16, task_type="CAUSAL_LM", target_modules="all-linear"),
        "callbacks": [steps],
    }
