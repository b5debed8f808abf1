"""The two places on the device that streamed weights pass through.

Group `n` always lies at the same place in slot `n % 2`. So the views of it that a forward pass saved are right again
once it has been fetched again.
"""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from homespun.backends.torch.arrays import from_numpy, to_numpy
from homespun.backends.torch.offload import copies
from homespun.backends.torch.offload.copies import Copies, Event, host_pieces, split_like
from homespun.offload.config import Tier
from homespun.offload.weight_reader import Group, WeightReader
from homespun.storage.direct_io import BLOCK, aligned_buffer
from homespun.storage.safetensors_io import Array
from homespun.units import round_up

ALIGNMENT = 15 * 256  # bytes: a multiple of what cuBLAS prefers, and of a word of codes of any number of bits


class Form(NamedTuple):
    """A tensor as the device holds it."""

    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Layout(NamedTuple):
    """A layer's matrices, or a slab of the head."""

    extents: Group
    forms: Mapping[str, Form]
    joined: Mapping[str, Sequence[str]]  # further tensors, each of which is some of those one below the other


class Slots(Protocol):
    tensors: list[dict[str, Tensor]]  # of each group

    @property
    def waited(self) -> float:
        """The seconds for which the caller has had to wait for the disk."""

    def fetch(self, number: int, upcoming: Sequence[int]) -> None:
        """Have a group ready for what is computed next, and start on the upcoming ones. Any other may be lost."""

    def close(self) -> None: ...


def computes_from_reader(tier: Tier, device: torch.device) -> bool:
    """Whether the slots are the buffers that the disk is read into. No matrices can be joined in those."""
    return device.type == "cpu" and tier == "disk"


def open_slots(layouts: Sequence[Layout], tier: Tier, device: torch.device) -> Slots:
    if computes_from_reader(tier, device):
        return ReaderSlots(layouts)
    return DeviceSlots(layouts, tier, device)


class ReaderSlots:
    """A CPU computes straight from the reader's buffers."""

    def __init__(self, layouts: Sequence[Layout]) -> None:
        self.reader = _open_reader(layouts)
        views = map(self.reader.views, range(len(layouts)))
        self.tensors = [{name: from_numpy(array) for name, array in group.items()} for group in views]

    @property
    def waited(self) -> float:
        return self.reader.waited

    def fetch(self, number: int, upcoming: Sequence[int]) -> None:
        self.reader.get(number, then=upcoming[0] if upcoming else None)

    def close(self) -> None:
        self.reader.close()


class DeviceSlots:
    """While one group is computed, the next is copied to the device, and the one after that is read from the disk."""

    def __init__(self, layouts: Sequence[Layout], tier: Tier, device: torch.device) -> None:
        self.copies = copies.open_copies(device)
        offsets, sizes = zip(*map(_offsets, layouts), strict=True)
        slots = [torch.empty(max(sizes[first::2], default=0), dtype=torch.uint8, device=device) for first in range(2)]
        self.tensors: list[dict[str, Tensor]] = []
        self.targets: list[dict[str, Tensor]] = []  # the same as bytes, whose changes autograd does not notice
        for number, layout in enumerate(layouts):
            slot, starts = slots[number % 2], offsets[number]
            forms = {**layout.forms, **{key: _stacked(layout, names) for key, names in layout.joined.items()}}
            self.tensors.append({name: _view(slot, starts[name], form) for name, form in forms.items()})
            self.targets.append({name: slot[starts[name] :][: form.nbytes] for name, form in layout.forms.items()})
        self.contents: dict[int, tuple[int, Event]] = {}  # by slot: its group, and the copying of it

        self.reader = None
        self.in_ram: list[dict[str, list[Tensor]]] = [{} for _ in layouts]
        if device.type == "meta":  # whose tensors have no values
            return
        if tier == "disk":
            self.reader = _open_reader(layouts, self.copies)
        else:
            self.in_ram = [_read_into_ram(layout, self.copies) for layout in layouts]

    @property
    def waited(self) -> float:
        return self.reader.waited if self.reader else 0.0

    def fetch(self, number: int, upcoming: Sequence[int]) -> None:
        self.copies.device_waits(self._upload(number))
        if upcoming and upcoming[0] % 2 != number % 2:
            self._upload(upcoming[0])
        to_read = [later for later in upcoming[:2] if not self._holds(later)]
        if self.reader and to_read:
            self._wait_for_buffer(to_read[0])
            self.reader.prefetch(to_read[0])

    def close(self) -> None:
        for _, event in self.contents.values():
            self.copies.host_waits(event)
        if self.reader:
            self.reader.close()

    def _holds(self, number: int) -> bool:
        return number % 2 in self.contents and self.contents[number % 2][0] == number

    def _upload(self, number: int) -> Event:
        if not self._holds(number):
            pairs: list[tuple[Tensor, Tensor]] = []
            for name, pieces in self._on_host(number).items():
                pairs += zip(split_like(self.targets[number][name], pieces), pieces, strict=True)
            self.contents[number % 2] = number, self.copies.start(pairs)
        return self.contents[number % 2][1]

    def _on_host(self, number: int) -> dict[str, list[Tensor]]:
        if self.reader is None:
            return self.in_ram[number]
        self._wait_for_buffer(number)
        return {name: [_flat_bytes(array)] for name, array in self.reader.get(number).items()}

    def _wait_for_buffer(self, number: int) -> None:
        """The reader's buffer for this group may still be the source of the copy to its slot."""
        if number % 2 in self.contents:
            self.copies.host_waits(self.contents[number % 2][1])


