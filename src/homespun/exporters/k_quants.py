"""K-quants such as q4_k_m, which llama.cpp's own quantizer makes from an unquantized GGUF file."""

import logging
import math
import os
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np

from homespun.errors import HomespunError, InputError
from homespun.exporters.gguf_architectures import find_architecture
from homespun.exporters.gguf_file import GGUF_NAME, require_disk, tensor_bytes, write_model_file
from homespun.exporters.gguf_reading import GgufTensors, stored_tensors
from homespun.exporters.gguf_tensors import tensor_layouts
from homespun.exporters.ollama import write_modelfile
from homespun.exporters.rounding import MAX_SHARE_LOST, RoundingCheck
from homespun.hardware.limits import available_memory, thread_count
from homespun.loading.pretrained import Pretrained
from homespun.units import size

log = logging.getLogger(__name__)

PROGRAM = "llama-quantize"
UNQUANTIZED_NAME = "unquantized.gguf"
# The largest error allowed in a tensor, as a share of its size. It is just above what each type gives at worst, when
# outliers stretch the grid of every block. A tensor of zeros scores 1, and an unrelated one 1.4.
K_QUANTS = {"q4_k_m": 0.16, "q5_k_m": 0.08, "q6_k": 0.04}
SMALLEST_STEP = 1e-5  # the blocks' scales are float16, so weights as small as this may be lost
# The shares of the adapters' change that may be lost before a slower way is taken. Both are matters of judgement.
MAX_LOST_TO_FLOAT16 = 0.02
MAX_LOST_TO_GRID = 0.1
BLOCK = 256  # a K-quant's rows must be a multiple of this
FALLBACK_TYPES = ("Q5_0", "Q5_1", "Q8_0", "F16")  # what llama.cpp gives the other matrices
BYTES_TO_QUANTIZE = 5  # for each weight of the tensor at hand: its float32 copy and the result
LOG_LINES = 5  # of the quantizer's, which an error quotes


def find_quantizer(dtype: str) -> Path:
    found = shutil.which(PROGRAM, path=os.environ.get("LLAMA_CPP_BIN")) or shutil.which(PROGRAM)
    if found is None:
        raise InputError(
            f"dtype {dtype} needs llama.cpp's {PROGRAM}, which is neither in $LLAMA_CPP_BIN nor on the PATH. Install "
            "it with `brew install llama.cpp` on macOS or Linux, `winget install llama.cpp` on Windows, or "
            "`conda install -c conda-forge llama.cpp` on any of them. --dtype q8_0 works without it."
        )
    return Path(found).absolute()


def write_k_quant(model: Pretrained, folder: Path, dtype: str) -> Pretrained:
    """Returns the model that was quantized: `model`, or for QLoRA perhaps its adapters on the original base.

    A QLoRA run's merged weights lie close to the 4-bit grid of its base. The quantizer finds that grid again, and
    rounds much of the fine-tune away. The original weights lie on no grid, so there the fine-tune survives.
    """
    _warn_of_memory(model)
    added_bos = _write_quantized(model, folder, dtype)
    lost = _check_tensors(model, folder, dtype)
    if lost > MAX_LOST_TO_GRID and _has_original_base(model):
        log.info(
            "On the quantized base that QLoRA trained with, %s rounds away %.0f%% of what the fine-tune changed. "
            "So the adapters are merged into the original base instead.",
            dtype,
            100 * lost,
        )
        model = _on_original_base(model)
        (folder / GGUF_NAME).unlink()
        _write_quantized(model, folder, dtype)
        lost = _check_tensors(model, folder, dtype)
    if lost > MAX_SHARE_LOST:
        raise HomespunError(
            f"Exporting with {dtype} would round away {lost:.0%} of what the fine-tune changed. Use a --dtype with "
            "more bits, or keep the adapters separate with --format gguf-adapter."
        )
    _warn_of_fallback(folder, dtype)
    write_modelfile(model, folder, GGUF_NAME, added_bos)
    return model


def _has_original_base(model: Pretrained) -> bool:
    """Whether a run of the lineage quantized its base, and the first model is not stored quantized."""
    *runs, first = model.lineage
    return any(run.model_spec.quantized for run in runs) and not first.model_spec.quantized


def _on_original_base(model: Pretrained) -> Pretrained:
    if model.base is None:
        return model
    return replace(model, model_spec=replace(model.model_spec, quantized={}), base=_on_original_base(model.base))


def _write_quantized(model: Pretrained, folder: Path, dtype: str) -> str:
    """Returns the added BOS, as `write_model_file` does."""
    unquantized = folder / UNQUANTIZED_NAME
    added_bos = _write_unquantized(model, unquantized, dtype)
    _quantize(find_quantizer(dtype), folder, dtype)
    unquantized.unlink()
    return added_bos


