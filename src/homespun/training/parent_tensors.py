"""The tensors that a continued run takes over from its parent's checkpoint."""

from collections.abc import Iterator, Mapping

from homespun.runs.checkpoints import FILES, Checkpoint
from homespun.storage.safetensors_io import Array

# These slots are a part of the weights' own values. The others hold what the optimizer has learned of the gradient.
WEIGHT_SLOTS = ("", "residue", "average")


def parent_tensors(checkpoint: Checkpoint, with_optimizer_state: bool) -> Mapping[str, Array]:
    tensors = checkpoint.tensors(*FILES)
    return tensors if with_optimizer_state else _Weights(tensors)


class _Weights(Mapping[str, Array]):
    """Like the checkpoint's own mapping, it reads a tensor only when asked for it."""

    def __init__(self, tensors: Mapping[str, Array]) -> None:
        self.tensors = tensors
        self.names = dict.fromkeys(name for name in tensors if name.partition(":")[2] in WEIGHT_SLOTS)

    def __getitem__(self, name: str) -> Array:
        if name not in self.names:
            raise KeyError(name)
        return self.tensors[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __len__(self) -> int:
        return len(self.names)
