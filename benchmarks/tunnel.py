"""What the TLS tunnel carries and costs, under all-reduces on MLX's ring between two network namespaces.

The same hosts also run without a code, and so without a tunnel. In an all-reduce between two, each host sends the whole
array and receives as much, so a rate here is that of each direction, and a host's CPU time is for both together. That
time includes the system's, and so most of TCP's. Needs Linux, root and iproute2.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import psutil
from network import GIGABIT, Network

from homespun.cluster.code import CODE_VARIABLE, Code
from homespun.cluster.host_supervisor import HostSupervisor
from homespun.cluster.topology import find_topology
from homespun.cluster.worker_ipc import serve
from homespun.hardware.devices import find_device
from homespun.settings.schema import Settings

FULL_GIGABIT = 110  # MB/s, which is about what TCP leaves of it


def cpu_seconds_beside_this_worker():
    """Of its supervisor, and of the supervisor's other children, which are the tunnel's processes."""
    supervisor = psutil.Process().parent()
    processes = [supervisor, *(child for child in supervisor.children() if child.pid != os.getpid())]
    return sum(times.user + times.system for times in map(psutil.Process.cpu_times, processes))


def time_all_reduces(channel):
    """In a worker."""
    group = channel.join()
    values = np.empty(channel.payload["megabytes"] * 10**6 // 4, np.float32)

    def all_reduce():
        values.fill(1)
        group.all_reduce(values)

    all_reduce()  # TCP's windows open.
    cpu_before, start = cpu_seconds_beside_this_worker(), time.perf_counter()
    for _ in range(channel.payload["count"]):
        all_reduce()
    seconds, cpu_seconds = time.perf_counter() - start, cpu_seconds_beside_this_worker() - cpu_before
    assert (values == group.size).all()
    group.barrier()
    yield {"seconds": seconds, "cpu_seconds": cpu_seconds}


def supervise(hosts, index, payload):
    """On each host, as `homespun doctor --hosts` does it."""
    topology = find_topology(Settings(device="mlx:cpu", hosts=hosts, host_index=index))
    with HostSupervisor(topology, [find_device("mlx:cpu")], 60, 0, Code.from_environment()) as supervisor:
        supervisor.agree("met", {})
        [result] = supervisor.results("tunnel", payload)
    print(json.dumps(result))


def measure(network, payload, code):
    """The MB/s, and the share of a core on the host that took more."""
    addresses = [f"{host.ip}:29500" for host in network.hosts]
    env = {name: value for name, value in os.environ.items() if name != CODE_VARIABLE}
    env["PYTHONPATH"] = os.pathsep.join([str(Path(__file__).resolve().parent), *sys.path])
    if code:
        env[CODE_VARIABLE] = code.reveal()

    with ExitStack() as stack:
        processes = []
        for index, host in enumerate(network.hosts):
            program = f"import tunnel; tunnel.supervise({addresses}, {index}, {payload})"
            command = host.command(sys.executable, "-c", program)
            processes.append(subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.PIPE))
            stack.callback(processes[-1].kill)
        results = []
        for process in processes:
            out, err = process.communicate()
            if process.returncode:
                raise RuntimeError(err.decode())
            results.append(json.loads(out))
    seconds = max(result["seconds"] for result in results)
    return payload["megabytes"] * payload["count"] / seconds, max(result["cpu_seconds"] for result in results) / seconds


def summary(values, digits):
    return f"{statistics.median(values):.{digits}f} ({min(values):.{digits}f}-{max(values):.{digits}f})"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--megabytes", type=int, default=40, help="of each all-reduce")
    parser.add_argument("--count", type=int, default=20, help="all-reduces in each round")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    payload = {"megabytes": args.megabytes, "count": args.count}

    links = {"No limit": {}, "1 Gbit": {"bytes_per_second": GIGABIT}}
    for name, link in links.items():
        with Network(**link) as network:
            network.add_host(), network.add_host()
            rounds = [
                (measure(network, payload, Code.new()), measure(network, payload, None)) for _ in range(args.rounds)
            ]
        (rates, cores), (plain_rates, _) = np.array(rounds).transpose(1, 2, 0)  # From (rounds, codes, figures).
        print(
            f"{name}: {summary(rates, 0)} MB/s each way on {summary(cores, 2)} of a core, which is "
            f"{summary(cores / rates * FULL_GIGABIT, 2)} for each {FULL_GIGABIT} MB/s. "
            f"Without the tunnel: {summary(plain_rates, 0)} MB/s.",
            flush=True,
        )


if __name__ == "__main__":
    if __spec__:  # A supervisor has started it, as a module.
        serve(time_all_reduces)
    main()
