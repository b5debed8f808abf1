"""Pretraining mlx-lm's Llama with mlx-lm's trainer and AdamW."""

import json
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from homespun.hardware.devices import import_mlx

mx = import_mlx()  # with OpenBLAS, as Homespun has it

from mlx.optimizers import AdamW  # noqa: E402
from mlx_lm.models.llama import Model, ModelArgs  # noqa: E402
from mlx_lm.tuner.callbacks import TrainingCallback  # noqa: E402
from mlx_lm.tuner.trainer import TrainingArgs, train  # noqa: E402

job = SimpleNamespace(**json.loads(sys.argv[1]))
batches, marks = np.load(job.batches), [time.perf_counter()]
each_step = batches.shape[1] // job.micro_batch


class Clock(TrainingCallback):
    def on_train_loss_report(self, info):
        marks.append(time.perf_counter())


def passes(**options):
    """The rows as they are: its own batching would pad them."""
    for rows in batches.reshape(-1, job.micro_batch, batches.shape[2]):
        yield mx.array(rows), mx.array([(0, rows.shape[1])] * len(rows))


with tempfile.TemporaryDirectory() as folder:
    options = {"batch_size": job.micro_batch, "iters": len(batches) * each_step, "grad_accumulation_steps": each_step}
    options |= {
        "steps_per_report": each_step,
        "adapter_file": Path(folder, "weights.safetensors"),
        "steps_per_save": 10**9,
    }
    model = Model(ModelArgs.from_dict(job.config))
    model.set_dtype(getattr(mx, job.precision))
    train(model, AdamW(1e-3), [], None, TrainingArgs(**options), iterate_batches=passes, training_callback=Clock())
result = {"seconds": np.diff(marks).tolist(), "tokens": [batch.size for batch in batches]}
print(json.dumps(result | ({"peak_bytes": mx.get_peak_memory()} if mx.default_device() == mx.gpu else {})))
