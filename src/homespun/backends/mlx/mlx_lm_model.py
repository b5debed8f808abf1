"""An architecture that mlx-lm defines, behind the Model protocol. The weights, LoRA and the loss stay ours.

Weights keep their checkpoint names. mlx-lm converts those to its own with the model's `sanitize`, which is made of MLX
operations. So for trained weights the conversion runs inside each forward pass, and gradients flow back through it.
"""

import logging
import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import mlx.core as mx
from mlx import nn
from mlx.utils import tree_flatten, tree_unflatten
from mlx_lm.utils import _get_classes

from homespun.backends.engine import ExecutionConfig
from homespun.backends.mlx.arrays import to_numpy
from homespun.backends.mlx.feeds import rows_of
from homespun.backends.mlx.loss import logits_of
from homespun.backends.mlx.mlx_lm_cache import MlxLmCache
from homespun.backends.mlx.mlx_lm_modules import CheckpointedLayer, ForwardState, GemmaMlp, Projection, UntiedHead
from homespun.backends.mlx.model import Chunk, ForwardOptions, ModelOutput, Weights, add_by_name
from homespun.errors import InputError
from homespun.model.architecture import ModelConfig
from homespun.model.hf_info import logit_rule
from homespun.model.mlx_lm_config import config_for_mlx_lm
from homespun.model.spec import ModelSpec

log = logging.getLogger(__name__)

USE_PYTORCH = "Run it on PyTorch, with --device mps on a Mac or --device cpu."
# How far a batch's hidden states may be from those of each sequence alone, relative to their norm.
BATCH_TOLERANCE = {2: 0.05, 4: 1e-3}  # by the bytes of the precision


