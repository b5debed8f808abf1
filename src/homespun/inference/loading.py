"""Loading a model onto a device, to score or to generate with."""

import logging
from dataclasses import replace
from pathlib import Path

from homespun.backends.engine import Engine, ExecutionConfig, open_engine
from homespun.errors import InputError
from homespun.hardware.devices import Device, Precision
from homespun.loading.pretrained import Pretrained
from homespun.model.spec import ModelSpec
from homespun.offload.bandwidths import measured_bandwidths
from homespun.offload.base_files import BaseFiles
from homespun.planning.budget import single_device
from homespun.planning.execution import choose_precision
from homespun.planning.inference import PASS_TOKENS, InferencePlanner
from homespun.planning.memory import SCORING_TOKENS
from homespun.planning.offload_cost import describe
from homespun.planning.offloading import Traffic
from homespun.selftest.trial import Trial
from homespun.selftest.verdicts import without_failed_copies, without_failed_paths
from homespun.settings.schema import Settings
from homespun.settings.validation import validate_settings
from homespun.storage.disks import free_space
from homespun.storage.files import cache_folder
from homespun.units import size

log = logging.getLogger(__name__)

IMAGE_CACHE_BYTES = 10**9  # of disk, so that a chat does not encode its images again at every turn


def load_engine(
    model: Pretrained,
    device: str = "auto",
    precision: str = "auto",
    seq_len: int = SCORING_TOKENS,
    memory_limit: str | int | None = None,
    offload: str = "auto",
) -> Engine:
    """An engine without an optimizer. `seq_len` is the longest sequence that it will score."""
    settings = validate_settings(
        {"device": device, "precision": precision, "memory_limit": memory_limit, "offload": offload}
    )
    require_streamable(model, settings.offload)
    target = single_device(settings.device, model.model_spec, settings)
    planner, execution = plan_engine(model, target, settings, seq_len)
    target = tested_device(model, planner, execution)
    execution = replace(execution, image_cache=IMAGE_CACHE_BYTES, kv_cache=planner.cache_budget(execution))
    return load_planned(model, target, execution, planner.peak_with_slots(execution), base_files(model))


def plan_engine(
    model: Pretrained, target: Device, settings: Settings, seq_len: int
) -> tuple[InferencePlanner, ExecutionConfig]:
    """Raises InputError if the model does not fit."""
    has_runs_limit = not settings.memory_limit and 0 < model.offload_limit < target.budget
    if has_runs_limit:
        target = replace(target, budget=model.offload_limit)

    planner = InferencePlanner(model.model_spec, target, seq_len, stored_dtype=model.stored_dtype)
    execution = planner.choose(_precisions(settings.precision, target, model.model_spec), settings.offload)
    if not planner.fits(execution):
        raise _does_not_fit(model, planner, execution, settings.offload, bool(settings.memory_limit or has_runs_limit))
    if shortage := disk_shortage(base_files(model), execution):
        raise InputError(f"{shortage}. Free some space, or set HOMESPUN_CACHE to a folder on another disk.")
    if execution.offload:
        _announce_streaming(model, planner, execution, has_runs_limit)
    return planner, execution


def tested_device(model: Pretrained, planner: InferencePlanner, execution: ExecutionConfig) -> Device:
    """The plan's device, without the fast paths that fail their self-test."""
    return without_failed_paths(planner.device, Trial.like(planner.device, model.model_spec, execution.precision))


def load_planned(model: Pretrained, device: Device, execution: ExecutionConfig, peak: int, files: BaseFiles) -> Engine:
    model_spec = files.model_spec if execution.offload else model.model_spec
    device = without_failed_copies(device, execution.offload, execution.precision)
    engine = open_engine(device, model_spec, execution, base_files=files)
    if device.backend == "mlx":  # its cache of freed buffers would otherwise grow to fill the machine
        engine.set_memory_limit(device.budget, peak)
    engine.load_tensors(model.tensors(leave_out=set(execution.offload.streamed_names(model_spec))))
    return engine


def base_files(model: Pretrained, scratch: Path | None = None) -> BaseFiles:
    """Those of a run's base, or of the model itself if it has no adapters."""
    if model.base:
        return BaseFiles(model.base, model.model_spec, scratch)
    return BaseFiles(model, replace(model.model_spec, frozen=True), scratch)


def disk_shortage(files: BaseFiles, execution: ExecutionConfig) -> str | None:
    """Why the disk has no room for what must be packed, if it has none."""
    needed = files.bytes_to_pack(execution.offload.streamed_names(files.model_spec)) if execution.offload else 0
    folder = files.scratch or cache_folder()
    if needed == 0 or needed <= free_space(folder):
        return None
    return f"Streaming the model takes {size(needed)} of disk in {folder}, which has {size(free_space(folder))} free"


def require_streamable(model: Pretrained, offload: str) -> None:
    if offload == "on" and model.model_spec.config.library:
        raise InputError(
            f"offload is on, but a library computes {model.name}, and only Homespun's own decoder can be streamed. "
            "Use --offload auto."
        )


def _precisions(requested: str, device: Device, model_spec: ModelSpec) -> list[Precision]:
    """Those that may be used, the preferred one first."""
    if requested == "auto" and device.kind == "cpu":
        return ["float32", "bfloat16"]  # scoring and sampling are short, so they keep float32's accuracy where it fits
    if requested == "auto" and device.kind == "metal":
        return ["bfloat16"]  # even where it is emulated: a score that overflowed float16 would be worse than a slow one
    return [choose_precision(requested, device, model_spec.config)]


def _does_not_fit(
    model: Pretrained, planner: InferencePlanner, execution: ExecutionConfig, offload: str, is_limited: bool
) -> InputError:
    device = planner.device
    need = f"{model.name} needs {size(planner.peak(execution))} of memory"
    if execution.offload:
        need += " even with its layers streamed"
    if is_limited:
        problem = f"{need}, and memory_limit is {size(device.budget)}."
        advice = "a larger --memory-limit"
    else:
        problem = f"{need}, and {device.name} holds {size(device.budget)} without swapping."
        advice = "another --device"
    if offload == "off" and not model.model_spec.config.library:
        advice += ", or --offload auto"
    return InputError(f"{problem} Use a quantized or smaller model, or {advice}.")


def _announce_streaming(
    model: Pretrained, planner: InferencePlanner, execution: ExecutionConfig, has_runs_limit: bool
) -> None:
    device = planner.device
    read = planner.bytes_read(execution)
    traffic = Traffic(disk_read=read if execution.offload.weights_in == "disk" else 0, to_card=read)
    budget = f"the run's --memory-limit of {size(device.budget)}" if has_runs_limit else size(device.budget)
    log.info(
        "Offloading within %s: %s. That reads %s, in about %.2g s, for each token generated or %s tokens scored.",
        budget,
        describe(execution.offload, model.model_spec.config.num_layers),
        size(read),
        traffic.seconds(measured_bandwidths(device, model)),
        f"{max(PASS_TOKENS, planner.seq_len):,}",
    )
