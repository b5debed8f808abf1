"""Print the FLOP/s that a device sustains on a product of 2,048-square matrices, by its fastest routine."""

import argparse
import time

from homespun.backends import roofline
from homespun.hardware.devices import find_device

SIDE = 2048
SECONDS = 1.5  # for each routine


def products(device, precision):
    """Each multiplies once, and waits for the result."""
    benchmarks = roofline._mlx_benchmarks if device.backend == "mlx" else roofline._torch_benchmarks
    yield benchmarks(device, precision, SIDE, elements=1).matmul
    if device.name == "cpu":  # Homespun may have its own routine there, and a slow one must not lower the ceiling
        import torch

        from homespun.backends.torch.kernels import onednn

        square = torch.rand(SIDE, SIDE).to(getattr(torch, precision))
        yield lambda: square @ square.T
        yield lambda: onednn.matmul(square, square.T)


def flops_per_second(product):
    product()
    start, count = time.perf_counter(), 0
    while time.perf_counter() - start < SECONDS:
        product()
        count += 1
    return count * 2 * SIDE**3 / (time.perf_counter() - start)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--precision", default="float32")
    args = parser.parse_args()
    print(max(map(flops_per_second, products(find_device(args.device), args.precision))))
