"""Where the processes of a run are, and which transport connects them."""

import json
import os
import re
import shlex
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from homespun.cluster.addresses import Address, parse_address
from homespun.cluster.status import MachineStatus
from homespun.errors import InputError
from homespun.hardware import cuda
from homespun.hardware.devices import installed
from homespun.settings.schema import Settings

Transport = Literal["ring", "gloo", "nccl"]

MLX_FOR_LINUX = "mlx[cpu]>=0.32.5,<0.33"  # As in the `mlx` extra, which pip finds by its path only in a checkout.


@dataclass(frozen=True)
class Topology:
    """This host's part in a run. Under torchrun, srun or mlx.launch, each launched process counts as a host."""

    devices: list[str]
    hosts: list[Address]  # Empty for a run on this machine alone, which stays on loopback.
    index: int = 0  # This host's index in `hosts`.
    neighbours: int = 1  # Launched processes that share this machine's cores and memory, this one included.
    only_first_address_known: bool = False  # Then the others are learned at the rendezvous.
    listed: bool = False  # Whether the `hosts` setting gave the addresses, rather than a launcher.

    @property
    def alone(self) -> bool:
        return len(self.devices) == 1 and len(self.hosts) <= 1


def find_topology(settings: Settings, env: Mapping[str, str] = os.environ) -> Topology:
    """From `hosts` if that is set, and otherwise from a launcher's environment variables, if there are any."""
    devices = [name.strip() for name in settings.device.split(",")]
    if settings.hosts:
        return _listed_topology(devices, settings.hosts, settings.host_index)
    if settings.host_index is not None:
        raise InputError("host_index needs hosts. List every machine's IP:PORT with --hosts.")

    launch = _read_launcher(env)
    if launch is None:
        return Topology(devices=devices, hosts=[])
    if launch.local_size > 1 or len(devices) == 1:
        devices = [_device_of_local_rank(devices, launch.local_rank, env)]
    return Topology(
        devices=devices,
        hosts=launch.hosts,
        index=launch.rank,
        neighbours=launch.local_size,
        only_first_address_known=launch.only_first_address_known,
    )


def _listed_topology(devices: list[str], listed: Sequence[str], host_index: int | None) -> Topology:
    hosts = [parse_address(text) for text in listed]
    if len(set(hosts)) < len(hosts):
        raise InputError("hosts names an address twice. Give each entry its own port.")
    if host_index is None or host_index >= len(hosts):
        raise InputError(f"hosts needs host_index, this machine's position in the list: 0 to {len(hosts) - 1}.")
    return Topology(devices=devices, hosts=hosts, index=host_index, listed=True)


class _Launch(NamedTuple):
    """What a launcher tells a process that it started."""

    hosts: list[Address]
    rank: int
    local_rank: int
    local_size: int
    only_first_address_known: bool


def _read_launcher(env: Mapping[str, str]) -> _Launch | None:
    if env.get("MLX_HOSTFILE") and "MLX_RANK" in env:
        hostfile = Path(env["MLX_HOSTFILE"]).read_text(encoding="utf-8")
        if hostfile.strip():
            return _read_mlx_launch(hostfile, int(env["MLX_RANK"]))
    if "MASTER_ADDR" in env and "RANK" in env:
        return _read_torchrun(env)
    if "SLURM_STEP_NODELIST" in env:  # Only srun sets this: a batch script by itself has no step.
        return _read_srun(env)
    return None


def _read_mlx_launch(hostfile: str, rank: int) -> _Launch:
    hosts = [parse_address(links[0]) for links in json.loads(hostfile)]
    local_ranks = [index for index, host in enumerate(hosts) if host.ip == hosts[rank].ip]
    return _Launch(
        hosts=hosts,
        rank=rank,
        local_rank=local_ranks.index(rank),
        local_size=len(local_ranks),
        only_first_address_known=False,
    )


