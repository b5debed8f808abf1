"""A gather whose gradient is made of gathers too.

MLX would differentiate it into an atomic scatter, which is slower, and whose sums a GPU takes in no fixed order.
"""

import mlx.core as mx
import numpy as np

from homespun.storage.safetensors_io import Array


class Gather:
    """`x[indices]`, for an `x` of `size` rows. Where `has_grad` is false, nothing may depend on the result's row."""

    def __init__(self, indices: Array, size: int, has_grad: Array | None = None) -> None:
        self.indices = mx.array(indices)
        copies = np.arange(len(indices)) if has_grad is None else np.flatnonzero(has_grad)
        copies = copies[np.argsort(indices[copies], kind="stable")]  # those of one row of `x` together
        counts = np.bincount(indices[copies], minlength=size)
        starts = np.cumsum(counts) - counts
        self.first_copy = mx.array(copies.take(starts, mode="clip"))
        self.is_copied = None if counts.all() else mx.array(counts > 0)

        # The rows with several copies go by classes, within which the counts differ by less than a factor of two.
        # Otherwise a first token that all sequences share would pad the copies of every other to their number.
        repeated = np.flatnonzero(counts > 1)
        classes = np.ceil(np.log2(counts[repeated]))
        self.repeated = mx.array(repeated[np.argsort(classes, kind="stable")])
        self.copies_by_class = []  # the copies, and which of them are no padding. Both are (rows, the most copies)
        for rows in (repeated[classes == each] for each in np.unique(classes)):
            offsets = np.arange(counts[rows].max())
            all_copies = copies.take(starts[rows, None] + offsets, mode="clip")
            self.copies_by_class.append((mx.array(all_copies), mx.array(offsets < counts[rows, None])))

    def __call__(self, x: mx.array) -> mx.array:
        gather = mx.custom_function(lambda x: x[self.indices])
        gather.vjp(lambda x, grad, output: self._backward(grad))
        return gather(x)

    def _backward(self, grad: mx.array) -> mx.array:
        x_grad = grad[self.first_copy]
        if self.is_copied is not None:
            x_grad = _masked(x_grad, self.is_copied)
        if self.repeated.size:
            x_grad[self.repeated] = self.sum_repeats(grad)
        return x_grad

    def sum_repeats(self, grad: mx.array) -> mx.array:
        """The gradients of the rows that have several copies. They are summed in float32."""
        sums = [_masked(grad[copies], is_own).astype(mx.float32).sum(1) for copies, is_own in self.copies_by_class]
        return mx.concatenate(sums).astype(grad.dtype)


def _masked(x: mx.array, mask: mx.array) -> mx.array:
    """`mask` has the leading axes of `x`."""
    return mx.where(mask.reshape(*mask.shape, *[1] * (x.ndim - mask.ndim)), x, 0)
