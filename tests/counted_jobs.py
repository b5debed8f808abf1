"""Jobs of real sizes, and the real engine's work on each as `counting.py` counts it."""

import contextlib
import functools
import json
import re
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch
from counting import Counter, Counts, as_cuda
from functorch.compile import make_boxed_func
from published_configs import PUBLISHED

import homespun
from homespun.backends import fast_paths
from homespun.backends.engine import ExecutionConfig, open_engine
from homespun.backends.offload_terms import pass_tokens
from homespun.backends.torch import layers
from homespun.backends.workload import Workload
from homespun.data.batching import IGNORE_INDEX, PAD_MULTIPLE, Example
from homespun.data.packing import split_micro_batches
from homespun.hardware.known_devices import known_device
from homespun.inference.scheduler import PREFILL_CHUNK
from homespun.model.config import read_model_config
from homespun.model.lora import LoraConfig
from homespun.model.quantization import QuantConfig
from homespun.model.spec import EMBEDDING, ModelSpec
from homespun.offload.config import NO_OFFLOAD, Offload
from homespun.optim.rules import Optimizer, Rates
from homespun.planning.memory import SCORING_TOKENS
from homespun.storage.direct_io import Extent
from homespun.storage.safetensors_io import BFLOAT16
from homespun.units import round_up

CONFIG_KEYS = (
    "num_hidden_layers",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "vocab_size",
    "tie_word_embeddings",
)
MODELS = {
    "124m": (16, 768, 2048, 12, 4, 32768, True),  # the preset
    "1b": (16, 2048, 8192, 32, 8, 128256, True),  # Llama 3.2
    "8b": (32, 4096, 14336, 32, 8, 128256, False),  # Llama 3.1
}
CHATS = (701, 498, 402, 317, 266, 198, 141, 92)  # 2,615 tokens
ADAMW = Optimizer("adamw", 0.1, 0.9, 0.95)
MUON = Optimizer("muon", 0.1, 0.9, 0.95)
NO_TRITON = ("compile", "flex_attention", *(name for name in fast_paths.FAST_PATHS if name.startswith("triton")))
NO_FLASH = ("flash_attention", "varlen_attention")


@dataclass(frozen=True)
class Job:
    """One step, on the card `hardware` without the fast paths in `disabled`."""

    model: str
    method: str  # full, lora or qlora
    lengths: tuple[int, ...] = CHATS  # of the step's examples
    trained_share: float = 2 / 3  # the end of each example is trained on
    micro_batch: int = 4  # rows
    row_length: int | None = None  # by default the longest example's
    loss_chunk: int = 1024
    recompute: int = 0
    mlp_tile: int = 0
    offload: Offload = NO_OFFLOAD
    precision: str = "bfloat16"
    optimizer: Optimizer = ADAMW
    layers: int | None = None  # fewer than the model has, for a quicker count
    config: tuple[tuple[str, object], ...] = ()  # other changes to config.json
    adapted: str = ""  # a regular expression for the modules that get adapters; all by default
    rank: int = 8
    dropout: float = 0.0
    bits: int = 4
    quantized_head: bool = False  # and embedding, as in MLX's checkpoints
    hardware: str = "rtx4090"
    disabled: tuple[str, ...] = ()
    common_prefix: int = 0  # untrained tokens at the start of every example, which are computed once

    @property
    def hf_config(self):
        config = {"model_type": "llama"} | dict(zip(CONFIG_KEYS, MODELS[self.model], strict=True)) | dict(self.config)
        return config | {"num_hidden_layers": self.layers or config["num_hidden_layers"]}

    @property
    def model_config(self):
        if self.model in PUBLISHED:
            config = read_model_config(PUBLISHED[self.model][0])
            return replace(config, layers=config.layers[: self.layers])
        return read_model_config(self.hf_config)

    @property
    def model_spec(self):
        spec = ModelSpec(self.model_config)
        if self.method == "full":
            return spec
        quantized = [*spec.linears] if self.method == "qlora" else []
        if self.quantized_head:
            quantized += [EMBEDDING, spec.head]
        modules = tuple(module for module in spec.linears if re.search(self.adapted, module))
        lora = LoraConfig(rank=self.rank, alpha=2 * self.rank, dropout=self.dropout, modules=modules)
        return ModelSpec(spec.config, lora, dict.fromkeys(quantized, QuantConfig(self.bits, group=64)))

    @property
    def seq_len(self):
        return self.row_length or round_up(max(self.lengths), PAD_MULTIPLE)

    @property
    def workload(self):
        lengths = () if set(self.lengths) == {self.seq_len} else self.lengths
        sizes = {"seq_len": self.seq_len, "batch_size": len(self.lengths), "lengths": lengths}
        workload = Workload(self.model_spec, self.optimizer, trained_share=self.trained_share, **sizes)
        return replace(workload, common_prefix=self.common_prefix).with_row_sharing() or workload

    @property
    def execution(self):
        sizes = (self.micro_batch, self.loss_chunk, self.recompute)
        row_sharing = self.workload.row_sharing if self.common_prefix else 0
        return ExecutionConfig(
            self.precision, *sizes, mlp_tile=self.mlp_tile, offload=self.offload, row_sharing=row_sharing
        )

    @property
    def device(self):
        return replace(known_device(self.hardware), disabled=self.disabled)

    def micro_batches(self):
        examples = []
        for row, length in enumerate(self.lengths):
            inputs = np.where(np.arange(length) < self.common_prefix, 0, row + 1).astype(np.int32)
            targets = np.zeros(length, np.int32)
            targets[: max(round(length * (1 - self.trained_share)), self.common_prefix)] = IGNORE_INDEX
            examples.append(Example(inputs, targets))
        row_sharing = self.execution.row_sharing
        return split_micro_batches(examples, self.micro_batch, self.seq_len, True, row_sharing > 0, row_sharing)


