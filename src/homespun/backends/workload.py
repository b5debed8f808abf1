"""What a run has to compute, as far as its memory and its speed depend on it."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from homespun.backends.engine import ExecutionConfig
from homespun.backends.layer_shape import LayerShape, layer_shapes
from homespun.backends.objective_work import NEXT_TOKEN_WORK, ObjectiveWork
from homespun.backends.shared_prefixes import can_share_prefixes
from homespun.data.batching import PAD_MULTIPLE, Batch, by_row, count_tokens
from homespun.data.dataset import Dataset
from homespun.data.image_grid import ImageGrid
from homespun.data.packing import MAX_SHARING, MIN_SAVING, common_prefix
from homespun.model.spec import ModelSpec, layer_of
from homespun.model.tensors import TensorSpec
from homespun.offload.config import layer_matrices, table_tensors
from homespun.offload.optimizer import OffloadedOptimizer, offloaded_optimizer
from homespun.optim.rules import Optimizer
from homespun.units import round_up

FLOAT32 = 4  # bytes
HALF = 2  # bytes of a bfloat16 or a float16
LENGTH_QUANTILES = 128  # how many lengths stand for a dataset's
ASSUMED_TEXT_TOKENS = 256  # beside an image, where there is no data to go by; half of them are taken to be trained on
ASSUMED_ANSWER_SHARE = 0.5  # of an example, where an objective has prompts and there is no data to go by
SAMPLED_ROWS = 256  # how many pairs stand for a dataset's
PREFIX_ROWS = 64  # and how many rows are searched for common prefixes, in whole steps
SHARING_SLACK = 1.25  # a micro-batch may repeat this much more than the average step, as one of short rows does
NEWTON_SCHULZ_ROUNDS = 5  # in Muon's update
EIGH_PRODUCTS = 100  # an eigendecomposition takes as long as about this many matrix products of its size


class ImagePatches(NamedTuple):
    """Counts of the patches that a vision tower takes in."""

    largest_image: int
    per_example: int  # in all the images of an average example


class RowTokens(NamedTuple):
    """Of all the examples of a row."""

    whole: float
    distinct: float  # with their common prefix counted once


class TowerSizes(NamedTuple):
    width: int
    mlp_width: int
    num_layers: int


@dataclass(frozen=True)
class Workload:
    model_spec: ModelSpec
    optimizer: Optimizer
    seq_len: int  # of the longest row
    batch_size: int
    steps: int | None = None
    minutes: float | None = None
    lengths: tuple[int, ...] = ()  # evenly spaced quantiles of the examples' lengths; empty if all are `seq_len` long
    trained_share: float = 1.0  # the share of the tokens that are targets
    processes: int = 1
    shards: int = 1  # how many processes each layer's tensors are divided among
    local_steps: bool = False  # whether processes take several steps between exchanges, as in DiLoCo
    patches: ImagePatches | None = None  # None if there are no images
    narrowed_to: str | None = None  # the type of the device's copies of the trained matrices; see `under`
    objective: ObjectiveWork = NEXT_TOKEN_WORK
    pairs: tuple[RowTokens, ...] = ()  # a sample of the dataset's, if it has pairs
    epoch_steps: int | None = None  # None without data
    shares_prefixes: bool = False  # whether the device computes the common prefix of a row's examples once
    common_prefix: float = 0.0  # the tokens with which the average row begins as another of its step does
    row_sharing: float = 0.0  # as in ExecutionConfig

    def with_data(self, train: Dataset, val: Dataset) -> "Workload":
        """The same workload with the lengths and the images of this data."""
        train_lengths = train.example_lengths()
        val_lengths = val.example_lengths()
        epoch_steps = train.steps_for_epochs(1, self.batch_size)
        if train_lengths is None or val_lengths is None:
            return replace(self, epoch_steps=epoch_steps)
        answer = self.objective.max_new_tokens  # every sampled answer is taken to reach its limit
        train_lengths = train_lengths + answer
        longest = int(max(train_lengths.max(), val_lengths.max() + answer))
        pairs = _sample_pairs(train) if self.objective.joint_branches else ()
        longest = max([longest, *(int(pair.distinct) for pair in pairs)])  # a pair takes the place of one sequence
        midpoints = (np.arange(LENGTH_QUANTILES) + 0.5) / LENGTH_QUANTILES
        image_grid = self.model_spec.config.image_grid
        batch_size = min(self.batch_size, len(train))
        return replace(
            self,
            seq_len=max(min(self.seq_len, round_up(longest, PAD_MULTIPLE)), longest if answer else 0),
            batch_size=batch_size,
            lengths=tuple(np.quantile(train_lengths, midpoints, method="nearest").tolist()),
            trained_share=answer / train_lengths.mean() if answer else train.trained_tokens / train.tokens,
            patches=_count_patches(image_grid, train, val) if image_grid else None,
            pairs=pairs,
            epoch_steps=epoch_steps,
            common_prefix=_sample_common_prefix(train, batch_size) if self._rows_can_share else 0.0,
        )

    @property
    def _rows_can_share(self) -> bool:
        """Under dropout each row has masks of its own."""
        lora = self.model_spec.lora
        return can_share_prefixes(self.model_spec.config) and not (lora and lora.dropout)

    def with_row_sharing(self) -> "Workload | None":
        """The same workload with the rows' common prefixes computed once. None if that would save next to nothing."""
        if (self.batch_size - 1) * self.common_prefix < MIN_SAVING * self.whole_step_tokens:
            return None
        most = replace(self, shares_prefixes=True, row_sharing=MAX_SHARING)
        needed = max(SHARING_SLACK * most.whole_step_tokens / most.step_tokens, self.objective.branches)
        return replace(most, row_sharing=round(min(needed, MAX_SHARING), 2))

    def with_assumed_data(self) -> "Workload":
        """The same workload where there is no data to go by.

        A text model's rows are all full. A vision model's examples each get some text and one image, as large as the
        pixel limit and the row allow.
        """
        image_grid = self.model_spec.config.image_grid
        if image_grid is None:
            return self._with_assumed_answers()
        units_in_limit = image_grid.max_pixels // image_grid.unit_side**2
        units_in_row = (self.seq_len - ASSUMED_TEXT_TOKENS) // image_grid.unit_tokens
        units = max(min(units_in_limit, units_in_row), 1)
        length = min(units * image_grid.unit_tokens + ASSUMED_TEXT_TOKENS, self.seq_len)
        patches = units * image_grid.unit_patches
        return replace(
            self,
            lengths=(length,),
            trained_share=min(ASSUMED_TEXT_TOKENS / 2 / length, 1),
            patches=ImagePatches(largest_image=patches, per_example=patches),
        )

    def _with_assumed_answers(self) -> "Workload":
        work = self.objective
        if not work.has_terms:
            return self
        share = work.max_new_tokens / self.seq_len if work.samples else ASSUMED_ANSWER_SHARE
        return replace(self, lengths=(self.seq_len,), trained_share=min(share, 1))

    def for_cluster(self, processes: int, sharded: bool, sync_every: int) -> "Workload":
        """The same workload as one of several processes sees it."""
        return replace(
            self,
            processes=processes,
            shards=processes if sharded else 1,
            local_steps=processes > 1 and sync_every > 1,
        )

    def under(self, execution: ExecutionConfig) -> "Workload":
        """The same workload as the passes see it. With their masters in RAM, trained matrices need no casting."""
        if not execution.offload.optimizer or execution.precision == "float32" or self.model_spec.config.library:
            return self
        if execution.precision not in self._narrowed:
            self._narrowed[execution.precision] = replace(self, narrowed_to=execution.precision)
        return self._narrowed[execution.precision]

    @cached_property
    def _narrowed(self) -> dict[str, "Workload"]:
        """Kept for the sake of their cached properties."""
        return {self.narrowed_to: self} if self.narrowed_to else {}

    # The size of a step.

    @property
    def step_examples(self) -> int:
        return self.batch_size * self.objective.branches

    @cached_property
    def mean_length(self) -> float:
        return float(np.mean(self.lengths or self.seq_len))

    @cached_property
    def whole_step_tokens(self) -> int:
        """Of all its sequences, which is how a run counts them."""
        return math.ceil(self.step_examples * self.mean_length)

    @cached_property
    def step_tokens(self) -> int:
        """Those that are computed, if they are all in one micro-batch."""
        if not self.row_sharing:
            return self._step_tokens_by_row
        distinct_share = sum(row.distinct for row in self._rows) / sum(row.whole for row in self._rows)
        tokens = self.whole_step_tokens * distinct_share - (self.batch_size - 1) * self.common_prefix
        return math.ceil(max(tokens, self.mean_length))

    @cached_property
    def _step_tokens_by_row(self) -> int:
        """If different rows share nothing."""
        computed_share = sum(self.row_sizes) / sum(row.whole for row in self._rows)
        return math.ceil(self.whole_step_tokens * computed_share)

    @property
    def step_targets(self) -> float:
        return self.whole_step_tokens * self.trained_share

    @cached_property
    def row_sizes(self) -> tuple[float, ...]:
        """For typical rows, how many tokens of a micro-batch each takes."""
        if not self.shares_prefixes:
            return tuple(row.whole for row in self._rows)
        return tuple(max(row.distinct, row.whole / MAX_SHARING) for row in self._rows)

    @property
    def most_sharing(self) -> float:
        """A micro-batch's whole sequences have at most this many times the tokens that it has room for."""
        if not self.shares_prefixes:
            return 1
        return max(min(self.objective.branches, MAX_SHARING), self.row_sharing)

    @cached_property
    def _rows(self) -> tuple[RowTokens, ...]:
        branches = self.objective.branches
        rows = []
        for length in self.lengths or (self.seq_len,):
            answer = self.objective.max_new_tokens or self.trained_share * length
            rows.append(RowTokens(whole=branches * length, distinct=length + (branches - 1) * answer))
        return self.pairs or tuple(rows)

    @cached_property
    def step_rows(self) -> int:
        """How many rows of `seq_len` a step's tokens fill."""
        if not self.row_sharing:
            return math.ceil(self.step_tokens / self.seq_len)
        # Some of the room that sharing frees is kept, so that a larger step need not compute the prefix twice.
        tokens = min(self.step_tokens + 2 * self._step_deviation, self._step_tokens_by_row)
        return math.ceil(max(tokens, self.whole_step_tokens / self.row_sharing) / self.seq_len)

    @cached_property
    def largest_step_tokens(self) -> int:
        """Hardly any step has more: this is three standard deviations above the mean of rows that share nothing."""
        return min(self._step_tokens_by_row + math.ceil(3 * self._step_deviation), self.step_examples * self.seq_len)

    @cached_property
    def _step_deviation(self) -> float:
        """The standard deviation of a step's tokens."""
        return float(np.std(self.lengths or 0)) * math.sqrt(self.batch_size) * self.objective.branches

    def attention_span(self, layer: LayerShape) -> float:
        """The length of the sequence that the average token is in. Attention's cost grows with it."""
        window = layer.config.attention.window if layer.config.attention else None
        # A causal token sees half of its sequence on average, so a window is like a sequence of twice its size.
        return min(self._sequence_span, 2 * window) if window else self._sequence_span

    @cached_property
    def _sequence_span(self) -> float:
        lengths = np.array(self.lengths or [self.seq_len], float)
        return float((lengths**2).sum() / lengths.sum())  # a sequence counts once for each of its tokens

    @cached_property
    def update_flops(self) -> float:
        """The matmuls of the optimizer's step. Only Muon and Shampoo have any."""
        matrices = []
        for spec in self.model_spec.trained.values():
            if spec.role == "matrix":  # or a stack of experts' matrices
                matrices += [sorted(spec.dims[-2:])] * math.prod(spec.dims[:-2])
        if self.optimizer.name == "muon":
            # A round is X @ X.T, the square of that, and a product with X again.
            return sum(NEWTON_SCHULZ_ROUNDS * (4 * short**2 * long + 2 * short**3) for short, long in matrices)
        if self.optimizer.name == "shampoo":
            # Each block has a statistic and a preconditioner on both sides, and now and then two new inverse roots.
            shampoo = self.optimizer.shampoo
            products = 4 + 2 * EIGH_PRODUCTS / shampoo.every
            return sum(2 * short * long * min(shampoo.block, long) * products for short, long in matrices)
        return 0.0

    @property
    def image_tokens(self) -> int:
        """How many tokens the largest image becomes."""
        image_grid = self.model_spec.config.image_grid
        if image_grid is None or self.patches is None:
            return 0
        return self.patches.largest_image // image_grid.unit_patches * image_grid.unit_tokens

    # The layers, and which of them each pass goes through if `recompute` of them are checkpointed.

    @cached_property
    def layers(self) -> tuple[LayerShape, ...]:
        storage = "bfloat16" if self.optimizer.compensated else self.narrowed_to or "float32"
        return layer_shapes(self.model_spec, storage)

    @cached_property
    def backward_layers(self) -> tuple[LayerShape, ...]:
        return self.layers[self.model_spec.first_trained :]

    def forward_layers(self, recompute: int) -> tuple[LayerShape, ...]:
        """A checkpointed layer appears again. So do all of them, if a first pass counts the tokens of each expert."""
        counting = self.layers if self.model_spec.balanced_experts else ()
        return counting + self.layers + self.backward_layers[:recompute]

    # The size of the model.

    @cached_property
    def trained_parameters(self) -> int:
        return sum(spec.size for spec in self.model_spec.trained.values())

    @cached_property
    def active_layers(self) -> int:
        """How many layers the backward pass reaches."""
        return self.model_spec.config.num_layers - self.model_spec.first_trained

    @cached_property
    def layer_weights(self) -> int:
        """How many weights the linear maps of all the layers have together."""
        return sum(layer.weights for layer in self.layers)

    @cached_property
    def largest_matrix(self) -> int:
        """How many weights the largest linear map of a layer has."""
        return max(layer.largest_matrix for layer in self.layers)

    @cached_property
    def head_weights(self) -> int:
        """How many weights the head has. The embedding has as many."""
        return self.model_spec.config.vocab_size * self.model_spec.config.width

    @cached_property
    def largest_trained(self) -> int:
        """How many values the largest trained tensor has."""
        return max((spec.size for spec in self.model_spec.trained.values()), default=0)

    @cached_property
    def trained_shapes(self) -> tuple[tuple[TensorSpec, int], ...]:
        """Each kind of trained tensor, and how many there are of it."""
        return tuple(Counter(self.model_spec.trained.values()).items())

    @cached_property
    def tower_weights(self) -> int:
        return sum(spec.size for spec in self.model_spec.tower.values())

    @cached_property
    def tower_sizes(self) -> TowerSizes:
        """Read from the tower's linear maps, because each family's config has its own names for these."""
        tower = self.model_spec.config.tower
        assert tower
        # Qwen's merger comes after the layers, and has numbered modules of its own.
        modules = [module for module in tower.linears if "merger" not in module]
        first_layer = [module for module in modules if layer_of(module) == 0 and ".0." in module]
        if not first_layer:  # the unified Gemma 4 only projects its patches
            sizes = [size for linear in tower.linears.values() for size in (linear.inputs, linear.outputs)]
            return TowerSizes(width=min(sizes), mlp_width=max(sizes), num_layers=0)
        input_widths = [tower.linears[module].inputs for module in first_layer]
        return TowerSizes(
            width=min(input_widths),
            mlp_width=max(input_widths),
            num_layers=max(layer_of(module) for module in modules) + 1,
        )

    # Bytes that are held for the whole run.

    @cached_property
    def trained_bytes(self) -> int:
        """The size of the trained weights. Their gradients take as much again."""
        specs = self.model_spec.trained.values()
        return sum(spec.size * np.dtype(self.optimizer.storage(spec)).itemsize for spec in specs)

    @cached_property
    def state_bytes(self) -> int:
        """The size of the optimizer's state."""
        total = 0
        for spec in self.model_spec.trained.values():
            for dims, dtype in self.optimizer.state(spec).values():
                total += math.prod(dims) * np.dtype(dtype).itemsize
        return total

    @cached_property
    def offloaded_optimizer(self) -> dict[str, OffloadedOptimizer]:
        """By precision, what takes the place of `trained_bytes` and `state_bytes` under `Offload.optimizer`."""
        precisions = ("float32", "bfloat16", "float16")
        return {precision: offloaded_optimizer(self.model_spec, self.optimizer, precision) for precision in precisions}

    @cached_property
    def frozen_bytes(self) -> dict[int, int]:
        """The size of the tensors that are not trained, by the bytes of the type that matmuls use."""
        return self._frozen_bytes_of([name for name, spec in self.model_spec.tensors.items() if not spec.trained])

    @property
    def checkpoint_bytes(self) -> int:
        # A full fine-tune saves its frozen tower too, and a LoRA run leaves its frozen weights in the base model.
        frozen = 0 if self.model_spec.lora else self.frozen_bytes[FLOAT32]
        return self.trained_bytes + self.state_bytes + frozen

    # Bytes that can be streamed. Like `frozen_bytes`, they go by the bytes of a weight that is not quantized.

    @cached_property
    def streamable_layer_bytes(self) -> dict[int, tuple[int, ...]]:
        """For each layer, the size of its frozen matrices."""
        layers = [self._frozen_bytes_of(names) for names in layer_matrices(self.model_spec)]
        return {itemsize: tuple(layer[itemsize] for layer in layers) for itemsize in (HALF, FLOAT32)}

    @cached_property
    def table_bytes(self) -> dict[int, int]:
        """The size of the frozen embeddings and head."""
        return self._frozen_bytes_of(table_tensors(self.model_spec))

    @cached_property
    def head_bytes(self) -> dict[int, int]:
        """The size of the frozen head alone."""
        prefix = f"{self.model_spec.head}."
        return self._frozen_bytes_of([name for name in table_tensors(self.model_spec) if name.startswith(prefix)])

    @cached_property
    def stored_itemsize(self) -> int:
        """The bytes of a weight in the base's files, as far as its config tells."""
        hf_config = self.model_spec.config.hf_config
        return itemsize_of(hf_config.get("dtype") or hf_config.get("torch_dtype") or "bfloat16")

    def _frozen_bytes_of(self, names: list[str]) -> dict[int, int]:
        specs = [self.model_spec.tensors[name] for name in names]
        return {itemsize: bytes_when_frozen(specs, itemsize) for itemsize in (HALF, FLOAT32)}