def _offsets(layout: Layout) -> tuple[dict[str, int], int]:
    """Where each tensor begins in a slot, and the bytes of all."""
    members = {name for names in layout.joined.values() for name in names}
    runs = {**layout.joined, **{name: [name] for name in layout.forms if name not in members}}
    offsets = {}
    end = 0
    for key, names in runs.items():
        offsets[key] = end = round_up(end, ALIGNMENT)
        for name in names:
            offsets[name] = end
            end += layout.forms[name].nbytes
    return offsets, end


def _stacked(layout: Layout, names: Sequence[str]) -> Form:
    dtype, (_, columns) = layout.forms[names[0]]
    return Form(dtype, (sum(layout.forms[name].shape[0] for name in names), columns))


def _view(slot: Tensor, offset: int, form: Form) -> Tensor:
    """It has a version counter of its own, unlike a view of `slot`."""
    strides = [math.prod(form.shape[axis + 1 :]) for axis in range(len(form.shape))]
    empty = slot.new_empty(0, dtype=form.dtype)
    return empty.set_(slot.untyped_storage(), offset // form.dtype.itemsize, form.shape, strides)


def _open_reader(layouts: Sequence[Layout], copies: Copies | None = None) -> WeightReader:
    dtypes = {
        name: to_numpy(torch.empty(0, dtype=form.dtype)).dtype
        for layout in layouts
        for name, form in layout.forms.items()
        if form.dtype.is_floating_point
    }
    allocate = partial(_aligned_host_bytes, copies) if copies else aligned_buffer
    return WeightReader([layout.extents for layout in layouts], allocate, dtypes, _cast)


def _cast(target: Array, source: Array) -> None:
    """Many times faster than NumPy for 16-bit types."""
    from_numpy(target).copy_(from_numpy(source))


def _aligned_host_bytes(copies: Copies, count: int) -> Array:
    spare = copies.host_bytes(count + BLOCK)
    return spare[-spare.data_ptr() % BLOCK :][:count].numpy()


def _read_into_ram(layout: Layout, copies: Copies) -> dict[str, list[Tensor]]:
    reader = _open_reader([layout])
    try:
        arrays = reader.get(0)
    finally:
        reader.close()
    in_ram = {name: host_pieces(copies, array.nbytes) for name, array in arrays.items()}
    for name, pieces in in_ram.items():
        for piece, values in zip(pieces, split_like(_flat_bytes(arrays[name]), pieces), strict=True):
            piece.copy_(values)
    return in_ram


def _flat_bytes(array: Array) -> Tensor:
    return from_numpy(array).flatten().view(torch.uint8)
