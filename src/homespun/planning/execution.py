"""Choosing the fastest way to compute a step that fits in memory.

The choice follows from estimates and never from a timing, so the same run gets the same choice every time.
"""

import itertools
import math
from bisect import bisect_right
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import cast

from homespun.backends.costs import AttentionPath, ExecutionOptions, costs_for
from homespun.backends.engine import ExecutionConfig
from homespun.backends.workload import Workload
from homespun.errors import InputError
from homespun.hardware.devices import Device, Precision
from homespun.hardware.known_devices import rated_roofline
from homespun.model.architecture import ModelConfig
from homespun.planning.memory import memory_parts, requires_blockwise
from homespun.planning.offload_search import OffloadCandidates, fewest
from homespun.planning.offloading import fits_in_ram
from homespun.planning.sampling import sampling_bytes, slot_counts
from homespun.planning.speed import sampling_seconds, training_seconds
from homespun.settings.schema import Settings
from homespun.units import round_up

HEADROOM = 1.05  # the real peak is expected to be at most this much above the estimate
MIN_LOSS_CHUNK = 64
PREFIX_ROOM = 4  # a micro-batch may always have this many times the tokens of the rows' common prefix
MLP_TILES = (4096, 2048, 512, 256)  # in tokens
# On a GPU, a config that is this much slower is as good as the fastest, and its spare memory is worth more.
NEARLY_AS_FAST = 1.03
# After running out of memory, the next try gives up at least this share of the memory that can be given up. A small
# step would probably run out again, and a large one would cost speed for nothing.
SHRINK_SHARE = 0.4
SLOTS_SHARE = 0.25  # of the budget, which a run that offloads keeps for sampling
# Families whose activations exceed float16's largest value, 65,504. Scaling the loss cannot help a forward pass.
# Each stands for every `model_type` that begins with it.
BEYOND_FLOAT16 = ("gemma3", "gemma4", "qwen3_5")


@dataclass(frozen=True)
class Candidates:
    """Every config that the settings and the back end allow. There are thousands, so few of them are estimated.

    Each further checkpointed layer costs time and, from the second on, saves memory. So their number is bisected.
    """

    bases: list[ExecutionConfig]  # one for each combination of the other choices. Of equals, the earliest is taken
    recompute_counts: list[int]  # ascending
    peak: Callable[[ExecutionConfig], int]
    seconds: Callable[[ExecutionConfig], float]

    def fastest(self, max_bytes: float) -> ExecutionConfig | None:
        fitting = [self._fewest_recomputed(base, max_bytes) for base in self.bases]
        return min(filter(None, fitting), key=self.seconds, default=None)

    def leanest(self, max_seconds: float) -> ExecutionConfig:
        """At least one config must be this fast."""
        in_time = [execution for base in self.bases for execution in self._fewest_and_most(base, max_seconds)]
        leanest = min(in_time, key=self.peak)
        # Once the optimizer's step is the peak, checkpointing more layers saves nothing.
        as_lean = self.fastest(max_bytes=self.peak(leanest)) or leanest
        return min(as_lean, leanest, key=self.seconds)

    def _fewest_recomputed(self, base: ExecutionConfig, max_bytes: float) -> ExecutionConfig | None:
        def fits(count: int) -> bool:
            return self.peak(replace(base, recompute=count)) <= max_bytes

        count = fewest(self.recompute_counts, fits)
        return None if count is None else replace(base, recompute=count)

    def _fewest_and_most(self, base: ExecutionConfig, max_seconds: float) -> list[ExecutionConfig]:
        """The two ends of the range of checkpointed layers that is fast enough. One of them needs the least memory."""

        def seconds(count: int) -> float:
            return self.seconds(replace(base, recompute=count))

        counts = self.recompute_counts
        if max_seconds < math.inf:  # estimating the time takes longer than estimating the memory
            if seconds(counts[0]) > max_seconds:
                return []
            counts = counts[: bisect_right(counts, max_seconds, key=seconds)]
        return [replace(base, recompute=counts[0]), replace(base, recompute=counts[-1])]


