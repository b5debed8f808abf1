"""A GGUF file for llama.cpp and Ollama, written some rows at a time."""

import logging
import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

import gguf
import numpy as np

from homespun.errors import HomespunError, InputError
from homespun.exporters.gguf_architectures import find_architecture
from homespun.exporters.gguf_metadata import Metadata, model_metadata
from homespun.exporters.gguf_tensors import Layout, rope_tensors, tensor_layouts
from homespun.exporters.gguf_tokenizer import add_tokenizer, model_name
from homespun.exporters.ollama import write_modelfile
from homespun.exporters.rounding import RoundingCheck
from homespun.loading.pretrained import Pretrained
from homespun.storage.disks import free_space
from homespun.storage.safetensors_io import Array
from homespun.units import size

log = logging.getLogger(__name__)

GGUF_NAME = "model.gguf"
FLOAT16_MAX = float(np.finfo(np.float16).max)
TENSOR_TYPES = {
    "float32": gguf.GGMLQuantizationType.F32,
    "float16": gguf.GGMLQuantizationType.F16,
    "bfloat16": gguf.GGMLQuantizationType.BF16,
    "q8_0": gguf.GGMLQuantizationType.Q8_0,
}
FILE_TYPES = {
    "float32": gguf.LlamaFileType.ALL_F32,
    "float16": gguf.LlamaFileType.MOSTLY_F16,
    "bfloat16": gguf.LlamaFileType.MOSTLY_BF16,
    "q8_0": gguf.LlamaFileType.MOSTLY_Q8_0,
}


class _TensorInBlocks(NamedTuple):
    """All that gguf's writer asks of an array."""

    nbytes: int
    blocks: Iterable[Array]

    def tofile(self, file: BinaryIO) -> None:
        file.writelines(block.data for block in self.blocks)


def write_gguf(model: Pretrained, folder: Path, dtype: str) -> None:
    require_disk(folder, tensor_bytes(model, dtype), dtype)
    rounding = RoundingCheck(model)
    added_bos = write_model_file(model, folder / GGUF_NAME, dtype, rounding)
    rounding.require_fine_tune_kept(dtype, quantized=dtype == "q8_0")
    write_modelfile(model, folder, GGUF_NAME, added_bos)


def write_model_file(model: Pretrained, path: Path, dtype: str, rounding: RoundingCheck | None) -> str:
    """Returns the text of the BOS that llama.cpp will put before every prompt, if any."""
    config = model.model_spec.config
    architecture = find_architecture(model)
    writer = gguf.GGUFWriter(path, architecture.name)
    writer.add_name(model_name(model))
    writer.add_file_type(FILE_TYPES[dtype])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    _add_metadata(writer, model_metadata(config, architecture))
    added_bos = add_tokenizer(writer, model)

    # The header lists every tensor's type and size, so they are all declared before any values are written.
    layouts = tensor_layouts(config, architecture)
    for layout in layouts.values():
        tensor_type = _tensor_type(layout, dtype)
        nbytes = _nbytes(layout, tensor_type)
        for name in layout.names:
            writer.add_tensor_info(name, layout.dims, np.dtype(np.float32), nbytes, tensor_type)
    divisors = rope_tensors(config, architecture)
    for name, values in divisors.items():
        writer.add_tensor_info(name, values.shape, values.dtype, values.nbytes)

    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for name, layout in layouts.items():
            tensor_type = _tensor_type(layout, dtype)
            for part in range(len(layout.names)):
                blocks = _stored_blocks(model, name, layout, part, tensor_type, rounding)
                writer.write_tensor_data(_TensorInBlocks(_nbytes(layout, tensor_type), blocks))
        for values in divisors.values():
            writer.write_tensor_data(values)
    finally:
        writer.close()
    return added_bos


def tensor_bytes(model: Pretrained, dtype: str) -> int:
    layouts = tensor_layouts(model.model_spec.config, find_architecture(model))
    return sum(len(layout.names) * _nbytes(layout, _tensor_type(layout, dtype)) for layout in layouts.values())


def require_disk(folder: Path, needed: int, dtype: str) -> None:
    """`folder` is the export's temporary one."""
    if needed > free_space(folder):
        raise InputError(
            f"Exporting as {dtype} takes up to {size(needed)} of disk, and {folder.parent} has "
            f"{size(free_space(folder))} free. Free some space, or name an --out-path on another disk."
        )


def warn_of_differences(model: Pretrained) -> None:
    config = model.model_spec.config
    if not find_architecture(model).windows and config.min_window and config.min_window < config.context:
        log.warning(
            "llama.cpp ignores this model's sliding window, so the file's context ends at %d tokens. "
            "With a longer one, it would compute another model.",
            config.min_window,
        )
    if config.is_multimodal:
        log.warning("The GGUF file holds the text decoder alone, so it takes no images or sound.")
    rope = config.attentions[0].rope
    if rope and rope.scaling and rope.scaling.kind == "longrope":
        log.warning(
            "llama.cpp chooses LongRoPE's factors by the size of its context, and not by the length of the text. "
            "For shorter texts than %(context)d tokens, run it with -c %(context)d.",
            {"context": rope.scaling.original_context},
        )


def _add_metadata(writer: gguf.GGUFWriter, metadata: Metadata) -> None:
    for key, value in metadata.items():
        value_type = gguf.GGUFValueType.UINT32 if isinstance(value, int) else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(f"{writer.arch}.{key}", value, value_type)


def _tensor_type(layout: Layout, dtype: str) -> gguf.GGMLQuantizationType:
    if layout.float32 or len(layout.dims) == 1:  # llama.cpp needs norms and biases in float32
        return TENSOR_TYPES["float32"]
    block_values, _ = gguf.GGML_QUANT_SIZES[TENSOR_TYPES[dtype]]
    if layout.dims[-1] % block_values:  # a quantized row must be a whole number of blocks
        return TENSOR_TYPES["float16"]
    return TENSOR_TYPES[dtype]


def _nbytes(layout: Layout, tensor_type: gguf.GGMLQuantizationType) -> int:
    """Of each of the layout's tensors."""
    block_values, block_bytes = gguf.GGML_QUANT_SIZES[tensor_type]
    return math.prod(layout.dims) // block_values * block_bytes


def _stored_blocks(
    model: Pretrained,
    name: str,
    layout: Layout,
    part: int,
    tensor_type: gguf.GGMLQuantizationType,
    rounding: RoundingCheck | None,
) -> Iterator[Array]:
    """The rows of `layout.names[part]`, in this type."""
    for rows in layout.row_blocks(model.model_spec.plain[name].dims):
        block_layout = layout.of_rows(rows)
        exact = model.merged(name, rows)
        parts = [np.ascontiguousarray(values, np.float32) for values in block_layout.to_file(exact)]
        if tensor_type == TENSOR_TYPES["float16"]:
            _require_float16_range(name, parts[part])
        if rounding and model.has_adapter(name) and part == 0:
            stored = [gguf.quantize(values, tensor_type) for values in parts]
            read_back = [gguf.dequantize(values, tensor_type) for values in stored]
            rounding.add(name, rows, exact, block_layout.from_file(read_back, exact.shape))
            yield stored[part]
        else:
            yield gguf.quantize(parts[part], tensor_type)


def _require_float16_range(name: str, values: Array) -> None:
    largest = max(float(values.max()), -float(values.min()))
    if largest > FLOAT16_MAX:
        raise HomespunError(
            f"{name} has a weight of size {largest:.3g}, which float16 and the quantized types cannot hold, so "
            "nothing was written. Use --dtype bfloat16, or an earlier --checkpoint if the run diverged."
        )
