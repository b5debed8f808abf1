"""A transformers model that computes with an engine's tensors, adapters and quantized matrices."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from homespun.backends.torch.hf_attention import choose_kernels_for
from homespun.backends.torch.hf_build import meta_model
from homespun.backends.torch.hf_inspect import locate_tensors, unique_parameters
from homespun.backends.torch.linear import Module, add_adapter, linear, lora_inputs
from homespun.model.hf_info import HfModelInfo
from homespun.model.spec import ModelSpec

# The keys of a Module, and how each of those tensors' names ends.
PART_SUFFIXES = {
    "weight": "weight",
    "bias": "bias",
    "scales": "scales",
    "biases": "biases",
    "lora_A": "lora_A.weight",
    "lora_B": "lora_B.weight",
    "noise": "noise",
}


class HfModel:
    """Serves both a whole language model and a vision tower. `info` says which tensors and linear layers to bind."""

    def __init__(
        self,
        model_spec: ModelSpec,
        info: HfModelInfo,
        tensors: dict[str, Tensor],
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        """Those of `tensors` that transformers keeps joined in one parameter are replaced by views of it."""
        self.module = meta_model(model_spec.config.hf_config)
        choose_kernels_for(self.module)
        self.device = device
        self.dtype = dtype
        # transformers calls our code with no way to pass these, so they are set before a forward pass.
        self.lora = lora_inputs(model_spec.lora, device)
        self.checkpointed = range(0)

        for submodule in self.module.modules():
            for name, buffer in submodule._buffers.items():
                if buffer is not None:
                    submodule._buffers[name] = buffer.to(device)
        quantized = {f"{module}.weight" for module in model_spec.quantized}
        self._bind_parameters(info.tensors.keys() - quantized, tensors)
        self._replace_linears(info, tensors)

    def autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32, cache_enabled=False)

    def allow_checkpointing(self, layers: nn.ModuleList) -> None:
        """From now on, those of these layers whose index is in `checkpointed` keep only their input."""

        def run(index: int, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            if index in self.checkpointed and torch.is_grad_enabled():
                return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False, preserve_rng_state=False)
            return forward(*args, **kwargs)

        for index, layer in enumerate(layers):
            layer.forward = partial(run, index, layer.forward)

    def _bind_parameters(self, names: set[str], tensors: dict[str, Tensor]) -> None:
        offsets_by_parameter: dict[str, dict[str, int]] = {}
        for name, location in locate_tensors(self.module).items():
            if name in names:
                offsets_by_parameter.setdefault(location.parameter, {})[name] = location.offset

        placeholders = unique_parameters(self.module)
        replacements: dict[int, Tensor] = {}  # by identity, so that a tied head gets the embedding
        for parameter, offsets in offsets_by_parameter.items():
            placeholder = placeholders[parameter]
            tensor = tensors[next(iter(offsets))]
            if tensor.shape != placeholder.shape:
                tensor = _join(placeholder.shape, offsets, tensors)
            # transformers trains neither a buffer nor a parameter that it has frozen.
            replacements[id(placeholder)] = tensor if placeholder.requires_grad else tensor.detach()

        for submodule in self.module.modules():
            for slots in (submodule._parameters, submodule._buffers):
                for name, placeholder in slots.items():
                    slots[name] = replacements.get(id(placeholder), placeholder)

    def _replace_linears(self, info: HfModelInfo, tensors: dict[str, Tensor]) -> None:
        for module, spec in info.linears.items():
            names = {part: f"{module}.{suffix}" for part, suffix in PART_SUFFIXES.items()}
            parts = {part: tensors[name] for part, name in names.items() if name in tensors}
            submodule = self.module.get_submodule(spec.path)
            # A matrix that is stored transposed, as in GPT-2, stays with its own module. We add only the adapter.
            base_forward = submodule.forward if spec.flipped else None
            submodule.forward = partial(self._linear, parts, base_forward)
            if not spec.flipped and ("lora_A" in parts or "scales" in parts):
                _compute_weight_when_read(submodule, partial(self._whole_matrix, parts, spec.inputs))

    def _whole_matrix(self, parts: Module, inputs: int) -> Tensor:
        """Dequantized, and with its adapter added. No dropout can apply to that."""
        identity = torch.eye(inputs, device=self.device, dtype=self.dtype)
        without_bias = {part: tensor for part, tensor in parts.items() if part != "bias"}
        return linear(identity, without_bias, self.lora._replace(token_noise=None)).T

    def _linear(self, parts: Module, base_forward: Callable[[Tensor], Tensor] | None, x: Tensor) -> Tensor:
        rows = x.flatten(0, -2).to(self.dtype)
        lora = self.lora
        if lora.token_noise is not None and len(lora.token_noise) != len(rows):
            lora = lora._replace(token_noise=None)  # an expert sees only some of the tokens, and we cannot tell which
        y = add_adapter(base_forward(rows), rows, parts, lora) if base_forward else linear(rows, parts, lora)
        return y.unflatten(0, x.shape[:-1])


def _compute_weight_when_read(module: nn.Module, compute: Callable[[], Tensor]) -> None:
    """Some models read a linear layer's `weight` and never call it, as Mamba's do with `dt_proj`."""
    original = type(module)
    module.__class__ = type(original.__name__, (original,), {"weight": property(lambda _: compute())})


def _join(dims: torch.Size, offsets: Mapping[str, int], tensors: dict[str, Tensor]) -> Tensor:
    """One parameter for several tensors, such as a mixture's experts. Its gradient is handed on to theirs."""
    first = tensors[next(iter(offsets))]
    storage = first.untyped_storage()
    is_joined_already = storage.nbytes() == dims.numel() * first.itemsize and all(
        tensors[name].untyped_storage() is storage and tensors[name].storage_offset() == offset
        for name, offset in offsets.items()
    )
    if is_joined_already and not first.requires_grad:  # by an engine whose tensors these share
        return first.as_strided((dims.numel(),), (1,), 0).view(dims)

    joined = first.new_empty(dims)
    grads = {name: tensors[name].grad for name in offsets}

    def piece_of(whole: Tensor, name: str) -> Tensor:
        start = offsets[name]
        end = start + tensors[name].numel()
        return whole.detach().reshape(-1)[start:end].view(tensors[name].shape)

    def hand_on_gradient(parameter: Tensor) -> None:
        for name, grad in grads.items():
            assert grad is not None and parameter.grad is not None
            grad += piece_of(parameter.grad, name)
        parameter.grad = None

    for name in offsets:
        tensors[name] = piece_of(joined, name).copy_(tensors[name].detach())
    if first.requires_grad:
        joined.requires_grad_().register_post_accumulate_grad_hook(hand_on_gradient)
    return joined
