"""The frozen tensors that stay off the device: layers' matrices, rows of the embeddings, and slabs of the head."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from itertools import islice
from time import perf_counter

import numpy as np
import torch
from torch import Tensor

from homespun.backends.torch.arrays import from_numpy, to_numpy
from homespun.backends.torch.layers import Layer
from homespun.backends.torch.linear import MATRIX_PARTS, Module, fuses
from homespun.backends.torch.offload.slots import Form, Layout, Slots, computes_from_reader, open_slots
from homespun.backends.torch.weights import joinable_matrices
from homespun.model.spec import ModelSpec, Modules, by_module
from homespun.offload.base_files import BaseFiles
from homespun.offload.config import Offload, head_slabs
from homespun.offload.weight_reader import read_rows, read_whole
from homespun.storage.direct_io import Extent


class WeightStream:
    """The streamed layers and then the head's slabs are groups, which take turns in two slots.

    A pass says with `expect` what it will fetch, so that each group is on its way while the one before is computed.
    Nothing is opened or allocated until it is needed.
    """

    def __init__(
        self,
        model_spec: ModelSpec,
        offload: Offload,
        base_files: BaseFiles | None,
        device: torch.device,
        held_dtype: Callable[[str, torch.dtype], torch.dtype],
    ) -> None:
        """`held_dtype` gives the type in which the engine would hold a tensor, from its name and its stored type."""
        self.model_spec = model_spec
        self.tier = offload.weights_in
        self.base_files = base_files
        self.device = device
        self.held_dtype = held_dtype
        self.ordered_names = offload.streamed_names(model_spec)
        self.names = frozenset(self.ordered_names)
        self.tables, layers = by_module({name: name for name in self.ordered_names}, model_spec.config)
        self.layers = {index: modules for index, modules in enumerate(layers) if modules}
        self.slabs = head_slabs(model_spec) if model_spec.head in self.tables else []
        self.group_of_layer = {index: number for number, index in enumerate(self.layers)}
        self.groups_of_head = range(len(self.layers), len(self.layers) + len(self.slabs))
        self.upcoming: deque[int] = deque()
        self._slots: Slots | None = None
        self._waited_for_rows = 0.0

    @property
    def waited(self) -> float:
        """The seconds for which the caller has had to wait for the disk, since the stream was last closed."""
        return self._waited_for_rows + (self._slots.waited if self._slots else 0.0)

    def expect(self, forward: Iterable[int], head_reads: int = 0, backward: Iterable[int] = ()) -> None:
        """These layers will be fetched, then the head's slabs so many times, and then those layers."""
        self.upcoming = deque([*self._groups(forward), *head_reads * [*self.groups_of_head], *self._groups(backward)])
        self.upcoming.append(0)  # with which the next pass begins

    def fetch_layer(self, index: int, resident: Layer) -> Layer:
        """All the layer's tensors, given those that the engine holds. They are right until the next fetch."""
        if index not in self.layers:
            return resident
        tensors = self._fetch(self.group_of_layer[index])
        layer = dict(resident)
        for role, parts in self._layer_names[index].items():
            layer[role] = {part: tensors[name] for part, name in parts.items()} | resident.get(role, {})
        return layer

    def fetch_head(self) -> Iterator[tuple[range, list[Tensor]]]:
        """Each slab's token ids, and its matrix or its codes, scales and biases."""
        names = self.tables[self.model_spec.head]
        for token_ids, number in zip(self.slabs, self.groups_of_head, strict=True):
            tensors = self._fetch(number)
            yield token_ids, [tensors[names[part]] for part in MATRIX_PARTS if part in names]

    def rows(self, table: str, token_ids: Tensor) -> Module:
        """These rows of each part of a table. In either tier they come from its file, through the page cache."""
        ids = to_numpy(token_ids)
        rows = {}
        for part, name in self.tables[table].items():
            extent = self._extents[name]
            if self.device.type == "meta":  # whose tensors have no values
                array = np.empty((len(ids), *extent.dims[1:]), extent.dtype)
            else:
                started = perf_counter()
                array = read_rows(extent, ids)
                self._waited_for_rows += perf_counter() - started
            rows[part] = from_numpy(array).to(self.device, self._form(name, extent).dtype)
        return rows

    def read(self, name: str) -> Tensor:
        """One whole tensor on the host, in the type that the engine computes from."""
        extent = self._extents[name]
        return from_numpy(read_whole(extent)).to(self._form(name, extent).dtype)

    def close(self) -> None:
        self._waited_for_rows = 0.0
        if self._slots:
            self._slots.close()
            self._slots = None

    def _groups(self, layers: Iterable[int]) -> list[int]:
        return [self.group_of_layer[index] for index in layers if index in self.layers]

    def _fetch(self, number: int) -> dict[str, Tensor]:
        if self._slots is None:
            with torch.inference_mode(False):  # training may use the slots that generation opened
                self._slots = open_slots(self._layouts, self.tier, self.device)
        if self.upcoming and self.upcoming[0] == number:
            self.upcoming.popleft()
        self._slots.fetch(number, [later for later in islice(self.upcoming, 3) if later != number])
        return self._slots.tensors[number]

    @cached_property
    def _extents(self) -> dict[str, Extent]:
        if self.base_files is None:
            raise ValueError("Weights can be streamed only by an engine that was opened with `base_files`.")
        return self.base_files.extents(self.ordered_names)

    @cached_property
    def _layer_names(self) -> dict[int, Modules[str]]:
        """With a name for each joined matrix too."""
        return {
            index: modules
            | {
                role: {part: "+".join(names) for part, names in parts.items()}
                for role, parts in self._joined(modules).items()
            }
            for index, modules in self.layers.items()
        }

    @cached_property
    def _layouts(self) -> list[Layout]:
        layouts = []
        for modules in self.layers.values():
            extents = {name: self._extents[name] for parts in modules.values() for name in parts.values()}
            joined = {"+".join(names): names for parts in self._joined(modules).values() for names in parts.values()}
            layouts.append(self._layout(extents, joined))
        for slab in self.slabs:
            names = self.tables[self.model_spec.head].values()
            layouts.append(self._layout({name: self._extents[name].rows(slab.start, slab.stop) for name in names}, {}))
        return layouts

    def _layout(self, extents: dict[str, Extent], joined: dict[str, list[str]]) -> Layout:
        return Layout(extents, {name: self._form(name, extent) for name, extent in extents.items()}, joined)

    def _joined(self, modules: Modules[str]) -> Modules[list[str]]:
        # Joining in the reader's buffers would take a second copy of both slots.
        if not fuses(self.device) or computes_from_reader(self.tier, self.device):
            return {}
        names = [name for parts in modules.values() for name in parts.values()]
        return joinable_matrices(modules, {name: self._form(name, self._extents[name]) for name in names})

    def _form(self, name: str, extent: Extent) -> Form:
        *rows, columns = extent.dims
        row = from_numpy(np.empty(columns, extent.dtype))  # whose codes become bytes
        return Form(self.held_dtype(name, row.dtype), (*rows, len(row)))
