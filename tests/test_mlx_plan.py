"""The planned memory of a step on MLX's CPU back end, against what MLX holds."""

import numpy as np
import pytest
from support import engine_for, mlx_peak_growth, reference_model

from homespun.backends.workload import Workload
from homespun.data.batching import Batch, Example
from homespun.hardware.devices import find_device
from homespun.optim.rules import Optimizer
from homespun.planning.memory import memory_parts

pytestmark = pytest.mark.mlx

ADAMW = Optimizer("adamw", weight_decay=0.0, beta1=0.9, beta2=0.95)


@pytest.mark.parametrize(
    ("vocab_size", "seq_len", "loss_chunk"),
    [
        pytest.param(8192, 256, 256, id="one chunk of logits"),
        pytest.param(8192, 512, 256, id="two chunks of logits"),
        pytest.param(64, 1024, 1024, id="causal masks"),
    ],
)
def test_the_plan_covers_the_passes(vocab_size, seq_len, loss_chunk):
    model = reference_model(vocab_size=vocab_size, num_attention_heads=1, num_key_value_heads=1)
    engine = engine_for(model, "mlx:cpu", ADAMW, precision="float32", micro_batch=1, loss_chunk=loss_chunk)
    tokens = np.random.default_rng(0).integers(vocab_size, size=seq_len + 1)

    def passes():
        engine.forward_backward(Batch.of([Example(inputs=tokens[:-1], targets=tokens[1:])]), 1.0)

    workload = Workload(engine.model_spec, ADAMW, seq_len=seq_len, batch_size=1)
    parts = memory_parts(workload, find_device("mlx:cpu"), engine.execution)
    planned = sum(parts[name] for name in ("gradients", "activations", "attention", "loss"))
    assert max(mlx_peak_growth(passes) for _ in range(3)) < 1.1 * planned
