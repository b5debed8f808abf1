"""A trial is a run in miniature: a tiny random model that reaches the same kernels, in the same variants."""

import itertools
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import ml_dtypes
import numpy as np

from homespun.backends.batch_generation import Feed
from homespun.backends.costs import costs_for
from homespun.backends.engine import Engine, ExecutionConfig, open_engine, sum_after_backward
from homespun.backends.gradient_buckets import gradient_buckets
from homespun.backends.sampling import Draw, LogitFilters
from homespun.backends.shared_prefixes import can_share_prefixes
from homespun.data.batching import Batch, Example
from homespun.data.packing import split_micro_batches
from homespun.hardware.devices import Device, Precision
from homespun.model.architecture import ModelConfig
from homespun.model.layers import AttentionConfig, LayerConfig, MlpConfig
from homespun.model.lora import LoraConfig
from homespun.model.masks import AttentionPattern
from homespun.model.quantization import QuantConfig
from homespun.model.spec import ModelSpec
from homespun.model.tensors import LAYERS
from homespun.offload.config import NO_OFFLOAD, Offload, Tier
from homespun.optim.rules import Optimizer, Rates
from homespun.selftest.miniatures import KV_HEADS, MLP_WIDTH, ROPE, WIDTH, WINDOW, layers_for_cpu, layers_for_gpu
from homespun.selftest.trial_files import TrialFiles
from homespun.storage.safetensors_io import Array
from homespun.units import round_up

ROW_LENGTH = 160  # more than one tile of an attention kernel, and not a whole number of them
CUDA_ROW_LENGTH = 256  # cuDNN's attention is used only on round lengths
UNEVEN_LENGTHS = (150, 37, 101)
SHARED_LENGTH = 29  # of the prompt that examples of those lengths have in common, where a run has rows of several
CUDNN_LENGTH = 128  # on CUDA, only a multiple of this can go to cuDNN's attention, as pretraining's rows do
# The router's logits are made this much larger, so that the last expert chosen has almost no weight. Rounding may then
# change that choice, and the result stays the same.
ROUTER_GAIN = 4
SOFT_CAP = 3.0
PROMPT_TOKENS = 40
GENERATED_TOKENS = 3
# A CPU has one kernel for a narrow head with a round vocabulary, and another for the rest.
ROUND_VOCAB = 512
ODD_VOCAB = 501
GPU_VOCAB = 33_001  # a GPU's kernel takes so long a row in several blocks, of which the last is not full
STREAMED_LAYERS = 4  # more than there are buffers, so that each is used again


