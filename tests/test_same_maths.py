"""Where and how a run is computed changes it by rounding at most."""

import os

import numpy as np
import pytest
from support import CPUS, DEVICES, GPUS, HEADS_OF_64, TINY, checkpoint, column, flags, start, train


def gap(first, second):
    return max(np.abs(np.subtract(column(first, key), column(second, key))).max() for key in ("loss", "val_loss"))


@pytest.mark.parametrize("device", ["mlx:cpu", *GPUS])
@pytest.mark.parametrize(("optimizer", "lr", "tolerance"), [("adamw", 3e-3, 1e-3), ("muon", 8e-3, 1e-2)])
def test_back_ends_agree(device, optimizer, lr, tolerance):
    train("torch", steps=20, optimizer=optimizer, lr=lr)
    train("other", steps=20, optimizer=optimizer, lr=lr, device=device, precision="float32")
    assert gap("torch", "other") < tolerance
    assert column("other")[-1] < column("other")[0] - 0.5


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("change", [{"micro_batch": 1}, {"micro_batch": 3}, {"recompute": "on"}], ids=str)
def test_micro_batches_and_checkpointing_do_not_change_the_result(device, change):
    train("whole", device=device, precision="float32", micro_batch=4)
    train("other", device=device, precision="float32", **change)
    assert gap("whole", "other") < 1e-5
    np.testing.assert_allclose(column("whole", "grad_norm"), column("other", "grad_norm"), rtol=1e-4)
    assert checkpoint("whole").state.execution != checkpoint("other").state.execution


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_compiled_equals_eager(device):
    train("eager", device=device, precision="float32", compile="off", layers=1)
    train("compiled", device=device, precision="float32", compile="on", layers=1)
    assert checkpoint("compiled").state.execution["compile"]
    assert gap("eager", "compiled") < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("device", CPUS)
def test_trains_without_a_compiler(device, tmp_path):
    train("normal", device=device)
    bare = os.environ | {
        "PATH": str(tmp_path),
        "CXX": "absent-compiler",
        "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "c"),
    }
    process = start("train", *flags(**TINY | {"name": "bare", "device": device, "compile": "on"}), env=bare)
    errors = process.communicate()[1]
    assert errors.count(".compile, as the self-test") == 1
    assert ", compiled" not in errors
    assert process.returncode == 0
    assert gap("normal", "bare") < 1e-4


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_half_precision_follows_float32(device, precision):
    train("full", **HEADS_OF_64, precision="float32")
    train("half", **HEADS_OF_64, device=device, precision=precision)
    assert 0 < gap("full", "half") < 2e-2


@pytest.mark.parametrize("device", DEVICES)
def test_float16_overflow_redoes_the_step_with_a_lower_scale(device, monkeypatch):
    from homespun.runs.state import TrainState

    train("full")
    monkeypatch.setattr("homespun.training.startup.new_state", lambda config: TrainState(loss_scale=2.0**30))
    train("half", device=device, precision="float16")
    state = checkpoint("half").state
    assert 2**10 < state.loss_scale < 2**30
    assert state.updates == state.step
    assert gap("full", "half") < 2e-2
    np.testing.assert_allclose(column("full", "grad_norm"), column("half", "grad_norm"), rtol=0.05)


@pytest.mark.cuda
def test_a_cuda_step_waits_for_the_gpu_only_to_read_its_metrics():
    import torch
    from support import engine_for, reference_model

    from homespun.data.batching import Batch, Example
    from homespun.optim.rules import Optimizer, Rates

    engine = engine_for(reference_model(), "cuda:0", Optimizer("muon", 0.1, 0.9, 0.95), precision="float16")
    row = np.arange(65, dtype=np.int32)
    torch.cuda.set_sync_debug_mode("error")
    try:
        engine.forward_backward(Batch.of([Example(row[:-1], row[1:])]), 1.0)
        with pytest.raises(RuntimeError, match="synchroniz"):
            engine.loss_and_grad_norm()
        engine.optimizer_step(Rates(1e-3, 1.0, 1))
        engine.zero_grad()
    finally:
        torch.cuda.set_sync_debug_mode("default")