def _sample_pairs(train: Dataset) -> tuple[RowTokens, ...]:
    rows = by_row(train.step(1, SAMPLED_ROWS, seed=0))
    return tuple(RowTokens(count_tokens(row), Batch.of(row, share=True).computed_tokens) for row in rows)


def _sample_common_prefix(train: Dataset, batch_size: int) -> float:
    if batch_size == 1:
        return 0.0
    steps = range(1, min(math.ceil(PREFIX_ROWS / batch_size), len(train) // batch_size) + 1)
    return float(np.mean([common_prefix(train.step(step, min(batch_size, SAMPLED_ROWS), seed=0)) for step in steps]))


def itemsize_of(precision: str) -> int:
    return FLOAT32 if precision == "float32" else HALF


def bytes_when_frozen(specs: Iterable[TensorSpec], itemsize: int) -> int:
    """What an engine needs to hold these tensors untrained, if its matmuls use a type of `itemsize` bytes."""
    total = 0
    for spec in specs:
        if spec.role in ("embedding", "head", "matrix", "table"):
            total += spec.size * itemsize
        elif spec.role == "levels":  # the scales and biases of a quantized matrix
            total += spec.size * HALF
        else:  # float32 vectors, and the 32-bit words that hold quantized codes
            total += spec.size * FLOAT32
    return total


def _count_patches(image_grid: ImageGrid, train: Dataset, val: Dataset) -> ImagePatches | None:
    def patches_by_image(data: Dataset) -> list[int]:
        images = [image for example in data.image_refs_by_example() for image in example]
        return [image_grid.units(image) * image_grid.unit_patches for image in images]

    train_patches = patches_by_image(train)
    all_patches = train_patches + patches_by_image(val)
    if not all_patches:
        return None
    return ImagePatches(largest_image=max(all_patches), per_example=sum(train_patches) // len(train))