def _read_torchrun(env: Mapping[str, str]) -> _Launch | None:
    world_size = int(env.get("WORLD_SIZE", 0))
    if world_size < 2:
        return None
    port = int(env["MASTER_PORT"]) + 1  # The store of torchrun itself listens on MASTER_PORT.
    return _Launch(
        hosts=[parse_address(f"{env['MASTER_ADDR']}:{port}")] * world_size,
        rank=int(env["RANK"]),
        local_rank=int(env.get("LOCAL_RANK", 0)),
        local_size=int(env.get("LOCAL_WORLD_SIZE", 1)),
        only_first_address_known=True,
    )


def _read_srun(env: Mapping[str, str]) -> _Launch | None:
    world_size = int(env["SLURM_STEP_NUM_TASKS"])
    if world_size < 2:
        return None
    node = env.get("MASTER_ADDR") or first_node(env["SLURM_STEP_NODELIST"])
    # Each job gets a block of 100 ports, so that two jobs on one node are unlikely to collide.
    port = env.get("MASTER_PORT") or 20000 + int(env["SLURM_JOB_ID"]) % 100 * 100
    tasks_per_node = env.get("SLURM_STEP_TASKS_PER_NODE", "1")  # Such as "4(x2),3".
    return _Launch(
        hosts=[parse_address(f"{node}:{port}")] * world_size,
        rank=int(env["SLURM_PROCID"]),
        local_rank=int(env["SLURM_LOCALID"]),
        local_size=int(re.split(r"\D", tasks_per_node)[0]),
        only_first_address_known=True,
    )


def first_node(node_list: str) -> str:
    """The first name in a Slurm node list: `gpu07` for `gpu[07-09,12],login`."""
    first_of_each_range = re.sub(r"\[(\d+)[^\]]*\]", r"\1", node_list)
    return first_of_each_range.partition(",")[0]


def _device_of_local_rank(devices: list[str], local_rank: int, env: Mapping[str, str]) -> str:
    """The listed devices, or else the visible GPUs, are dealt out among the processes launched on this machine."""
    device = devices[local_rank % len(devices)]
    if device in ("auto", "cuda"):
        gpu_count = _visible_gpu_count(env)
        if gpu_count:
            return f"cuda:{local_rank % gpu_count}"
    return device


def _visible_gpu_count(env: Mapping[str, str]) -> int:
    if "CUDA_VISIBLE_DEVICES" not in env:
        return cuda.gpu_count()
    visible = [name for name in env["CUDA_VISIBLE_DEVICES"].split(",") if name]
    return min(cuda.gpu_count(), len(visible))


def choose_transport(hosts: Sequence[MachineStatus], tunnelled: bool = False) -> Transport:
    """Every host calls this with the same list, and so makes the same choice."""
    devices = [device for host in hosts for device in host.devices]
    uses_mlx = any(device.startswith("mlx") for device in devices)
    # Gloo's macOS and Linux builds cannot talk to each other, so different systems use MLX's ring too.
    systems_differ = len({host.system for host in hosts}) > 1
    # Gloo and NCCL connect on ports of their own choosing, which no tunnel can carry.
    if uses_mlx or systems_differ or tunnelled:
        for index, host in enumerate(hosts):
            if not host.has_mlx:
                raise _lacks_mlx(f"host {index}", host.system, pip="pip")
        return "ring"

    # NCCL needs Linux, and a separate GPU for every process.
    gpus = {serial for host in hosts for serial in host.gpu_serials}
    if len(gpus) == len(devices) and hosts[0].system == "linux":
        return "nccl"
    return "gloo"


def require_mlx_here() -> None:
    """For before anything slow. Homespun's Python may not be the one on the path, as under pipx."""
    if not installed("mlx"):
        raise _lacks_mlx("this machine", sys.platform, pip=f"{shlex.quote(sys.executable)} -m pip")


def _lacks_mlx(name: str, system: str, pip: str) -> InputError:
    if system == "win32":
        fix = "Run it under WSL2."
    elif system == "darwin":  # Wherever MLX can run on a Mac, it is installed with Homespun.
        fix = "On a Mac, MLX needs Apple silicon and an arm64 Python."
    else:
        fix = f"Install it: {pip} install '{MLX_FOR_LINUX}'"
    return InputError(f"This cluster communicates over MLX's ring, and {name} has no MLX. {fix}")