class MlxLmModel:
    """Implements the Model protocol. mlx-lm computes attention in its own way, so block masks do not apply."""

    def __init__(self, model_spec: ModelSpec, dtype: mx.Dtype, weights: Weights) -> None:
        """With LoRA, this moves the frozen base out of `weights`, so that only its converted copy stays in memory."""
        self.model_spec = model_spec
        self.dtype = dtype
        self.state = ForwardState()
        self.logit_rule: tuple[float, float | None] | None = None  # the factor and the soft cap, once they are known

        self.model = _build_model(model_spec.config)
        self.modules: dict[str, nn.Module] = dict(self.model.named_modules())  # by mlx-lm's paths
        self.children = dict(self.model)
        self.layers = list(self.model.layers)  # as they were before `_replace_modules`
        self.unconverted: Weights = {}  # with LoRA: the base's tensors that mlx-lm uses as they were loaded
        self.parameter_names = self._check_weights(weights)
        if model_spec.lora:
            self._take_frozen_base(weights)
        self._replace_modules()

    def forward(
        self, weights: Weights, tokens: mx.array, positions: mx.array, noise: mx.array | None, options: ForwardOptions
    ) -> ModelOutput:
        if options.packed_lengths:
            raise ValueError("The sequences of a micro-batch must have one length for mlx-lm's models.")
        self._set_training(options.training)
        first_trained = self.model_spec.first_trained
        self.state.noise = noise
        self.state.recomputed = range(first_trained, first_trained + options.recompute)
        self._set_weights(weights)
        return self._output(self.model(tokens), positions)

    def differentiable_inputs(self, weights: Weights, tokens: mx.array) -> Weights:
        return {name: weights[name] for name in self.model_spec.trained}

    def add_gradients(self, grads: Weights, input_grads: Weights, tokens: mx.array) -> Weights:
        return add_by_name(grads, input_grads)

    def new_cache(self, execution: ExecutionConfig, slots: int, capacity: int) -> MlxLmCache:
        return MlxLmCache(self.model)

    def next_logits(
        self, weights: Weights, chunks: Sequence[Chunk], wanted: Sequence[int], cache: MlxLmCache
    ) -> mx.array | None:
        """The sequences that gain one token are a batch. mlx-lm cannot pack, so each prompt has a pass of its own."""
        self._set_training(False)
        self.state.noise = None
        self.state.recomputed = range(0)
        self._set_weights(weights)

        chunks = sorted(chunks, key=lambda chunk: chunk.slot)
        decoding = [chunk for chunk in chunks if len(chunk.tokens) == 1 and cache.holds(chunk.slot)]
        if len(decoding) > 1 and self._decodes_batches:
            batches = [[chunk] for chunk in chunks if chunk not in decoding] + [decoding]
        else:
            batches = [[chunk] for chunk in chunks]
        outputs = [self._extend(batch, cache) for batch in batches]
        if not wanted:
            return None
        slots = [chunk.slot for batch in batches for chunk in batch]
        hidden = rows_of(wanted, slots, [output.hidden for output in outputs])
        return logits_of(hidden, outputs[0].head, outputs[0].softcap)

    def _extend(self, batch: Sequence[Chunk], cache: MlxLmCache) -> ModelOutput:
        """For the last token of each chunk. They have one length."""
        tokens = mx.array([chunk.tokens for chunk in batch])
        rows, length = tokens.shape
        layer_caches = cache.of(tuple(chunk.slot for chunk in batch)).layers
        return self._output(self.model(tokens, cache=layer_caches), mx.arange(length - 1, rows * length, length))

    @cached_property
    def _decodes_batches(self) -> bool:
        """Some of mlx-lm's models have no batch cache, or ignore its padding. Two short sequences show that."""
        cache = MlxLmCache(self.model)
        for slot, prompt in enumerate([[11, 12], list(range(20, 32))]):
            self._extend([Chunk(slot, prompt)], cache)
            cache.copy(slot, slot + 2)
        alone = mx.concatenate([self._extend([Chunk(slot, [40])], cache).hidden for slot in (2, 3)]).astype(mx.float32)
        try:
            together = self._extend([Chunk(slot, [40]) for slot in (0, 1)], cache).hidden
            for slot in (0, 1):
                cache.release(slot)
        except (AttributeError, TypeError, ValueError, IndexError, NotImplementedError) as error:
            log.debug("mlx-lm's model cannot decode a batch: %s", error)
            return False
        errors = mx.linalg.norm(together - alone, axis=-1) / mx.linalg.norm(alone, axis=-1)
        return bool(errors.max() <= BATCH_TOLERANCE[self.dtype.size])

    def _set_training(self, training: bool) -> None:
        """Outside training mode, some models use Metal kernels that have no gradient. Their dropout stays off."""
        if training == self.model.training:
            return
        for module in (self.model, *self.layers):
            module.train(training)
        for module in self.modules.values():
            if isinstance(module, (nn.Dropout, nn.Dropout2d, nn.Dropout3d)):
                module.eval()

    def _output(self, probed_logits: mx.array, positions: mx.array) -> ModelOutput:
        """Gather what the loss needs, after the model has run and returned `probed_logits`."""
        if self.state.head_input is None:
            raise InputError(f"mlx-lm's model computes its logits without calling its head. {USE_PYTORCH}")
        hidden = self.state.head_input.flatten(0, 1)[positions]
        self.state.head_input = None
        if self.logit_rule is None:
            self.logit_rule = logit_rule(to_numpy(probed_logits.astype(mx.float32)))
        factor, softcap = self.logit_rule

        head_module = self._module(self.model_spec.head)
        head = head_module.weight.astype(self.dtype)
        if "bias" in head_module:
            hidden = mx.pad(hidden, [(0, 0), (0, 1)], constant_values=1)
            head = mx.concatenate([head, head_module.bias[:, None].astype(self.dtype)], 1)
        # The loss computes the head's gradient itself.
        return ModelOutput((hidden * factor).astype(self.dtype), {"weight": mx.stop_gradient(head)}, softcap)

    # Weights

    def _check_weights(self, weights: Weights) -> list[str]:
        """mlx-lm's names for the model's parameters, once it is sure that the checkpoint has each."""
        converted = self._convert({name: weights[name] for name in self.model_spec.plain})
        names = [name for name, _ in tree_flatten(self.model.parameters())]
        missing = [name for name in names if name not in converted]
        if missing:
            model_type = self.model_spec.config.hf_config["model_type"]
            raise InputError(
                f"mlx-lm's {model_type} model needs the tensor {min(missing)}, which this model lacks. {USE_PYTORCH}"
            )
        return names

    def _take_frozen_base(self, weights: Weights) -> None:
        base = {name: weights.pop(name) for name in self.model_spec.plain}
        self._set_base(base)
        in_model = {id(parameter) for _, parameter in tree_flatten(self.model.parameters())}
        self.unconverted = {name: array for name, array in base.items() if id(array) in in_model}
        del base
        # One at a time, so that each original is freed before the next is converted.
        for _, parameter in tree_flatten(self.model.parameters()):
            mx.eval(parameter)

    def _set_weights(self, weights: Weights) -> None:
        if not self.model_spec.lora:
            assert self.model_spec.config.library
            buffers = {name: mx.stop_gradient(weights[name]) for name in self.model_spec.config.library.buffers}
            self._set_base({name: array.astype(self.dtype) for name, array in (weights | buffers).items()})
            return
        # What is left are adapters and quantization scales. Each goes into its Projection, as `Module` describes.
        for name, array in weights.items():
            module_name, _, part = name.removesuffix(".weight").rpartition(".")
            self._module(module_name)[part] = array

    def _set_base(self, weights: Weights) -> None:
        converted = self._convert(weights)
        self.model.update(tree_unflatten([(name, converted[name]) for name in self.parameter_names]))

    def _convert(self, weights: Weights) -> Weights:
        """From a checkpoint's names and layouts to mlx-lm's."""
        if not hasattr(self.model, "sanitize"):
            return weights
        # Some conversions remove a tied head from the model, and expect to find it there again the next time.
        dict.update(self.model, self.children)
        return self.model.sanitize(weights)

    # Modules

    def _replace_modules(self) -> None:
        """Inner modules go first, because a replacement takes the children that the original has at that moment."""
        model_spec = self.model_spec
        adapted = model_spec.lora.modules if model_spec.lora else ()
        for name in sorted({*model_spec.quantized, *adapted}):
            linear = self._module(name)
            self._replace(linear, Projection(linear, model_spec.lora, self.dtype, self.state))

        head = self._module(model_spec.head)
        if model_spec.config.tied:  # mlx-lm's models then call the embedding's `as_linear`
            head.as_linear = self.state.record_head_input
        else:
            self._replace(head, UntiedHead(head, self.state))

        for index, layer in enumerate(self.layers):
            if model_spec.config.hf_config["model_type"] == "gemma":
                self._replace(layer.mlp, GemmaMlp(layer.mlp))
            self._replace(layer, CheckpointedLayer(layer, index, self.state))
        self.children.update(self.model)

    def _replace(self, old: nn.Module, new: nn.Module) -> None:
        """Wherever the model holds `old`, which for a shared module is at several paths."""
        paths = [path for path, module in self.modules.items() if module is old]
        for path in paths:
            *parents, name = path.split(".")
            container = self.model
            for key in parents:
                container = container[_key_in(container, key)]
            container[_key_in(container, name)] = new
            self.modules[path] = new

    def _module(self, name: str) -> nn.Module:
        """The module for a checkpoint's name. mlx-lm's models may nest one level deeper or shallower."""
        without_first_part = name.partition(".")[2]
        inside_wrapper = re.sub(r"^(model\.)?(language_model\.)+(model\.)?", "language_model.model.", name)
        for path in (name, f"model.{name}", f"language_model.{name}", without_first_part, inside_wrapper):
            if path in self.modules:
                return self.modules[path]
        raise InputError(
            f"mlx-lm's model has no module for {name}. Leave it out of --lora-targets, or run the model on PyTorch."
        )


def _key_in(container: Any, key: str) -> int | str:
    return int(key) if isinstance(container, list) else key


def _build_model(config: ModelConfig) -> nn.Module:
    """Its random initial weights are never evaluated, so they take no memory."""
    try:
        model_class, arguments_class = _get_classes(config.hf_config)
        model = model_class(arguments_class.from_dict(config_for_mlx_lm(config)))
    except (ValueError, TypeError) as error:
        model_type = config.hf_config["model_type"]
        raise InputError(f"mlx-lm cannot build this {model_type} model ({error}). {USE_PYTORCH}") from None
    model.eval()
    return model
