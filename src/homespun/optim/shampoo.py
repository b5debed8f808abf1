"""Shampoo (arXiv 1802.09568), in blocks, with the length of each block's step grafted from Adam."""

from typing import Any, NamedTuple

from homespun.optim.storage import Ops, State, Tensor

DAMPING = 1e-6  # of the largest eigenvalue


class Shampoo(NamedTuple):
    block: int = 256
    every: int = 20
    start: int = 1

    def refreshes(self, count: int) -> bool:
        """At first the statistics change fast, so the gaps double until they reach `every`."""
        since = count - self.start
        return since >= 0 and (since % self.every == 0 or (since < self.every and since.bit_count() == 1))

    def state(self, dims: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
        (down, height), (across, width) = map(self._split, dims)
        sides = {"left": height, "left_root": height, "right": width, "right_root": width}
        return {slot: (down * across, side, side) for slot, side in sides.items()}

    def precondition(
        self, ops: Ops, grad: Tensor, mean: Tensor, adam: Tensor, state: State, beta: float, refresh: bool, count: Any
    ) -> tuple[Tensor, State]:
        """`mean` is the gradient's running mean, and `adam` the direction that Adam would take."""
        grads = self._blocks(ops, grad)
        products = {"left": grads @ grads.swapaxes(1, 2), "right": grads.swapaxes(1, 2) @ grads}
        new = {side: beta * state[side] + (1 - beta) * product for side, product in products.items()}
        for side in products:
            new[f"{side}_root"] = ops.in_float64(inverse_root, new[side]) if refresh else state[f"{side}_root"]
        steps = new["left_root"] @ self._blocks(ops, mean) @ new["right_root"]
        steps = steps * (_lengths(ops, self._blocks(ops, adam)) / (_lengths(ops, steps) + 1e-30))
        return ops.xp.where(count >= self.start, self._matrix(steps, grad.shape), adam), new

    def _split(self, side: int) -> tuple[int, int]:
        """How many equal blocks cover a side, and their size."""
        count = -(-side // self.block)
        return count, -(-side // count)

    def _blocks(self, ops: Ops, matrix: Tensor) -> Tensor:
        (down, height), (across, width) = map(self._split, matrix.shape)
        for length in (down * height, across * width):  # zeros fill the last blocks
            matrix = ops.xp.concatenate([matrix, 0 * matrix[: length - len(matrix)]]).T
        return matrix.reshape(down, height, across, width).swapaxes(1, 2).reshape(-1, height, width)

    def _matrix(self, blocks: Tensor, dims: tuple[int, ...]) -> Tensor:
        (down, height), (across, width) = map(self._split, dims)
        whole = blocks.reshape(down, across, height, width).swapaxes(1, 2).reshape(down * height, across * width)
        return whole[: dims[0], : dims[1]]


def inverse_root(xp: Any, statistics: Tensor) -> Tensor:
    """Each matrix to the power of -1/4, up to a factor that grafting cancels."""
    values, vectors = xp.linalg.eigh(statistics)
    values = xp.abs(values) / (values[:, -1:] + 1e-300) + DAMPING
    return (vectors * values[:, None] ** -0.25) @ vectors.swapaxes(1, 2)


def _lengths(ops: Ops, blocks: Tensor) -> Tensor:
    return ops.xp.sqrt((blocks * blocks).sum((1, 2)))[:, None, None]
