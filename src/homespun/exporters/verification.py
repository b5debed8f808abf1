"""Reading an export back, and checking that it gives the trained model's logits."""

import gc
import logging
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Literal

import numpy as np

from homespun.backends.engine import ExecutionConfig
from homespun.backends.mlx_lm_agreement import mlx_lm_objection
from homespun.errors import HomespunError
from homespun.exporters.adapters import joined_spec
from homespun.exporters.gguf_adapter import read_gguf_adapter
from homespun.exporters.gguf_reading import GgufTensors
from homespun.exporters.library_readers import mlx_lm_logits, transformers_logits
from homespun.hardware.devices import Device, find_device, installed
from homespun.hardware.limits import available_memory
from homespun.hardware.memory import release_heap
from homespun.inference.loading import base_files, disk_shortage, load_planned
from homespun.loading.adapters import Adapter, AdapterTensors
from homespun.loading.pretrained import Pretrained
from homespun.loading.sources import open_model
from homespun.model.hf_info import CODE
from homespun.model.spec import ModelSpec
from homespun.offload.base_files import BaseFiles
from homespun.planning.inference import InferencePlanner
from homespun.planning.offload_cost import describe
from homespun.selftest.trial import Trial
from homespun.selftest.verdicts import without_failed_paths
from homespun.storage.safetensors_io import Array
from homespun.units import size

log = logging.getLogger(__name__)

PROMPT = "User: What did the weaver say about the 12 bolts of cloth, and why?\nAssistant: She said that"
PAST_WINDOW = 128  # how many tokens longer than a window the prompt is made
MODEL_FORMATS = ("hf", "mlx")  # the folders that hold a whole model
# The largest error allowed in the logits, as a share of their standard deviation. These are set by hand to lie above
# each type's rounding error. An unrelated model, as wrong weights would give, scores UNRELATED_ERROR.
TOLERANCES = {
    "float32": 2e-3,
    "float16": 0.05,
    "bfloat16": 0.2,
    "q8_0": 0.2,
    "q6_k": 0.5,
    "q5_k_m": 0.7,
    "q4_k_m": 0.9,
    "8 bits": 0.2,
    "4 bits": 0.9,
}
MLX_LM_TOLERANCE = 0.01  # some of its models have the exact GELU where transformers' have the approximation
UNRELATED_ERROR = 1.4
COARSE_TOLERANCE = 0.5  # from here on, the logits show only whether it is the same model at all
# Rounding can tip a router's near-tie, and that token's other expert moves the logits of all the later tokens too. So
# an export that fails on the prompt is tried on so many shuffles of it, and a quarter of those must agree.
SHUFFLES = 8


@dataclass(frozen=True)
class _Side:
    """The trained model or its export, and the way to compute it within the budget."""

    model: Pretrained
    files: BaseFiles
    execution: ExecutionConfig
    peak: int


def verify_export(
    model: Pretrained, folder: Path, export_format: str, storage: str, device: Device, offload: str = "auto"
) -> None:
    reader = _choose_reader(model, export_format)
    if reader == "mlx-lm" and device.backend == "mlx":  # it would be compared with itself
        device = replace(find_device("cpu"), budget=device.budget)
    if reader and device.kind == "cuda":  # which loads the model into RAM first
        device = replace(device, budget=min(device.budget, available_memory()))
    tokens = _prompt(model, export_format)

    def plan(model: Pretrained, scratch: Path | None = None) -> _Side:
        files = base_files(model, scratch)
        planner = InferencePlanner(model.model_spec, device, len(tokens), len(tokens), model.stored_dtype)
        execution = planner.choose(["float32"], offload)
        return _Side(model, files, execution, planner.peak(execution))

    # What must be packed of a merged export serves only this check. In its folder, it goes even after a kill.
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        written = read_back(model, folder, export_format)
        original = plan(model)
        export = plan(written, None if written.base else Path(scratch))
        if obstacle := _obstacle(original, device) or _obstacle(export, device):
            log.warning("The export was not checked against the trained model. %s.", obstacle)
            return
        for trial in {Trial.like(device, side.model.model_spec, "float32") for side in (original, export)}:
            device = without_failed_paths(device, trial)
        if export.execution.offload:
            streamed = describe(export.execution.offload, model.model_spec.config.num_layers)
            log.info("Checking the export within %s, with %s.", size(device.budget), streamed)

        def errors(prompts: Sequence[list[int]]) -> Array:
            """For each prompt, how far the export's logits are from the trained model's, as a share of their spread."""
            _free_memory()
            trained = _next_token_logits(original, prompts, device)
            _free_memory()
            if reader == "transformers":
                exported = transformers_logits(folder, prompts, device, model.config)
            elif reader == "mlx-lm":
                exported = mlx_lm_logits(folder, prompts)
            else:
                exported = _next_token_logits(export, prompts, device)
            spread = np.maximum(np.std(trained, axis=-1), np.finfo(np.float32).tiny)
            return np.asarray(np.std(exported - trained, axis=-1) / spread)

        tolerance = max(TOLERANCES[storage], MLX_LM_TOLERANCE if reader == "mlx-lm" else 0)
        [error] = errors([tokens])
        if error > tolerance:
            error = np.quantile(errors(_shuffles(tokens, len(model.tokenizer.bos_ids))), 0.25)
    _judge(float(error), tolerance, reader, storage, len(tokens))


