"""A Hugging Face model folder, which transformers and mlx-lm both load."""

from pathlib import Path
from typing import Any

from homespun.files import write_json
from homespun.model.shape import read_rope
from homespun.runs.models import Model
from homespun.tensors import write_tensors


def write_model_folder(model: Model, folder: Path) -> None:
    write_tensors(folder / "model.safetensors", list(model.network.tensors), model.weights.__getitem__)
    write_json(folder / "config.json", portable_config(model.config, "float32"))
    write_json(
        folder / "generation_config.json", {"eos_token_id": sorted(model.stops), "pad_token_id": model.vocabulary.end}
    )
    model.vocabulary.save(folder)


def portable_config(config: dict[str, Any], dtype: str) -> dict[str, Any]:
    """Transformers 5 renamed the keys for rotary positions and types. A reader ignores those it does not know."""
    theta, scaling = read_rope(config)
    old = {"rope_theta": theta, "rope_scaling": scaling, "torch_dtype": dtype}
    return (
        config
        | old
        | {"rope_parameters": (scaling or {"rope_type": "default"}) | {"rope_theta": theta}, "dtype": dtype}
    )