def choose_execution(workload: Workload, device: Device, settings: Settings) -> ExecutionConfig:
    """The best config of the first stage that has one that fits. If none has, the leanest of all."""
    too_large = []
    for candidates in _stages(workload, device, settings):
        execution = _with_best_slots(workload, device, _best(candidates, device))
        if fits(workload, device, execution):
            return execution
        too_large.append(execution)
    return min(too_large, key=partial(peak_bytes, workload, device))


def _best(candidates: Candidates | OffloadCandidates, device: Device) -> ExecutionConfig:
    """Of the configs that fit with room to spare, the leanest that is nearly the fastest. If none fits, the leanest."""
    fastest = candidates.fastest(max_bytes=device.budget / HEADROOM)
    if fastest is None:
        return candidates.leanest(max_seconds=math.inf)
    # A CPU's sizes are tuned to its caches, more finely than the estimates can tell. And where layers are streamed,
    # spare memory is better spent on keeping more of them.
    if device.kind == "cpu" or isinstance(candidates, OffloadCandidates):
        return fastest
    return candidates.leanest(max_seconds=candidates.seconds(fastest) * NEARLY_AS_FAST)


def _with_best_slots(workload: Workload, device: Device, execution: ExecutionConfig) -> ExecutionConfig:
    """Sampling and the passes take turns in the same memory, so its slots are chosen after all the rest."""
    if not workload.objective.samples:
        return execution
    max_bytes = max(device.budget / HEADROOM, peak_bytes(workload, device, replace(execution, generation_slots=1)))
    choices = (replace(execution, generation_slots=slots) for slots in slot_counts(workload))
    fitting = [choice for choice in choices if peak_bytes(workload, device, choice) <= max_bytes]
    roofline = rated_roofline(device, execution.precision)
    return min(fitting, key=partial(sampling_seconds, workload, device, roofline=roofline))


def fewer_slots(workload: Workload, execution: ExecutionConfig) -> ExecutionConfig | None:
    """After sampling ran out of memory: at most half the slots, or None if there was only one."""
    slots = next((slots for slots in slot_counts(workload) if slots <= execution.generation_slots / 2), None)
    return replace(execution, generation_slots=slots) if slots else None


def smaller_execution(
    workload: Workload, device: Device, settings: Settings, execution: ExecutionConfig
) -> ExecutionConfig | None:
    """After `execution` ran out of memory: the fastest config that needs clearly less, or None if none needs less.

    This overrides the micro-batch and the gradient checkpointing that the user asked for. The slots stay.
    """
    if workload.objective.samples:  # their memory must not hide what the passes can give up
        passes = replace(workload, objective=replace(workload.objective, max_new_tokens=0))
        smaller = smaller_execution(passes, device, settings, replace(execution, generation_slots=0))
        return smaller and replace(smaller, generation_slots=execution.generation_slots)
    unpinned = settings.replace(
        micro_batch=None, recompute="auto", compile="on" if execution.compile else "off", precision=execution.precision
    )
    current = peak_bytes(workload, device, execution)
    for candidates in _stages(workload, device, unpinned):
        lowest = candidates.peak(candidates.leanest(max_seconds=math.inf))
        target = lowest + (1 - SHRINK_SHARE) * (current - lowest)
        if smaller := candidates.fastest(max_bytes=min(target, current - 1)):
            return smaller
    return None


def fits(workload: Workload, device: Device, execution: ExecutionConfig) -> bool:
    return peak_bytes(workload, device, execution) <= device.budget and fits_in_ram(workload, device, execution)


def offload_obstacle(workload: Workload) -> str | None:
    """Why this run cannot offload, if it cannot."""
    if workload.model_spec.config.library:
        return "only Homespun's own decoder offloads, and transformers or mlx-lm computes this model"
    if workload.shards > 1:
        return "the layers are sharded (--shard), and FSDP and offloading do not combine"
    return None