def _obstacle(side: _Side, device: Device) -> str | None:
    if side.peak > device.budget:
        return f"That needs {size(side.peak)} of memory, and the budget is {size(device.budget)}"
    return disk_shortage(side.files, side.execution)


def _free_memory() -> None:
    """The budget has room for one model, and for nothing that came before it."""
    gc.collect()
    release_heap()


def _judge(error: float, tolerance: float, reader: str | None, storage: str, tokens: int) -> None:
    logits = f"logits in {reader}" if reader else "logits"
    difference = f"{logits} differ from the trained model's by {error:.2%} of their spread"
    if not error <= tolerance:  # written this way so that NaN fails too
        advice = " mlx-lm computes another model from this config. Use --format hf." if reader == "mlx-lm" else ""
        raise HomespunError(
            f"The export's {difference} after {tokens} tokens, which is more than rounding to {storage} explains, "
            f"so nothing was written.{advice}"
        )
    if tolerance >= COARSE_TOLERANCE:
        log.info(
            "The export loads, and its %s. An unrelated model gives about %.0f%%.", difference, 100 * UNRELATED_ERROR
        )
    else:
        log.info(
            "The export passed its check: its %s, and up to %g%% is allowed for %s.",
            difference,
            100 * tolerance,
            storage,
        )


def _choose_reader(model: Pretrained, export_format: str) -> Literal["transformers", "mlx-lm"] | None:
    """A library model's folder is loaded by the library that it is for. With None, Homespun reads the export."""
    if not model.model_spec.config.library or export_format not in MODEL_FORMATS:
        return None
    if export_format == "hf":
        return "transformers"
    if installed("mlx") and installed("mlx_lm"):
        # This sees differences that the rounding of a 16-bit export would hide, and needs little memory.
        if objection := mlx_lm_objection(ModelSpec(model.model_spec.config), "mlx:cpu"):
            log.warning("The export may give other results in mlx-lm, because %s.", objection)
        return "mlx-lm"
    log.warning("mlx-lm is not installed, so it is not known whether it computes this model as transformers does.")
    return "transformers"


def _prompt(model: Pretrained, export_format: str) -> list[int]:
    """An export with a config of its own could lose a window, so its prompt reaches past the model's widest."""
    config = model.model_spec.config
    tokens = [token for token in model.tokenizer.encode(PROMPT) if token < config.vocab_size]
    if config.library:
        windows = [config.library.window]
    elif export_format == "hf":
        windows = [attention.window for attention in config.attentions]
    else:  # the writer has said which windows mlx-lm lacks
        windows = []
    window = max((window for window in windows if window and window < config.context), default=0)
    if export_format in MODEL_FORMATS and window:
        length = min(window + PAST_WINDOW, config.context) - len(model.tokenizer.bos_ids)
        filler = np.random.default_rng(0).choice(tokens, max(length - len(tokens), 0))
        tokens = filler.tolist() + tokens
    return (model.tokenizer.bos_ids + tokens)[: config.context if config.library else None]


def _shuffles(tokens: list[int], bos_length: int) -> list[list[int]]:
    random = np.random.default_rng(0)
    return [tokens[:bos_length] + random.permutation(tokens[bos_length:]).tolist() for _ in range(SHUFFLES)]


def read_back(model: Pretrained, folder: Path, export_format: str) -> Pretrained:
    """The model that the export's own files hold."""
    config = model.model_spec.config
    if export_format == "gguf":
        tensors = GgufTensors(model, folder)
        return replace(model, name=str(folder), model_spec=ModelSpec(config), read_weights=lambda: tensors, base=None)
    if export_format == "gguf-adapter":
        return read_gguf_adapter(model, folder)
    if export_format in MODEL_FORMATS:
        # Any code in the folder is a copy of the code that this model has run already.
        return open_model(folder, trusted=CODE in model.config)

    adapter = Adapter.open(folder, model.model_spec)
    model_spec = ModelSpec(config, lora=adapter.lora, quantized=joined_spec(model).quantized)
    adapter.require_fit(model_spec)
    read_weights = partial(AdapterTensors, adapter, model_spec)
    return replace(model, model_spec=model_spec, read_weights=read_weights, base=model.lineage[-1])


def _next_token_logits(side: _Side, prompts: Sequence[list[int]], device: Device) -> Array:
    """(prompts, vocab)"""
    engine = load_planned(side.model, device, side.execution, side.peak, side.files)
    try:
        return np.stack([engine.start_generation().extend(tokens).copy() for tokens in prompts])
    finally:
        engine.close_files()  # Windows can neither remove nor rename a folder with open files
