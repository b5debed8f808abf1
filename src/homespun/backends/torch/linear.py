"""Linear layers whose matrices may be quantized, and which may have LoRA adapters."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from homespun.backends import fast_paths
from homespun.backends.torch import kernels
from homespun.backends.torch.arrays import to_device
from homespun.backends.torch.fused_linear import LinearMaps, NarrowedAdapters, fused_linear, matrix_product
from homespun.backends.torch.kernels import cpu_decode
from homespun.data.batching import Batch
from homespun.model.lora import LoraConfig, dropout_mask

# A module's tensors, by the last part of their names: weight and bias; scales and biases if it is quantized; lora_A,
# lora_B and noise if it has an adapter.
Module = dict[str, Tensor]
MATRIX_PARTS = ("weight", "scales", "biases")

FUSING_DEVICES = ("cpu", "cuda", "meta")  # the meta device stands in for CUDA


class LoraInputs(NamedTuple):
    """What the adapters need in one micro-batch, beside their weights."""

    scale: float = 0.0
    dropout: float = 0.0
    token_noise: Tensor | None = None  # (tokens,), from which the dropout masks follow. None turns dropout off
    narrowed: NarrowedAdapters | None = None  # if given, it is filled in the first pass and read in later ones


def lora_inputs(lora: LoraConfig | None, device: torch.device, training_batch: Batch | None = None) -> LoraInputs:
    """Dropout applies only to a batch that is trained on."""
    if lora is None:
        return LoraInputs()
    token_noise = None
    if training_batch is not None and lora.dropout:
        token_noise = to_device(training_batch.noise(), device)
    return LoraInputs(scale=lora.scale, dropout=lora.dropout, token_noise=token_noise)


def fuses(device: torch.device) -> bool:
    return device.type in FUSING_DEVICES and fast_paths.enabled("fused_linear")


def joined_name(names: Sequence[str]) -> str:
    """The key under which a layer has the frozen matrices of these modules as one, if they lie side by side."""
    return "+".join(names)


def linear(x: Tensor, module: Module, lora: LoraInputs) -> Tensor:
    """From (tokens, inputs) to (tokens, outputs), in the type of `x`."""
    if adapter := _adapter_for_cpu_kernel(x, module, lora):
        y = cpu_decode.linear(x, _matrix_parts(module), adapter)
        return y + module["bias"].to(x.dtype) if "bias" in module else y
    if fuses(x.device):
        frozen = [] if module["weight"].requires_grad else _matrix_parts(module)
        if lora.token_noise is None:
            return _one_product(x, [module], frozen, lora)
        without_adapter = {part: tensor for part, tensor in module.items() if not part.startswith("lora_")}
        y = _one_product(x, [without_adapter], frozen, lora)
    else:
        y = matrix_product(x, _matrix_parts(module))
        if "bias" in module:
            y = y + module["bias"].to(x.dtype)
    return add_adapter(y, x, module, lora)


def linears(x: Tensor, layer: Mapping[str, Module], names: Sequence[str], lora: LoraInputs) -> list[Tensor]:
    """`linear` for each of several modules that read the same input. The results may be views of one tensor."""
    if not can_join(x, layer, names, lora):
        return [linear(x, layer[name], lora) for name in names]
    widths = [layer[name]["weight"].shape[0] for name in names]
    return list(joined_linear(x, layer, names, lora).split(widths, 1))


def can_join(x: Tensor, layer: Mapping[str, Module], names: Sequence[str], lora: LoraInputs) -> bool:
    """Whether `joined_linear` can compute these modules."""
    if len(names) == 1:  # its joined name is its own, under which a trained matrix would pass for a frozen one
        return False
    modules = [layer[name] for name in names]
    if _adapter_for_cpu_kernel(x, modules[0], lora):  # one call computes a module with its adapter
        return False
    have_same_parts = all(set(module) == set(modules[0]) for module in modules)
    has_dropout = lora.token_noise is not None and "lora_A" in modules[0]  # each adapter has an input of its own
    # Trained matrices are joined by the copy that narrows them. Without that, joining would cost a copy.
    are_narrowed = all(module["weight"].requires_grad and module["weight"].dtype != x.dtype for module in modules)
    return have_same_parts and not has_dropout and (joined_name(names) in layer or are_narrowed) and fuses(x.device)


def joined_linear(x: Tensor, layer: Mapping[str, Module], names: Sequence[str], lora: LoraInputs) -> Tensor:
    """The outputs of these modules side by side, from one product."""
    frozen = _matrix_parts(layer.get(joined_name(names), {}))
    return _one_product(x, [layer[name] for name in names], frozen, lora)


def add_adapter(y: Tensor, x: Tensor, module: Module, lora: LoraInputs) -> Tensor:
    """`y + scale * dropout(x) @ A.T @ B.T`, if the module has an adapter."""
    if "lora_A" not in module:
        return y
    scale = lora.scale
    if lora.token_noise is not None:
        x = x * dropout_mask(lora.token_noise, module["noise"], lora.dropout)
        scale = scale / (1 - lora.dropout)
    low_rank = x @ module["lora_A"].to(x.dtype).T
    return torch.addmm(y, low_rank, module["lora_B"].to(x.dtype).T, alpha=scale)


def _adapter_for_cpu_kernel(x: Tensor, module: Module, lora: LoraInputs) -> cpu_decode.Adapter | None:
    """The module's adapter, if generation can add it within the matrix's product."""
    if "lora_A" not in module or not kernels.decodes_on_cpu(x, _matrix_parts(module)):
        return None
    adapter = cpu_decode.Adapter(module["lora_A"], module["lora_B"], lora.scale)
    return adapter if cpu_decode.adapts(adapter) else None


def _one_product(x: Tensor, modules: list[Module], frozen: list[Tensor], lora: LoraInputs) -> Tensor:
    """The modules have the same parts. `frozen` is their one matrix, and is empty if their matrices are trained."""
    maps = LinearMaps(
        frozen=frozen,
        weights=[] if frozen else _all_of("weight", modules),
        lora_A=_all_of("lora_A", modules),
        lora_B=_all_of("lora_B", modules),
        lora_scale=lora.scale,
    )
    y = _product_to_compile(x, maps) if torch.compiler.is_compiling() else fused_linear(x, maps, lora.narrowed)
    if biases := _all_of("bias", modules):
        y += torch.cat(biases).to(x.dtype)
    return y


def _product_to_compile(x: Tensor, maps: LinearMaps) -> Tensor:
    """`fused_linear` in plain operators. The compiler merges each cast with its concatenation."""
    y = matrix_product(x, maps.frozen or [torch.cat([weight.to(x.dtype) for weight in maps.weights])])
    if not maps.lora_A:
        return y
    a = torch.cat(maps.lora_A).to(x.dtype)
    b = torch.block_diag(*maps.lora_B).to(x.dtype)
    return torch.addmm(y, x @ a.T, b.T, alpha=maps.lora_scale)


def _matrix_parts(module: Module) -> list[Tensor]:
    return [module[part] for part in MATRIX_PARTS if part in module]


def _all_of(part: str, modules: list[Module]) -> list[Tensor]:
    return [module[part] for module in modules if part in module]
