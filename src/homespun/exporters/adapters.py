"""A run's LoRA adapters without their base, for peft or for mlx-lm."""

import logging
from dataclasses import replace
from pathlib import Path

import numpy as np

from homespun.exporters.folder import write_processor
from homespun.exporters.mlx_config import mlx_decoder_prefix
from homespun.loading.adapter_layouts import PEFT_PREFIX, mlx_pieces, peft_owner, peft_path, to_peft
from homespun.loading.adapters import CONFIG, MLX_FILE, PEFT_FILE
from homespun.loading.layouts import with_prefix
from homespun.loading.pretrained import Pretrained
from homespun.model.lora import LoraConfig
from homespun.model.spec import ModelSpec, layer_of
from homespun.storage.files import write_json
from homespun.storage.safetensors_io import Array, write_tensors

log = logging.getLogger(__name__)


def joined_spec(model: Pretrained) -> ModelSpec:
    """The run as one adapter on the first model of its lineage.

    A run that began from another LoRA run adds its own B @ A to that one's. Their sum is a single product, whose
    factors are theirs side by side, so its rank is the sum of their ranks.
    """
    *runs, _ = model.lineage
    if len(runs) == 1:
        return model.model_spec
    loras = [_lora_of(run) for run in runs]
    adapted = {module for lora in loras for module in lora.modules}
    modules = tuple(module for module in model.model_spec.linears if module in adapted)
    rank = sum(lora.rank for lora in loras)
    joined = LoraConfig(rank=rank, alpha=float(rank), dropout=loras[0].dropout, modules=modules)
    return replace(model.model_spec, lora=joined, quantized=runs[-1].model_spec.quantized)


def write_peft_adapter(model: Pretrained, folder: Path) -> None:
    model_spec = joined_spec(model)
    lora = model_spec.lora
    assert lora
    paths = {module: peft_path(module, model_spec) for module in lora.modules}
    parameters = [path for module, path in paths.items() if model_spec.linears[module].experts]
    our_names = {}
    for name in model_spec.trained:
        module, _, factor = name.partition(".lora_")
        owner = peft_owner(paths[module], parameters) if paths[module] in parameters else paths[module]
        our_names[f"{PEFT_PREFIX}{owner}.lora_{factor}"] = name

    def stored_factor(stored_name: str) -> Array:
        name = our_names[stored_name]
        return to_peft(name, joined_factor(model, name))

    write_tensors(folder / PEFT_FILE, list(our_names), stored_factor)

    linears = [model_spec.linears[module] for module in lora.modules]
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": model.lineage[-1].name,
        "r": lora.rank,
        "lora_alpha": lora.alpha,
        "lora_dropout": lora.dropout,
        "target_modules": [path for path in paths.values() if path not in parameters],
        "fan_in_fan_out": any(linear.flipped for linear in linears),
        "bias": "none",
        "inference_mode": True,
    }
    if parameters:  # peft has no dropout for these, and refuses an adapter that asks for it
        config |= {"target_parameters": parameters, "lora_dropout": 0.0}
    write_json(folder / CONFIG, config)
    if model.config["model_type"] in ("qwen3_5", "qwen3_5_moe"):
        log.warning(
            "For this adapter, load the base with AutoModelForImageTextToText. AutoModelForCausalLM gives its decoder "
            "alone, whose modules have other names."
        )
    write_processor(model, folder)


def write_mlx_adapter(model: Pretrained, folder: Path) -> None:
    model_spec = joined_spec(model)
    lora = model_spec.lora
    assert lora
    prefix = mlx_decoder_prefix(model.config)
    pieces = {
        with_prefix(piece.name, prefix): (name, piece)
        for name, spec in model_spec.trained.items()
        for piece in mlx_pieces(name, spec.dims, model_spec)
    }

    def stored_factor(stored_name: str) -> Array:
        name, piece = pieces[stored_name]
        factor = joined_factor(model, name)[piece.place]
        return factor.T if piece.transposed else factor

    write_tensors(folder / MLX_FILE, list(pieces), stored_factor)

    # mlx-lm adapts `keys` in each of the last `num_layers` layers. An adapter that the file lacks changes nothing.
    modules = {piece.name.rpartition(".")[0] for _, piece in pieces.values()}
    keys = {module.split(".", 3)[3] for module in modules}  # what follows "model.layers.N."
    first_layer = min(layer_of(module) for module in lora.modules)
    config = {
        "fine_tune_type": "lora",
        "model": model.lineage[-1].name,
        "num_layers": model_spec.config.num_layers - first_layer,
        "lora_parameters": {"rank": lora.rank, "scale": lora.scale, "dropout": lora.dropout, "keys": sorted(keys)},
    }
    write_json(folder / CONFIG, config)
    model.tokenizer.save(folder)


def joined_factor(model: Pretrained, name: str) -> Array:
    """An A or a B of `joined_spec`. Each run's scale goes into its B, and a run that left a module alone adds zeros."""
    *runs, _ = model.lineage
    if len(runs) == 1:
        return model.weights[name]
    module, _, _ = name.partition(".lora_")
    linear = model.model_spec.linears[module]
    is_a = name.endswith("lora_A.weight")
    factors: list[Array] = []
    for run in runs:
        lora = _lora_of(run)
        if module not in lora.modules:
            stack = (linear.experts,) if linear.experts else ()
            dims = (lora.rank, linear.inputs) if is_a else (linear.outputs, lora.rank)
            factors.append(np.zeros(stack + dims, np.float32))
        elif is_a:
            factors.append(run.weights[name])
        else:
            factors.append(lora.scale * run.weights[name])
    return np.concatenate(factors, axis=-2 if is_a else -1)


def _lora_of(run: Pretrained) -> LoraConfig:
    assert run.model_spec.lora
    return run.model_spec.lora