@dataclass(frozen=True)
class Trial:
    """Runs with equal trials share a verdict, so this holds only what chooses a kernel or a variant of one."""

    precision: Precision
    optimizer: str | None = None  # None for a model that only scores and generates
    lora: bool = False
    quantizations: tuple[QuantConfig, ...] = ()
    quantized_head: bool = False
    compile: bool = False
    attention: Literal["causal", "window", "pattern"] = "causal"
    head_dim: int = 64
    group_size: int = 2  # query heads for each key head
    qk_norm: bool = False
    qkv_bias: bool = False
    vocab_size: int = ODD_VOCAB
    caps_logits: bool = False
    branches: bool = False  # whether sequences begin alike, as a row's answers to one prompt do
    cluster: bool = False  # whether the gradient is summed with those of other processes
    layers: tuple[LayerConfig, ...] = ()  # in place of two Llama layers with the attention above
    offload: Offload = NO_OFFLOAD  # with any, it is offloading and its copies that are checked, and no kernel

    @classmethod
    def of_copies(cls, precision: Precision, weights_in: Tier) -> "Trial":
        """It makes every kind of copy between a card and RAM, so it serves any model and any share of it."""
        offload = Offload(STREAMED_LAYERS, tables=True, weights_in=weights_in, activations="ram", optimizer=True)
        return cls(precision, "adamw", lora=True, offload=offload)

    @classmethod
    def like(
        cls,
        device: Device,
        model_spec: ModelSpec,
        precision: Precision,
        optimizer: str | None = None,
        compile: bool = False,
        seq_len: int | None = None,
        branches: bool = False,
        cluster: bool = False,
    ) -> "Trial":
        config = model_spec.config
        window_hides_keys = config.min_window is not None and (seq_len is None or config.min_window < seq_len)
        trial = cls(
            precision=precision,
            optimizer=optimizer,
            lora=model_spec.lora is not None,
            quantizations=tuple(sorted(set(model_spec.quantized.values()))),
            quantized_head=model_spec.head in model_spec.quantized,
            compile=compile,
            attention="window" if window_hides_keys else "causal",
            caps_logits=config.logit_soft_cap is not None,
            branches=branches and can_share_prefixes(config),
            cluster=cluster,
        )
        if device.kind == "cpu":  # where one kernel serves every head size, and none serves a pattern
            trains_head = optimizer is not None and not trial.lora
            is_narrow = config.width <= 256 and config.width % 64 == 0 and config.vocab_size % 64 == 0
            return replace(
                trial,
                optimizer="adamw" if optimizer else None,
                lora=trial.lora and optimizer is not None,
                vocab_size=ROUND_VOCAB if trains_head and is_narrow else ODD_VOCAB,
                layers=layers_for_cpu(config),
            )
        sizes = config.max_sizes
        return replace(
            trial,
            attention="pattern" if config.pattern else trial.attention,
            head_dim=round_up(sizes.head_dim, 2),
            group_size=max(sizes.heads // sizes.kv_heads, 1),
            qk_norm=any(attention.qk_norm for attention in config.attentions),
            qkv_bias=any(attention.qkv_bias for attention in config.attentions),
            vocab_size=GPU_VOCAB,
            layers=layers_for_gpu(config),
        )

    def model_spec(self) -> ModelSpec:
        layers = self.layers or self._llama_layers()
        config = ModelConfig(
            vocab_size=self.vocab_size,
            width=WIDTH,
            context=CUDA_ROW_LENGTH,
            tied=False,
            layers=layers,
            logit_soft_cap=SOFT_CAP if self.caps_logits else None,
            pattern=AttentionPattern(mask=f"window({WINDOW})", score="alibi") if self.attention == "pattern" else None,
        )
        # The quantizations take turns within each layer in the same order, so that equal layers share a compilation.
        quantized = {}
        for index, layer in enumerate(layers):
            projections = layer.projections(WIDTH)
            for role, quantization in zip(projections, itertools.cycle(self.quantizations), strict=False):
                if projections[role].inputs % quantization.group == 0:
                    quantized[f"{LAYERS}{index}.{layer.path(role)}"] = quantization
        if self.quantized_head and WIDTH % self.quantizations[0].group == 0:
            quantized["lm_head"] = self.quantizations[0]
        lora = LoraConfig(rank=8, alpha=16, dropout=0, modules=tuple(ModelSpec(config).linears)) if self.lora else None
        return ModelSpec(config, lora, quantized)

    def _llama_layers(self) -> tuple[LayerConfig, ...]:
        attention = AttentionConfig(
            heads=KV_HEADS * self.group_size,
            kv_heads=KV_HEADS,
            head_dim=self.head_dim,
            rope=ROPE,
            qkv_bias=self.qkv_bias,
            qk_norm=self.qk_norm,
        )
        layer = LayerConfig(attention, MlpConfig(MLP_WIDTH), norm_eps=1e-5)
        windowed = replace(layer, mixer=replace(attention, window=WINDOW))
        others = max(self.offload.layers - 1, 1)
        return (windowed if self.attention == "window" else layer, *[layer] * others)


class TrialRun:
    """A trial's model on a device. Its weights and its tokens are the same every time."""

    def __init__(self, trial: Trial, device: Device, offload_to: Path | None = None) -> None:
        """The trial offloads only if it is given a folder for its files."""
        self.trial = trial
        self.random = np.random.default_rng(0)
        self.model_spec = trial.model_spec()
        self.row_length = CUDA_ROW_LENGTH if device.kind == "cuda" else ROW_LENGTH
        blockwise = costs_for(device).requires_blockwise(self.model_spec.config, self.row_length)
        execution = ExecutionConfig(
            precision=trial.precision,
            micro_batch=2,
            loss_chunk=192,  # so that a micro-batch has a full chunk and a short one
            compile=trial.compile,
            attention="blockwise" if blockwise else "fused",
            offload=trial.offload if offload_to else NO_OFFLOAD,
        )
        self.optimizer = None
        if trial.optimizer:
            self.optimizer = Optimizer(trial.optimizer, weight_decay=0.1, beta1=0.9, beta2=0.95)
        tensors = dict(self._random_tensors())
        streamed = {name: tensors.pop(name) for name in execution.offload.streamed_names(self.model_spec)}
        base_files = TrialFiles(streamed, offload_to) if offload_to else None
        self.engine: Engine = open_engine(device, self.model_spec, execution, self.optimizer, base_files=base_files)
        self.engine.load_tensors(tensors.items())
        self.even = [self._random_example(self.row_length) for _ in range(2)]
        self.uneven = [self._random_example(length) for length in UNEVEN_LENGTHS]
        self.groups = [self.even, self.uneven]
        self.answers = []
        if trial.branches or not trial.optimizer:  # `eval` computes the common prefix of its chats once
            self.answers = [self._answer(branch, length) for branch, length in enumerate(UNEVEN_LENGTHS)]
            self.groups.append(self.answers)
        if device.kind == "cuda":
            self.groups.append([self._random_example(CUDNN_LENGTH) for _ in range(2)])

    def compute(self) -> dict[str, Array]:
        """Everything that a run asks of an engine. The results are named as a user would be told of them."""
        results = self._score() | self._generate() | self._generate_together()
        if self.optimizer:
            results |= self._forward_backward()
            results |= self._update()
        if self.trial.offload.optimizer:  # the update is read from the masters, and this from the device's copies
            results |= {f"{key} after the update": losses for key, losses in self._score().items()}
        return results

    def _score(self) -> dict[str, Array]:
        losses, _ = self.engine.score(Batch.of(self.even))
        results = {"each token's loss": losses.copy()}
        if self.answers and self.engine.packs_sequences:
            losses, _ = self.engine.score(Batch.of(self.answers, share=self.engine.shares_prefixes))
            results["each token's loss after a shared prompt"] = losses.copy()
        return results

    def _generate(self) -> dict[str, Array]:
        tokens = self.even[0].inputs.tolist()
        generation = self.engine.start_generation()
        results = {"a prompt's logits": generation.extend(tokens[:PROMPT_TOKENS]).copy()}
        following = tokens[PROMPT_TOKENS : PROMPT_TOKENS + GENERATED_TOKENS]
        results["the generated logits"] = np.stack([generation.extend([token]).copy() for token in following])
        return results

    def _generate_together(self) -> dict[str, Array]:
        """Sequences of different lengths continue their prompts and then decode, each with kernels of its own."""
        tokens = self.even[0].inputs.tolist()
        vocab_size = self.model_spec.config.vocab_size
        draw = Draw(LogitFilters(temperature=0), np.zeros(vocab_size, bool), uniform=0, top_logprobs=vocab_size)
        generation = self.engine.start_batch_generation(slots=2, capacity=PROMPT_TOKENS + 1)
        for lengths in ((2, PROMPT_TOKENS - 3), (5, 3)):
            generation.step([Feed(slot, tokens[length : 2 * length]) for slot, length in enumerate(lengths)])
        sampled = generation.step([Feed(slot, [tokens[-1]], [draw]) for slot in (0, 1)])
        logprobs = np.array([[logprob for _, logprob in sorted(outcome.top)] for [outcome] in sampled], np.float32)
        return {"the logits of a batch": logprobs - logprobs.mean(1, keepdims=True)}  # an offset would hide an error

    def _forward_backward(self) -> dict[str, Array]:
        self.engine.zero_grad()
        packs = self.engine.packs_sequences
        share = self.trial.branches and self.engine.shares_prefixes
        batches = [
            batch
            for examples in self.groups
            for batch in split_micro_batches(examples, 2, self.row_length, packs, share)
        ]
        if self.engine.execution.offload.by_layer:
            self.engine.forward_backward_by_layer(batches, scale=0.5, check=lambda: None)
        elif self.trial.cluster:
            self._forward_backward_beside_a_twin(batches, scale=0.5)
        else:
            for batch in batches:
                self.engine.forward_backward(batch, scale=0.5)
        loss, _ = self.engine.loss_and_grad_norm()
        results = {"the loss": np.array([loss])}
        return results | {f"the gradient of {name}": self._read(f"{name}:grad") for name in self.model_spec.trained}

    def _forward_backward_beside_a_twin(self, batches: list[Batch], scale: float) -> None:
        """As with a second process that has the same gradient. A bucket that is sent too early is not doubled whole."""

        def all_reduce(values: Array) -> None:
            values *= 2

        for batch in batches[:-1]:
            self.engine.forward_backward(batch, scale)
        buckets = gradient_buckets(self.model_spec, min_values=0)
        sums: list[Future[None]] = []
        with ThreadPoolExecutor(1) as thread:
            self.engine.forward_backward_in_buckets(
                batches[-1], scale, buckets, lambda sum_bucket: sums.append(thread.submit(sum_bucket, all_reduce))
            )
        for future in sums:
            future.result()
        for bucket in buckets[len(sums) :]:
            sum_after_backward(self.engine, bucket, all_reduce)

    def _update(self) -> dict[str, Array]:
        """From given gradients, because an optimizer would magnify the rounding of computed ones that are near 0."""
        trained = self.model_spec.trained
        before = {name: self._read(name) for name in trained}
        for count in (1, 2):  # Adam's first step is only the gradient's sign
            self.engine.load_tensors((f"{name}:grad", self._normal(spec.dims)) for name, spec in trained.items())
            self.engine.optimizer_step(Rates(lr=0.01, grad_scale=1 / count, count=count))
            self.engine.zero_grad()
        return {f"the update of {name}": self._read(name) - before[name] for name in trained}

    def _read(self, name: str) -> Array:
        return self.engine.get_tensor(name).astype(np.float32)  # which copies it

    def _random_tensors(self) -> Iterator[tuple[str, Array]]:
        """Larger than a new model's, and with no zeros, so that a fault in any part shows in the results."""
        routers = tuple(f".{layer.path('router')}.weight" for layer in self.model_spec.config.layers if layer.experts)
        for name, spec in self.model_spec.tensors.items():
            if spec.role == "codes":
                yield from self._random_quantized(name.removesuffix(".weight")).items()
            elif spec.role == "norm":
                yield name, 1 + 0.1 * self._normal(spec.dims)
            elif spec.role == "adapter":
                yield name, 0.05 * self._normal(spec.dims)
            elif name.endswith(routers):
                yield name, ROUTER_GAIN * self._normal(spec.dims) * WIDTH**-0.5
            elif spec.role == "embedding":
                yield name, self._normal(spec.dims).astype(ml_dtypes.bfloat16)
            elif spec.role != "levels":  # published matrices are bfloat16, which has kernels of its own on a CPU
                yield name, (self._normal(spec.dims) * spec.dims[-1] ** -0.5).astype(ml_dtypes.bfloat16)

    def _random_quantized(self, module: str) -> dict[str, Array]:
        """Any bits are valid codes, so this serves the widths that `quantize` cannot write too."""
        tensors = self.model_spec.tensors
        largest = (3 / self.model_spec.plain[f"{module}.weight"].dims[-1]) ** 0.5  # for a variance of 1 / inputs
        extents = largest * self.random.uniform(0.5, 1.5, tensors[f"{module}.scales"].dims)
        max_code = 2 ** self.model_spec.quantized[module].bits - 1
        return {
            f"{module}.weight": self.random.integers(0, 2**32, tensors[f"{module}.weight"].dims, np.uint32),
            f"{module}.scales": _exact_in_16_bits(2 * extents / max_code),
            f"{module}.biases": _exact_in_16_bits(-extents),
        }

    def _random_example(self, length: int) -> Example:
        tokens = self.random.integers(0, self.model_spec.config.vocab_size, length + 1, np.int32)
        weights = self.random.uniform(0.5, 1.5, length).astype(np.float32)
        return Example(inputs=tokens[:-1], targets=tokens[1:], weights=weights)

    def _answer(self, branch: int, length: int) -> Example:
        example = self._random_example(length)
        inputs = np.concatenate([self.even[0].inputs[:SHARED_LENGTH], example.inputs[SHARED_LENGTH:]])
        return example._replace(inputs=inputs, branch=branch)

    def _normal(self, dims: tuple[int, ...]) -> Array:
        return self.random.standard_normal(dims, np.float32)


def _exact_in_16_bits(values: Array) -> Array:
    """As float16 that bfloat16 can hold too, since kernels differ in whether they round scales to the run's type."""
    return values.astype(ml_dtypes.bfloat16).astype(np.float16)