PRETRAIN_124M = Job(
    "124m", "full", (1024,) * 128, 1.0, micro_batch=64, loss_chunk=4096, optimizer=MUON, hardware="h100"
)
LORA_1B = Job("1b", "lora")
LORA_8B = Job("8b", "lora", hardware="h100")
QLORA_8B = Job("8b", "qlora", recompute=3)


# The rows that an 8B QLoRA at rank 32 must fit: their tokens, the memory in GB, and the card that has that much.
LONG_ROWS = ((2972, 7.5, "8gb"), (21_848, 11.5, "12gb"), (100_000, 24, "24gb"))


def plan_long_row(tokens, hardware, **settings):
    """What `homespun plan` says of Llama 3.1 8B by QLoRA at rank 32, on one row. Only an eager step can be counted."""
    config = Job("8b", "qlora").hf_config | {"max_position_embeddings": 2**20}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        sizes = {"lora_rank": 32, "seq_len": tokens, "batch_size": 1}
        return homespun.plan(model=folder, method="qlora", hardware=hardware, compile="off", **sizes | settings)


def long_row_job(plan):
    """The step of a plan from `plan_long_row`."""
    choices = {"loss_chunk": plan.loss_chunk, "recompute": plan.recompute, "mlp_tile": plan.mlp_tile}
    offload = plan.offload or NO_OFFLOAD
    return Job("8b", "qlora", (plan.seq_len,), 1.0, 1, row_length=plan.seq_len, rank=32, offload=offload, **choices)


class StepCounts(NamedTuple):
    passes: Counts  # forward and backward, of all the micro-batches
    update: Counts  # with the gradient's norm before it, and zeroing after it
    validation: Counts  # of the first micro-batch, or of all if weights are streamed

    @property
    def peak(self):
        return max(counts.peak for counts in self)


class GenerationCounts(NamedTuple):
    loading: Counts
    prompt: Counts
    token: Counts


def count_step(job):
    batches = job.micro_batches()
    with _as_card(), Counter() as counter:
        engine = _loaded_engine(job, job.optimizer)
        with counter.phase() as passes:
            if job.offload.by_layer:
                engine.forward_backward_by_layer(batches, 1e-3, check=lambda: None)
            else:
                for batch in batches:
                    engine.forward_backward(batch, 1e-3)
        with counter.phase() as update:
            engine.loss_and_grad_norm()
            engine.optimizer_step(Rates(lr=1e-3, grad_scale=0.5, count=1))
            engine.zero_grad()
        with counter.phase() as validation:
            if job.offload.streams_weights:
                engine.score_by_layer(batches, check=lambda: None)
            else:
                engine.score(batches[0])
    return StepCounts(passes, update, validation)


