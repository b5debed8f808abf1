"""A language model whose architecture transformers defines. The tensors, the loss and the optimizer are still ours."""

import sys
from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from homespun.backends.engine import ExecutionConfig
from homespun.backends.torch.arrays import to_device, to_numpy
from homespun.backends.torch.checkpointing import backward
from homespun.backends.torch.hf_inspect import find_layers
from homespun.backends.torch.hf_model import HfModel
from homespun.backends.torch.linear import lora_inputs
from homespun.backends.torch.loss import Head
from homespun.backends.torch.model import LayerCallback, ModelOutput
from homespun.data.batching import Batch, ImageRef
from homespun.errors import InputError
from homespun.model.hf_info import PROBES, logit_rule
from homespun.model.spec import ModelSpec
from homespun.storage.safetensors_io import Array

SAME_START = np.array([[5, 6, 7, 8], [5, 9, 10, 11]])  # a causal model computes the same for both first tokens


class HfCausalLM:
    """The Model protocol.

    transformers' head is replaced by a function that keeps the hidden states, so the whole logits never exist. It
    returns PROBES in their place, and what the model then does to those shows how it scales and caps its logits.
    """

    def __init__(
        self, model_spec: ModelSpec, tensors: dict[str, Tensor], device: torch.device, dtype: torch.dtype
    ) -> None:
        assert model_spec.config.library
        self.model_spec = model_spec
        self.device = device
        self.dtype = dtype
        self.hf = HfModel(model_spec, model_spec.config.library, tensors, device, dtype)
        _, self.layers = find_layers(self.hf.module, model_spec.config.num_layers)
        self.hf.allow_checkpointing(self.layers)
        # The residual stream stays in float32, as in our decoder, even if the table is frozen in a narrower type.
        self.hf.module.get_input_embeddings().register_forward_hook(lambda module, inputs, rows: rows.float())
        self.hf.module.get_output_embeddings().forward = self._keep_hidden
        if hasattr(self.hf.module.config, "max_inference_chunksize"):  # xLSTM has no gradients for a longer row
            self.hf.module.config.max_inference_chunksize = sys.maxsize
        self.kept_hidden: Tensor | None = None
        self.scale_and_cap: tuple[float, float | None] | None = None
        self.rounding = 1e-3 if dtype == torch.float32 else 0.05  # by which equal hidden states may differ
        self.decodes_in_batches: bool | None = None  # hf_sequences.py finds that out
        self._try_out()

    def forward(
        self, batch: Batch, positions: Tensor, execution: ExecutionConfig, on_layer_done: LayerCallback | None = None
    ) -> ModelOutput:
        first_trained = self.model_spec.first_trained
        self.hf.checkpointed = range(first_trained, first_trained + execution.recompute)
        training_batch = batch if torch.is_grad_enabled() else None
        rows = batch.inputs.reshape(len(batch.lengths), -1)  # padding follows each row, so it needs no mask
        hidden, _ = self.run(rows, training_batch, use_cache=False)
        hidden = hidden.flatten(0, 1)[positions]
        return ModelOutput(hidden, partial(_backward_if_trained, hidden))

    def head(self) -> Head:
        assert self.scale_and_cap
        scale, soft_cap = self.scale_and_cap
        module = self.hf.module.get_output_embeddings()
        head = Head(module.weight.detach().to(self.dtype), module.weight.grad, scale=scale, soft_cap=soft_cap)
        if module.bias is None:
            return head
        return head._replace(bias=module.bias.detach().to(self.dtype), bias_grad=module.bias.grad)

    def prefetch_images(self, image_refs: Iterable[ImageRef]) -> None:
        """These models read only text."""

    def run(self, token_ids: Array, training_batch: Batch | None = None, **options: Any) -> tuple[Tensor, Any]:
        """From (rows, length) to the hidden states (rows, length, width), and what transformers returned."""
        self.hf.lora = lora_inputs(self.model_spec.lora, self.device, training_batch)
        with self.hf.autocast():
            output = self.hf.module(input_ids=to_device(token_ids.astype(np.int64), self.device), **options)
        if self.scale_and_cap is None:
            self.scale_and_cap = logit_rule(to_numpy(output.logits.float()))
        hidden = self.kept_hidden
        assert hidden is not None
        self.kept_hidden = None
        return hidden, output

    @torch.no_grad()
    def _try_out(self) -> None:
        """Refuses a model that cannot run on token ids alone, or that would see the tokens it is to predict."""
        model_type = self.model_spec.config.hf_config["model_type"]
        try:
            hidden, _ = self.run(SAME_START % self.model_spec.config.vocab_size, use_cache=False)
        except Exception as error:  # an architecture can differ from the usual ones in any way
            if isinstance(error, InputError | MemoryError) or "memory" in str(error).lower():
                raise
            reason = " ".join(f"{type(error).__name__}: {error}".split())
            raise InputError(f"Homespun cannot run transformers' {model_type} model ({reason:.200}).") from None
        if hidden.shape[:-1] != SAME_START.shape:
            raise InputError(f"This {model_type} model does not give its head one vector for each token.")
        first, second = hidden[:, 0].float()
        if (first - second).norm() > self.rounding * first.norm():
            raise InputError(
                f"In this {model_type} model a token sees those after it, and Homespun trains causal models only."
            )

    def _keep_hidden(self, hidden: Tensor) -> Tensor:
        self.kept_hidden = hidden
        return to_device(PROBES.copy(), self.device)[None, None]


def _backward_if_trained(hidden: Tensor, grad: Tensor) -> None:
    """With adapters on a mixture's experts alone, a micro-batch may meet nothing that is trained."""
    if hidden.requires_grad:
        backward(hidden, grad)
