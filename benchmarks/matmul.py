"""Print the FLOP/s that a device sustains on a product of 2,048-square matrices, by the routine that Homespun uses."""

import argparse
import time

from homespun.backends import roofline
from homespun.hardware.devices import find_device

SIDE = 2048
SECONDS = 3

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--precision", default="float32")
    args = parser.parse_args()
    device = find_device(args.device)
    benchmarks = roofline._mlx_benchmarks if device.backend == "mlx" else roofline._torch_benchmarks
    product = benchmarks(device, args.precision, SIDE, elements=1).matmul
    product()
    start, count = time.perf_counter(), 0
    while time.perf_counter() - start < SECONDS:
        product()
        count += 1
    print(count * 2 * SIDE**3 / (time.perf_counter() - start))