def peak_bytes(workload: Workload, device: Device, execution: ExecutionConfig) -> int:
    return sum(memory_parts(workload, device, execution).values())


def choose_precision(asked: str, device: Device, config: ModelConfig) -> Precision:
    if asked == "auto":
        precision = costs_for(device).auto_precision(config.width)
        if precision == "float16" and config.hf_config.get("model_type", "").startswith(BEYOND_FLOAT16):
            return "bfloat16" if supports_precision(device, "bfloat16") else "float32"
        return precision
    if not supports_precision(device, asked):
        raise InputError(
            f"precision bfloat16 needs an Ampere or RDNA 3 GPU or a newer one, and {device.label} is older. "
            "Use --precision auto."
        )
    return cast(Precision, asked)


def supports_precision(device: Device, precision: str) -> bool:
    """CPUs and Macs emulate the types that they lack."""
    return precision != "bfloat16" or device.kind != "cuda" or device.half == "bfloat16"


def _stages(workload: Workload, device: Device, settings: Settings) -> Iterator[Candidates | OffloadCandidates]:
    """Ever leaner sets of configs: the plain ones, those with MLP tiles, and those that offload."""
    plain = _candidates(workload, device, settings)
    tiles = _mlp_tiles(workload, plain.bases)
    obstacle = offload_obstacle(workload)
    if settings.offload == "on" and obstacle:
        raise InputError(f"offload cannot be on: {obstacle}. Use --offload auto.")

    if settings.offload != "on":
        yield plain
        if tiles:
            yield replace(plain, bases=[replace(base, mlp_tile=tile) for tile in tiles for base in plain.bases])
    if settings.offload != "off" and not obstacle:
        yield OffloadCandidates(
            workload,
            device,
            [_with_room_to_sample(workload, device, base) for base in plain.bases],
            plain.recompute_counts,
            tiles,
            plain.peak,
            plain.seconds,
            everything=settings.offload == "on",
        )


def _with_room_to_sample(workload: Workload, device: Device, base: ExecutionConfig) -> ExecutionConfig:
    """Sampling reads the streamed weights for every token, so slots are worth more than resident layers."""
    if not workload.objective.samples:
        return base
    choices = (replace(base, generation_slots=slots) for slots in slot_counts(workload))
    return next((each for each in choices if sampling_bytes(workload, each) <= SLOTS_SHARE * device.budget), base)


def _candidates(workload: Workload, device: Device, settings: Settings) -> Candidates:
    options = costs_for(device).options(workload)
    precision = choose_precision(settings.precision, device, workload.model_spec.config)
    attention_block = round_up(settings.attention_block, options.attention_block_multiple)
    micro_batches = _micro_batch_sizes(workload, options, settings.micro_batch)
    loss_chunks = _loss_chunks(options)
    recompute_counts = _recompute_counts(workload, settings.recompute)
    attention_paths = _attention_paths(workload, device, options, attention_block)
    roomiest = ExecutionConfig(
        precision=precision, micro_batch=micro_batches[-1], loss_chunk=loss_chunks[0], recompute=recompute_counts[0]
    )
    compile_choices = _compile_choices(workload, device, options, settings.compile, roomiest)

    combinations = itertools.product(
        micro_batches, loss_chunks, compile_choices, attention_paths, options.image_patches
    )
    bases = [
        ExecutionConfig(
            precision=precision,
            micro_batch=micro_batch,
            loss_chunk=loss_chunk,
            compile=compiled,
            attention=attention,
            attention_block=attention_block,
            image_patches=image_patches,
            image_cache=settings.image_cache,
            generation_slots=1 if workload.objective.samples else 0,  # see `_with_best_slots`
            row_sharing=workload.row_sharing,
        )
        for micro_batch, loss_chunk, compiled, attention, image_patches in combinations
    ]
    return Candidates(
        bases,
        recompute_counts,
        peak=cache(partial(peak_bytes, workload, device)),
        seconds=cache(partial(training_seconds, workload, device, roofline=rated_roofline(device, precision))),
    )


