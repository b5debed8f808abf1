"""Choosing the fastest way to compute a step that fits. The choice follows rules, never a timing."""

import itertools
import math
from dataclasses import replace

from homespun.backends.engine import Tactics
from homespun.errors import InputError
from homespun.machine.devices import Device, Precision
from homespun.machine.table import rated_ceiling
from homespun.planning.memory import holds_scores, memory_parts
from homespun.planning.speed import step_seconds
from homespun.planning.work import Work
from homespun.settings.schema import Settings
from homespun.units import round_up

HEADROOM = 1.05  # the most by which a prediction is expected to fall short
COMPILE_SECONDS = 40.0


def choose_tactics(work: Work, device: Device, settings: Settings) -> Tactics:
    """The fastest that fit with room to spare; failing that, those that need the least memory."""
    ladder = candidates(work, device, settings)
    roomy = (tactics for tactics in ladder if peak_bytes(work, device, tactics) * HEADROOM <= device.budget)
    return next(roomy, None) or min(ladder, key=lambda tactics: peak_bytes(work, device, tactics))


def leaner_tactics(work: Work, device: Device, settings: Settings, tactics: Tactics) -> Tactics | None:
    """After memory ran out: the fastest that need clearly less, whatever micro-batch was asked for."""
    free = settings.but(micro_batch=None, recompute="auto", compile="on" if tactics.compile else "off")
    peaks = {each: peak_bytes(work, device, each) for each in candidates(work, device, free)}
    now, least = peak_bytes(work, device, tactics), min(peaks.values())
    return next((each for each, peak in peaks.items() if peak < now and peak <= least + 0.6 * (now - least)), None)


def peak_bytes(work: Work, device: Device, tactics: Tactics) -> int:
    return sum(memory_parts(work, device, tactics).values())


def candidates(work: Work, device: Device, settings: Settings) -> list[Tactics]:
    """Every way that the settings allow, the fastest first."""
    precision = choose_precision(settings.precision, device, work.network.shape.width)
    rows = [min(settings.micro_batch, work.batch_size)] if settings.micro_batch else _micro_batches(work, device)
    chunks, layers = _loss_chunks(work, device), _recomputations(work, settings.recompute)
    compiles = [settings.compile == "on"]
    if settings.compile == "auto" and _compiling_pays(work, device, Tactics(precision, rows[-1], chunks[0], layers[0])):
        compiles.append(True)
    shape = work.network.shape
    if shape.foreign or (device.backend == "mlx" and shape.pattern):  # MLX's graph would hold one batch's layout
        compiles = [False]
    block = round_up(settings.attention_block, 128 if device.kind == "cuda" else 1)  # flex_attention's tiles
    blockwise = [False, True] if holds_scores(work, device) and work.seq_len > block and not shape.foreign else [False]
    groups = [8192, 0] if work.patches and device.kind != "cpu" else [0]  # one image fills a CPU
    every = (
        Tactics(precision, *each, settings.image_cache)
        for each in itertools.product(rows, chunks, layers, compiles, blockwise, [block], groups)
    )
    ceiling = rated_ceiling(device, precision)
    return sorted(every, key=lambda tactics: step_seconds(work, device, tactics, ceiling))


def _micro_batches(work: Work, device: Device) -> list[int]:
    # Past these sizes a pass gets no faster: a CPU's caches overflow, and a GPU is full.
    tokens = {"cpu": 512 * max(device.threads, 2), "metal": 2**13, "cuda": 2**16}[device.kind]
    most = min(max(tokens // work.seq_len, 1), work.step_rows)
    # For each number of passes, the size that splits the step most evenly; and of many such sizes, a selection.
    passes = {math.ceil(work.step_rows / size) for size in range(1, most + 1)}
    sizes = sorted(math.ceil(work.step_rows / count) for count in passes)
    return sizes[:-12:4] + sizes[-12:]


def _loss_chunks(work: Work, device: Device) -> list[int]:
    """A longer chunk reads the head less often, until its logits outgrow a CPU's cache or take a GPU's room."""
    shape = work.network.shape
    if device.kind == "cpu":
        longest = 512 if shape.width >= 256 and shape.vocab_size <= 2**14 else 256
    else:
        longest = 4096 if shape.vocab_size <= 2**15 else 2048 if shape.vocab_size <= 2**16 else 1024
    return [longest >> halvings for halvings in range(7) if longest >> halvings >= 64]


def _recomputations(work: Work, asked: str | int) -> list[int]:
    if isinstance(asked, int):
        return [min(asked, work.active_layers)]
    return {"auto": list(range(work.active_layers + 1)), "on": [work.active_layers], "off": [0]}[asked]


def _compiling_pays(work: Work, device: Device, tactics: Tactics) -> bool:
    # On a CPU, neither MLX nor LoRA gains measurably. MLX and MPS keep a graph for every shape of batch.
    if (device.kind == "cpu" and (device.backend == "mlx" or work.network.lora)) or (work.lengths and not device.packs):
        return False
    ceiling = rated_ceiling(device, tactics.precision)
    eager, compiled = (step_seconds(work, device, replace(tactics, compile=on), ceiling) for on in (False, True))
    return (work.steps or (work.minutes or 0) * 60 / eager) * (eager - compiled) > 2 * COMPILE_SECONDS


def choose_precision(asked: str, device: Device, width: int) -> Precision:
    if asked == "auto":
        # A narrow model on a CPU spends most of its time outside matmuls, so it keeps float32's accuracy.
        return "float32" if device.half is None or (device.kind == "cpu" and width < 256) else device.half
    if asked == "bfloat16" and device.kind == "cuda" and device.half != "bfloat16":
        raise InputError(f"precision bfloat16 needs an Ampere card or newer, and {device.label} is older. Use auto.")
    return asked  # type: ignore[return-value]
