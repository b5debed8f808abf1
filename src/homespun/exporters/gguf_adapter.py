"""A run's LoRA adapters as a GGUF file, which llama.cpp applies to a GGUF file of the base, and the way back."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import gguf
import numpy as np

from homespun.exporters.adapters import joined_factor, joined_spec
from homespun.exporters.gguf_architectures import find_architecture
from homespun.exporters.gguf_reading import stored_tensors
from homespun.exporters.gguf_tensors import Layout, tensor_layouts
from homespun.exporters.gguf_tokenizer import add_tokenizer, model_name
from homespun.exporters.ollama import write_modelfile
from homespun.loading.pretrained import Pretrained
from homespun.storage.row_blocks import ALL_ROWS
from homespun.storage.safetensors_io import Array

ADAPTER_NAME = "adapter.gguf"
BASE_NAME = "base.gguf"  # where the Modelfile expects the user's file of the base


def write_gguf_adapter(model: Pretrained, folder: Path) -> None:
    lora = joined_spec(model).lora
    assert lora
    architecture = find_architecture(model)
    # An adapter has no tokenizer. This only finds the BOS that llama.cpp adds, which the Modelfile must leave out.
    added_bos = add_tokenizer(gguf.GGUFWriter(None, architecture.name), model)

    writer = gguf.GGUFWriter(folder / ADAPTER_NAME, architecture.name)
    writer.add_name(model_name(model))
    writer.add_type(gguf.GGUFType.ADAPTER)
    writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
    writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, lora.alpha)  # llama.cpp divides it by the rank, as we do
    layouts = _factor_layouts(model)
    for layout in layouts.values():
        for stored_name in layout.names:
            writer.add_tensor_info(stored_name, layout.dims, np.dtype(np.float32), 4 * math.prod(layout.dims))
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for name, layout in layouts.items():
            factor = joined_factor(model, name)
            if _is_repeated(name, layout):
                factor = np.concatenate([factor, factor], axis=1)
            for values in layout.to_file(factor):
                writer.write_tensor_data(np.ascontiguousarray(values, np.float32))
    finally:
        writer.close()
    write_modelfile(model, folder, BASE_NAME, added_bos, adapter=ADAPTER_NAME)


def read_gguf_adapter(model: Pretrained, folder: Path) -> Pretrained:
    """The first model of `model`'s lineage, with the adapters in the file."""
    model_spec = joined_spec(model)
    assert model_spec.lora
    alpha = gguf.GGUFReader(folder / ADAPTER_NAME).fields[gguf.Keys.Adapter.LORA_ALPHA].contents()
    model_spec = replace(model_spec, lora=replace(model_spec.lora, alpha=alpha))
    tensors = _AdapterTensors(model, folder / ADAPTER_NAME)
    return replace(model, model_spec=model_spec, read_weights=lambda: tensors, base=model.lineage[-1])


def _factor_layouts(model: Pretrained) -> dict[str, Layout]:
    """By our name for each A and B. What is done to a matrix's rows is done to B's, and to its columns, to A's."""
    model_spec = joined_spec(model)
    assert model_spec.lora
    rank = model_spec.lora.rank
    matrices = tensor_layouts(model_spec.config, find_architecture(model))
    layouts = {}
    for module in model_spec.lora.modules:
        matrix = matrices[f"{module}.weight"]
        *experts, outputs, inputs = matrix.dims
        layouts[f"{module}.lora_A.weight"] = Layout(
            names=tuple(f"{name}.lora_a" for name in matrix.names),
            dims=(*experts, rank, inputs),
            order=matrix.order if matrix.axis == 1 else None,
            axis=1,
        )
        layouts[f"{module}.lora_B.weight"] = Layout(
            names=tuple(f"{name}.lora_b" for name in matrix.names),
            dims=(*experts, outputs, rank),
            order=matrix.order if matrix.axis == 0 else None,
            scale=matrix.scale,
        )
    return layouts


def _is_repeated(name: str, layout: Layout) -> bool:
    """Where the file has the experts' gate and up matrices apart, each gets half of B and the whole of A."""
    return len(layout.names) > 1 and name.endswith("lora_A.weight")


class _AdapterTensors(Mapping[str, Array]):
    """The file's tensors as the weights of a LoRA run."""

    def __init__(self, model: Pretrained, path: Path) -> None:
        self._specs = joined_spec(model).trained
        self._layouts = _factor_layouts(model)
        self.paths = dict.fromkeys(self._layouts, path)
        self._stored = stored_tensors(path)

    def extent(self, name: str) -> None:
        return None

    def read(self, name: str, rows: slice) -> Array:
        return self[name][rows]

    def __getitem__(self, name: str) -> Array:
        layout = self._layouts[name]
        parts = [self._stored[stored_name].extent.read(ALL_ROWS) for stored_name in layout.names]
        return layout.from_file(parts[:1] if _is_repeated(name, layout) else parts, self._specs[name].dims)

    def __contains__(self, name: object) -> bool:
        return name in self._layouts

    def __iter__(self) -> Iterator[str]:
        return iter(self._layouts)

    def __len__(self) -> int:
        return len(self._layouts)