def _write_unquantized(model: Pretrained, path: Path, dtype: str) -> str:
    """In float16, which is far finer than any K-quant, unless that could round a fine-tune away.

    Quantizing leaves a small change in place on average, beneath its noise. Rounding to float16 would erase it,
    since each weight of a 16-bit base would go back to its old value.
    """

    def write(stored_as: str, rounding: RoundingCheck | None) -> str:
        quantized_bytes = tensor_bytes(model, "q8_0")  # at most, since llama.cpp chooses each tensor's type
        require_disk(path.parent, tensor_bytes(model, stored_as) + quantized_bytes, dtype)
        return write_model_file(model, path, stored_as, rounding)

    is_full_fine_tune = model.base is None and model.open_origin is not None  # its change is not at hand to measure
    if not is_full_fine_tune:
        rounding = RoundingCheck(model)
        added_bos = write("float16", rounding)
        if rounding.share_lost(quantized=True) <= MAX_LOST_TO_FLOAT16:
            return added_bos
        log.info("The fine-tune's changes are too small for float16, so the quantizer is given float32.")
        path.unlink()
    return write("float32", rounding=None)


def _warn_of_memory(model: Pretrained) -> None:
    layouts = tensor_layouts(model.model_spec.config, find_architecture(model))
    needed = BYTES_TO_QUANTIZE * max(math.prod(layout.dims) for layout in layouts.values())
    if needed > available_memory():
        log.warning(
            "%s may need %s of memory for this model's largest tensor, and %s is free. --dtype q8_0 needs little.",
            PROGRAM,
            size(needed),
            size(available_memory()),
        )


def _quantize(quantizer: Path, folder: Path, dtype: str) -> None:
    log.info("Quantizing to %s with %s", dtype, quantizer)
    # The names are relative, since on Windows the program cannot take every character that a path may have.
    command = [str(quantizer), UNQUANTIZED_NAME, GGUF_NAME, dtype.upper(), str(thread_count())]
    result = subprocess.run(
        command, cwd=folder, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )
    if result.returncode or not (folder / GGUF_NAME).exists():
        last_lines = result.stdout.decode(errors="replace").strip().splitlines()[-LOG_LINES:]
        raise HomespunError(
            f"{quantizer} ended with status {result.returncode} and no usable file, so nothing was written. If it "
            "does not know this architecture, update llama.cpp. --dtype q8_0 works without it. Its last lines were:\n"
            + "\n".join(last_lines)
        )


def _check_tensors(model: Pretrained, folder: Path, dtype: str) -> float:
    """At four bits the logits move so far that they could hide one wrong tensor. So each is compared by itself.

    Returns the share of the adapters' change that is lost.
    """
    tensors = GgufTensors(model, folder)
    rounding = RoundingCheck(model)
    largest = 0.0
    for name in tensors:
        error_squared = size_squared = 0.0
        for rows in tensors.row_blocks(name):
            exact = model.merged(name, rows).astype(np.float32)
            stored = tensors.dequantized(name, rows).reshape(exact.shape)
            error = stored - exact
            error_squared += float(np.vdot(error, error))
            size_squared += float(np.vdot(exact, exact))
            if model.has_adapter(name):
                rounding.add(name, rows, exact, stored)
        count = math.prod(model.model_spec.plain[name].dims)
        share = math.sqrt(error_squared / (size_squared + count * (SMALLEST_STEP / K_QUANTS[dtype]) ** 2))
        largest = max(largest, share)
        if not share <= K_QUANTS[dtype]:  # written this way so that NaN fails too
            raise HomespunError(
                f"In the file from {PROGRAM}, {name} differs from the trained model's by more than rounding to "
                f"{dtype} explains, so nothing was written. Try another version of llama.cpp, or --dtype q8_0."
            )
    log.info(
        "Each of the file's %d tensors matches the trained model's. The largest error is %.1f%% of a tensor's size, "
        "and rounding to %s explains up to %.0f%%.",
        len(tensors),
        100 * largest,
        dtype,
        100 * K_QUANTS[dtype],
    )
    return rounding.share_lost(quantized=True)


def _warn_of_fallback(folder: Path, dtype: str) -> None:
    tensors = stored_tensors(folder / GGUF_NAME).values()
    fallen_back = [tensor for tensor in tensors if tensor.dims[-1] % BLOCK and tensor.type.name in FALLBACK_TYPES]
    if not fallen_back:
        return
    log.warning(
        "%s needs rows of a multiple of %d weights, and %.0f%% of this model's weights are in rows of %s. "
        "llama.cpp stored those in other types (%s), so the file is larger and more exact than its name suggests.",
        dtype,
        BLOCK,
        100 * sum(tensor.weights for tensor in fallen_back) / sum(tensor.weights for tensor in tensors),
        " or ".join(map(str, sorted({tensor.dims[-1] for tensor in fallen_back}))),
        ", ".join(sorted({tensor.type.name.lower() for tensor in fallen_back})),
    )
