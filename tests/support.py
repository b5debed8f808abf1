import contextlib
import copy
import gc
import json
import random
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pytest

import homespun
from homespun.hardware.devices import import_mlx, installed
from homespun.runs.folder import RunFolder

CPUS = ["cpu", "mlx:cpu"]
QUICK = "mlx:cpu" if installed("mlx") else "cpu"  # for processes of their own: MLX imports in a tenth of the time
posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals, terminals or limits")
GPUS = [
    pytest.param("cuda:0", marks=pytest.mark.cuda),
    pytest.param("mlx", marks=pytest.mark.metal),
    pytest.param("mps", marks=pytest.mark.metal),
]
DEVICES = CPUS + GPUS
TINY = {
    "data": "corpus.jsonl",
    "layers": 2,
    "width": 32,
    "mlp_width": 64,
    "heads": 4,
    "kv_heads": 2,
    "vocab_size": 300,
    "seq_len": 32,
    "batch_size": 4,
    "steps": 6,
    "device": "cpu",
}
HEADS_OF_64 = {"width": 128, "heads": 2, "kv_heads": 1}  # Metal has no fused attention for smaller heads
WITHOUT_PICTURE = """
import homespun.cli.app, homespun.training.launch
homespun.training.launch.draw_runs = lambda folders, path: None
homespun.cli.app.main()
"""


_built = {}


def built_once(key, build, folders):
    """Run `build` once for each key, in a folder of its own with corpus.jsonl. Each call then gets its own copy of the
    result, and of the `folders` that it wrote, which map their names to where they should go."""
    key = repr(key)
    if key not in _built:
        home = tempfile.TemporaryDirectory()
        shutil.copy("corpus.jsonl", home.name)
        with contextlib.chdir(home.name):
            _built[key] = home, build()
    home, result = _built[key]
    for name, target in folders.items():
        shutil.copytree(Path(home.name, name), target, dirs_exist_ok=True, copy_function=shutil.copy)
    return copy.deepcopy(result)


def write_rows(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return str(path)


def write_corpus(path, seed=0, documents=60):
    rng = random.Random(seed)
    parts = [
        ("The weaver", "A spinner", "Our dyer"),
        ("cards", "spins", "folds"),
        ("wool.", "flax.", "soft café silk."),
    ]
    texts = (" ".join(rng.choice(part) for _ in range(rng.randint(2, 12)) for part in parts) for _ in range(documents))
    return write_rows(path, ({"text": text} for text in texts))


def train(name="run", **settings):
    return homespun.train(**TINY | {"name": name} | settings)


def flags(**settings):
    switches = ["--" + key.replace("_", "-") for key, value in settings.items() if value is True]
    settings = {key: value for key, value in settings.items() if value is not True}
    return switches + [
        str(part)
        for key, value in settings.items()
        if value is not None
        for part in ("--" + key.replace("_", "-"), value)
    ]


def metrics(name="run", key="loss"):
    rows = [json.loads(line) for line in Path("runs", name, "metrics.jsonl").read_text().splitlines()]
    return [row for row in rows if key in row]


def column(name="run", key="loss"):
    return [row[key] for row in metrics(name, key)]


def checkpoint(name="run"):
    return RunFolder.named(name).checkpoints.last()


def tensors(name="run"):
    return dict(checkpoint(name).tensors("model.safetensors", "optimizer.safetensors"))


def assert_same_run(first, second):
    for key in ("loss", "lr", "grad_norm", "val_loss"):
        assert column(first, key) == column(second, key)
    assert column(first, "step") == column(second, "step")
    np.testing.assert_equal(tensors(first), tensors(second))


def start(*arguments, picture=True, **options):
    """Start a command in a process of its own. Without the `picture`, which is loss.png, a run ends a second sooner."""
    program = ["-m", "homespun"] if picture else ["-c", WITHOUT_PICTURE]
    command = [sys.executable, *program, *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options)


def wait_for_step(process, step, name="run"):
    path, deadline = Path("runs", name, "metrics.jsonl"), time.monotonic() + 120
    while not (path.exists() and f'"step": {step},' in path.read_text()):
        assert process.poll() is None, process.communicate()[1]
        assert time.monotonic() < deadline
        time.sleep(0.01)


def interrupt(step, run=train, **settings):
    """Train, and press Ctrl-C once `step` has been logged."""
    import signal

    from homespun.runs.metrics import MetricsLog

    write = MetricsLog.write

    def write_then_signal(self, record):
        write(self, record)
        if record["step"] == step and "loss" in record:
            signal.raise_signal(signal.SIGINT)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(MetricsLog, "write", write_then_signal)
        run(**settings)


def reference_model(family="llama", **changes):
    """A tiny random transformers model in which every tensor matters, norms and biases too."""
    import torch
    import transformers

    shape = {"vocab_size": 300, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
    shape |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 512}
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **shape | changes))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.normal_(1.0 if "norm" in name else 0.0, 0.15)
    return model.eval()


def engine_for(model, device, optimizer=None, **execution):
    from homespun.backends.engine import ExecutionConfig, open_engine
    from homespun.hardware.devices import find_device
    from homespun.model.config import read_model_config
    from homespun.model.spec import ModelSpec
    from homespun.planning.memory import requires_blockwise

    model_spec = ModelSpec(read_model_config(model.config.to_dict()))
    if requires_blockwise(model_spec.config, find_device(device), seq_len=512):
        execution["attention"] = "blockwise"
    engine = open_engine(find_device(device), model_spec, ExecutionConfig(**execution), optimizer)
    state = model.state_dict()
    engine.load_tensors((name, state[name].numpy().copy()) for name in model_spec.tensors)
    return engine


def gradients_of(engine):
    if hasattr(engine, "updater"):
        return {name: grad.cpu().numpy().copy() for name, grad in engine.updater.grads.items()}
    return {name: engine.get_tensor(f"{name}:grad").copy() for name in engine.model_spec.trained}


def mlx_peak_growth(action):
    """The most bytes that MLX holds during the action, beyond those that it held before.

    MLX allocates ahead of its worker thread, so a reading is lower when that thread happens to keep up. A peak that
    serves as a bound must be the largest of several.
    """
    mx = import_mlx()
    mx.synchronize()
    gc.collect()  # or earlier tests' arrays could be freed meanwhile, which would lower the peak
    before = mx.get_active_memory()
    mx.reset_peak_memory()
    action()
    mx.synchronize()
    return mx.get_peak_memory() - before
