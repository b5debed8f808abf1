"""LoRA with `mlx_lm.lora`, on answers only."""

import json
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

from homespun.machine.devices import import_mlx

mx = import_mlx()  # with OpenBLAS, as Homespun has it

from mlx_lm import load, lora  # noqa: E402
from mlx_lm.tuner.callbacks import TrainingCallback  # noqa: E402
from mlx_lm.tuner.datasets import ChatDataset  # noqa: E402

job = SimpleNamespace(**json.loads(sys.argv[1]))
marks = []


class Clock(TrainingCallback):
    def on_train_loss_report(self, info):
        marks.append(time.perf_counter())


model, tokenizer = load(job.model)
if mx.default_device() == mx.cpu:
    model.set_dtype(mx.float32)  # only float32 reaches the BLAS
rows = [json.loads(line) for line in Path(job.data).read_text(encoding="utf-8").splitlines()]
data = ChatDataset(rows, tokenizer, mask_prompt=True)
with tempfile.TemporaryDirectory() as folder:
    options = {"num_layers": -1, "batch_size": job.micro_batch, "grad_accumulation_steps": 8 // job.micro_batch}
    options |= {"iters": len(rows) // job.micro_batch, "steps_per_report": 1, "max_seq_length": job.seq_len}
    options |= {"adapter_path": folder, "lora_parameters": {"rank": 8, "scale": 2.0, "dropout": 0.0}}
    start = time.perf_counter()
    lora.train_model(SimpleNamespace(**lora.CONFIG_DEFAULTS | options), model, data, [], Clock())
# It compiles for each new length throughout, so the whole epoch is one measurement.
total = sum(min(len(data.process(row)[0]), job.seq_len) for row in rows)
print(json.dumps({"tokens": [0, total], "seconds": [marks[0] - start, marks[-1] - start]}))