def count_peak(job):
    """Over the largest micro-batches that a run of this job can form, which are what a plan must allow for."""
    rows = (job.seq_len,) * (pass_tokens(job.workload, job.execution) // job.seq_len)
    layouts = [rows]
    if job.workload.lengths:
        layouts.append((*rows[1:], job.seq_len - PAD_MULTIPLE, PAD_MULTIPLE))
    fullest = (replace(job, lengths=lengths, trained_share=1.0, row_length=job.seq_len) for lengths in layouts)
    return max(count_step(full).peak for full in fullest)


def count_inference_peak(job):
    """Over loading, generating, and scoring as `homespun eval` does."""
    scoring = replace(job, lengths=(SCORING_TOKENS,), trained_share=1.0, micro_batch=1)
    with _as_card(), Counter() as counter, counter.phase() as counts:
        engine = _loaded_engine(scoring, optimizer=None)
        engine.execution = ExecutionConfig(job.precision, offload=job.offload)
        engine.score(scoring.micro_batches()[0])
    return max(counts.peak, *(phase.peak for phase in count_generation(job, PREFILL_CHUNK)))


def count_compiled_forward(job):
    """The bytes that a compiled forward pass keeps for the backward pass, apart from the model's own tensors.

    Inductor's passes and its partitioner run as they do on a GPU. The graphs that they leave are then interpreted.
    """
    from torch._inductor.compile_fx import compile_fx  # which takes seconds

    def backend(graph, inputs):
        return compile_fx(graph, inputs, inner_compile=lambda part, *args, **kwargs: make_boxed_func(part))

    kept = {}

    def keep(tensor):
        kept[id(tensor.untyped_storage())] = tensor.untyped_storage()
        return tensor

    torch._dynamo.reset()
    batch = job.micro_batches()[0]
    with (
        _as_card(),
        mock.patch.object(layers, "compiled", functools.partial(torch.compile, backend=backend, fullgraph=True)),
        torch._functorch.config.patch(enable_autograd_cache=False),
        torch._inductor.config.patch(joint_graph_constant_folding=False),  # it would fold away whatever is meta
        torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor),
    ):
        engine = _loaded_engine(job, job.optimizer)
        positions = torch.zeros(0, dtype=torch.int64, device="meta")
        engine.model.forward(batch, positions, replace(job.execution, compile=True))
    own = {id(tensor.untyped_storage()) for tensor in engine.weights.tensors.values()}
    return sum(storage.nbytes() for key, storage in kept.items() if key not in own)


def count_generation(job, prompt_tokens=128):
    with _as_card(), Counter() as counter:
        with counter.phase() as loading:
            engine = _loaded_engine(job, optimizer=None)
        generation = engine.start_generation()
        with counter.phase() as prompt:
            generation.extend([0] * prompt_tokens)
        with counter.phase() as token:
            generation.extend([0])
    return GenerationCounts(loading, prompt, token)


@contextlib.contextmanager
def _as_card():
    try:
        with as_cuda():
            yield
    finally:
        fast_paths.set_disabled(())


def _loaded_engine(job, optimizer):
    model_spec = job.model_spec
    files = _NoFiles(model_spec)
    engine = open_engine(replace(job.device, name="meta"), model_spec, job.execution, optimizer, base_files=files)
    # Nothing reads or writes these arrays, so the system gives them no memory.
    extents = files.extents(model_spec.tensors)
    engine.load_tensors((name, np.empty(extent.dims, extent.dtype)) for name, extent in extents.items())
    return engine


class _NoFiles(NamedTuple):
    """Stands for BaseFiles, of which the meta device needs only the shapes and the types."""

    model_spec: ModelSpec

    def extents(self, names):
        stored_as = {"codes": np.uint32, "levels": np.float16, "noise": np.int32}
        specs = {name: self.model_spec.tensors[name] for name in names}
        return {
            name: Extent(Path(), 0, np.dtype(stored_as.get(spec.role, BFLOAT16)), spec.dims)
            for name, spec in specs.items()
        }