def _micro_batch_sizes(workload: Workload, options: ExecutionOptions, asked: int | None) -> list[int]:
    """In rows, the smallest first."""
    if asked:
        return [min(asked, workload.step_examples)]
    rows = workload.step_rows
    # A pair that no micro-batch holds takes a further forward pass.
    for_a_pair = math.ceil(max(workload.row_sizes) / workload.seq_len) if workload.objective.joint_branches else 1
    rows = max(rows, for_a_pair)
    # Each micro-batch computes the rows' common prefix again, so there must be room for much else.
    for_a_prefix = math.ceil(PREFIX_ROOM * workload.common_prefix / workload.seq_len) if workload.row_sharing else 1
    largest = min(max(options.max_micro_batch_tokens // workload.seq_len, for_a_pair, for_a_prefix), rows)
    # For each number of micro-batches, only the size that splits the step most evenly is worth trying.
    counts = {math.ceil(rows / size) for size in range(1, largest + 1)}
    sizes = sorted({for_a_pair, *(math.ceil(rows / count) for count in counts)})
    # To keep planning quick, try the twelve largest and every fourth of the others.
    return sizes[:-12:4] + sizes[-12:]


def _loss_chunks(options: ExecutionOptions) -> list[int]:
    """The longest first, and then each half as long."""
    chunks = [options.max_loss_chunk]
    while chunks[-1] // 2 >= MIN_LOSS_CHUNK:
        chunks.append(chunks[-1] // 2)
    return chunks


def _mlp_tiles(workload: Workload, bases: list[ExecutionConfig]) -> list[int]:
    """Those that divide even the smallest micro-batch, the largest first."""
    if workload.model_spec.config.library:  # it brings its own MLP
        return []
    tokens = workload.seq_len * min(base.micro_batch for base in bases)
    return [tile for tile in MLP_TILES if tile < tokens]


def _recompute_counts(workload: Workload, asked: str | int) -> list[int]:
    """How many layers may use gradient checkpointing, the fewest first."""
    if isinstance(asked, int):
        return [min(asked, workload.active_layers)]
    if asked == "on":
        return [workload.active_layers]
    if asked == "off":
        return [0]
    return list(range(workload.active_layers + 1))


def _attention_paths(
    workload: Workload, device: Device, options: ExecutionOptions, attention_block: int
) -> list[AttentionPath]:
    config = workload.model_spec.config
    if requires_blockwise(config, device, workload.seq_len):
        return ["blockwise"]
    if config.library:  # it brings its own attention
        return ["fused"]
    if options.fused_attention_keeps_scores and workload.seq_len > attention_block:
        return ["fused", "blockwise"]
    return ["fused"]


def _compile_choices(
    workload: Workload, device: Device, options: ExecutionOptions, asked: str, execution: ExecutionConfig
) -> list[bool]:
    if not options.can_compile:
        return [False]
    if asked == "on":
        return [True]
    if asked == "auto" and options.compile_may_pay and _compiling_pays(workload, device, options, execution):
        return [False, True]  # the compiler needs memory too, so a tight budget may still go without it
    return [False]


def _compiling_pays(workload: Workload, device: Device, options: ExecutionOptions, execution: ExecutionConfig) -> bool:
    """Whether the whole run saves clearly more time than compiling takes."""
    roofline = rated_roofline(device, execution.precision)
    eager_seconds = training_seconds(workload, device, replace(execution, compile=False), roofline)
    compiled_seconds = training_seconds(workload, device, replace(execution, compile=True), roofline)
    steps = workload.steps or (workload.minutes or 0) * 60 / eager_seconds
    return steps * (eager_seconds - compiled_seconds) > 2 * options.compile_seconds
