"""A Hugging Face model folder, which transformers and mlx-lm both load."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from homespun import hub
from homespun.errors import HomespunError
from homespun.files import write_json
from homespun.model.shape import read_rope
from homespun.runs.models import Model
from homespun.tensors import Array, write_tensors

SHARD = 5 * 10**9
MOST_ROUNDING = 0.25  # of the size of the adapters' change


def write_model_folder(model: Model, folder: Path, dtype: str) -> None:
    change = rounding = 0.0

    def fetch(name: str) -> Array:
        nonlocal change, rounding
        exact = model.merged(name)
        stored = exact.astype(dtype, copy=False)
        if dtype != "float32" and model.network.lora and name.removesuffix(".weight") in model.network.lora.modules:
            change += float(np.linalg.norm(exact - model.frozen(name))) ** 2
            rounding += float(np.linalg.norm(exact - stored)) ** 2
        return stored

    shards, size = [list[str]()], 0
    for name, spec in model.network.plain.items():
        if (size := size + spec.size * np.dtype(dtype).itemsize) > SHARD and shards[-1]:
            shards.append([])
            size = spec.size * np.dtype(dtype).itemsize
        shards[-1].append(name)
    files = [f"model-{number:05}-of-{len(shards):05}.safetensors" for number in range(1, len(shards) + 1)]
    for file, names in zip(files if len(files) > 1 else ["model.safetensors"], shards, strict=True):
        write_tensors(folder / file, names, fetch)
    if rounding > MOST_ROUNDING**2 * change:
        share = math.sqrt(rounding / change)
        raise HomespunError(
            f"{dtype} would round away {share:.0%} of the fine-tune. Use --dtype float32, or --format adapter."
        )
    if len(shards) > 1:
        homes = {name: file for file, names in zip(files, shards, strict=True) for name in names}
        total = model.network.parameters * np.dtype(dtype).itemsize
        write_json(folder / hub.INDEX, {"metadata": {"total_size": total}, "weight_map": homes})
    stops = sorted(model.stops)
    write_json(
        folder / "config.json",
        portable_config(model.config, dtype) | {"eos_token_id": stops if len(stops) > 1 else stops[0]},
    )
    write_json(folder / "generation_config.json", {"eos_token_id": stops, "pad_token_id": model.vocabulary.end})
    model.vocabulary.save(folder)


def portable_config(config: dict[str, Any], dtype: str) -> dict[str, Any]:
    """Transformers 5 renamed the keys for rotary positions and types. A reader ignores those it does not know."""
    theta, scaling = read_rope(config)
    kept = {key: value for key, value in config.items() if not key.startswith("quantization")}
    old = {"rope_theta": theta, "rope_scaling": scaling, "torch_dtype": dtype}
    return (
        kept | old | {"rope_parameters": (scaling or {"rope_type": "default"}) | {"rope_theta": theta}, "dtype": dtype}
    )
