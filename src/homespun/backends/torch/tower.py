"""A vision tower, from transformers. It runs apart from the decoder, a bounded group of images at a time."""

import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from homespun.backends.engine import Tactics
from homespun.backends.torch.borrowed import Borrowed
from homespun.backends.torch.pixels import Pixels
from homespun.backends.torch.recompute import backward
from homespun.backends.torch.survey import stack_of
from homespun.data.batches import Picture
from homespun.files import cache_folder
from homespun.model.network import Network
from homespun.tensors import Array


class Tower:
    def __init__(self, network: Network, weights: dict[str, Tensor], dtype: torch.dtype) -> None:
        shape = network.shape
        assert shape.tower and shape.sizing
        self.borrowed, self.pixels = Borrowed(network, shape.tower, weights, dtype), Pixels(shape)
        self.sizing, self.width, self.dtype, self.frozen = shape.sizing, shape.width, dtype, not network.tower_learns
        body = self.borrowed.model.model
        self.blocks = stack_of(body.vision_model if self.sizing.tiled else body.visual)[1]
        self.borrowed.recompute_in(self.blocks)
        self.store = Store()

    def expect(self, pictures: Iterable[Picture]) -> None:
        self.pixels.expect(picture for picture in pictures if picture not in self.store.places)

    @torch.no_grad()
    def features(self, pictures: Sequence[Picture], tactics: Tactics) -> Tensor:
        """A row for each image token."""
        missing = [picture for picture in dict.fromkeys(pictures) if picture not in self.store.places]
        fresh = {}
        if missing:
            rows = torch.cat([self._run(group) for group in self._groups(missing, tactics)])
            counts = [self.sizing.units(picture) * self.sizing.unit_tokens for picture in missing]
            fresh = dict(zip(missing, rows.split(counts), strict=True))
        for picture, rows in fresh.items() if self.frozen else ():
            self.store.put(picture, rows, tactics.image_cache)
        found = (fresh[each] if each in fresh else self.store.get(each).view(self.dtype) for each in pictures)
        return torch.cat([rows.view(-1, self.width).to(self.borrowed.device) for rows in found])

    def learn(self, pictures: Sequence[Picture], grad: Tensor, tactics: Tactics) -> None:
        """Run each group again, now that its gradient is known. Only one group's activations ever exist."""
        self.borrowed.recomputed = range(len(self.blocks) if tactics.recompute else 0)
        for group in self._groups(pictures, tactics):
            rows = self._run(group)
            backward(rows, grad[: len(rows)])
            grad = grad[len(rows) :]

    def _groups(self, pictures: Sequence[Picture], tactics: Tactics) -> Iterator[list[tuple[Array, Picture]]]:
        """Of whole images, or of tiles. Either way, attention stays within each."""
        group, patches = list[tuple[Array, Picture]](), 0
        for picture in pictures:
            values = self.pixels.take(picture)
            for unit in np.split(values, len(values)) if self.sizing.tiled else [values]:
                size = self.sizing.unit_patches if self.sizing.tiled else len(unit)
                if group and patches + size > tactics.image_patches:
                    yield group
                    group, patches = [], 0
                group.append((unit, picture))
                patches += size
        yield group

    def _run(self, group: list[tuple[Array, Picture]]) -> Tensor:
        body, device = self.borrowed.model.model, self.borrowed.device
        values = torch.from_numpy(np.concatenate([unit for unit, _ in group])).to(device)
        with self.borrowed.computing():
            if self.sizing.tiled:
                rows = body.connector(body.vision_model(pixel_values=values).last_hidden_state)
            else:
                merge = body.visual.spatial_merge_size
                grids = torch.tensor([(1, merge * each.rows, merge * each.columns) for _, each in group], device=device)
                rows = body.visual(values, grid_thw=grids).pooler_output
        return rows.reshape(-1, self.width).to(self.dtype)


class Store:
    """A frozen tower's outputs, in a file that has no name and so cannot outlive the process."""

    def __init__(self) -> None:
        cache_folder().mkdir(parents=True, exist_ok=True)
        self.file = tempfile.TemporaryFile(dir=cache_folder())  # noqa: SIM115
        self.places: dict[Picture, tuple[int, int]] = {}

    def put(self, picture: Picture, rows: Tensor, limit: int) -> None:
        """Past the limit, or where checkpoints might need the room, an image is simply computed again next time."""
        start = self.file.seek(0, os.SEEK_END)
        if start + rows.nbytes <= min(limit, shutil.disk_usage(cache_folder()).free):
            self.file.write(rows.cpu().contiguous().view(torch.uint8).numpy().data)
            self.places[picture] = (start, rows.nbytes)

    def get(self, picture: Picture) -> Tensor:
        start, size = self.places[picture]
        self.file.seek(start)
        return torch.frombuffer(bytearray(self.file.read(size)), dtype=torch.uint8)
