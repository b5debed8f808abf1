"""From a `device` setting to a description of that device. Describing a CPU imports no framework."""

import ctypes
import importlib.util
import json
import logging
import os
import platform
import re
import subprocess
import sys
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Literal, NamedTuple

from homespun.errors import InputError
from homespun.hardware import cuda, limits, macos, memory
from homespun.hardware.ratings import find_rating, pcie_gb
from homespun.units import size

log = logging.getLogger(__name__)

Precision = Literal["float32", "bfloat16", "float16"]
Backend = Literal["torch", "mlx"]

# Kept free on an NVIDIA GPU for the libraries and kernels that load later, outside PyTorch's allocator.
CUDA_MARGIN = 512 * 2**20
# AMD's GPUs report a high compute capability whatever their age, and those without bfloat16 have no fused attention.
MISSING_ON_OLD_AMD = ("flash_attention", "varlen_attention", "efficient_varlen_attention")
MISSING_ON_AMD = ("efficient_varlen_attention",)  # ROCm's memory-efficient kernel takes no window
MAC_RESERVE = 512 * 2**20  # left free on a Mac, for the system and for other programs to grow into


@dataclass(frozen=True)
class Device:
    name: str  # as the `device` setting spells it
    label: str  # the maker's name for it
    backend: Backend
    kind: Literal["cpu", "cuda", "metal"]
    budget: int  # bytes that it holds without swapping
    half: Precision | None = None  # the 16-bit type that it multiplies quickly
    threads: int = 1
    held: int = 0  # bytes of the budget that the calling program took before Homespun began
    serial: str = ""  # an NVIDIA GPU's UUID, which tells it from the others
    disabled: tuple[str, ...] = ()  # the names in backends/fast_paths.py that do not work on it
    # A CUDA device's 16-bit matmul rate and its memory's GB a second: the maker's rating, or an estimate of it.
    tflops: float = 0.0
    bandwidth_gb: float = 0.0
    pcie_gb: float = 0.0  # and the GB a second that its link to the host is rated at
    # The bytes that offloading may take of the RAM beside a card, and of the cache's disk. None sets no limit.
    ram: int | None = None
    disk: int | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "disabled", tuple(self.disabled))  # JSON gives a list, and a Device must be hashable


class Processor(NamedTuple):
    name: str
    features: list[str]  # its instruction sets, known on Linux only


def find_device(name: str, quiet: bool = False) -> Device:
    """`quiet` is for measuring again the budget of a device that is in use."""
    name = _resolve_name(name)
    backend: Backend = "mlx" if name.startswith("mlx") else "torch"
    if not installed(backend):
        raise InputError(
            f"device {name} needs {backend}, which is not installed. "
            f"Install Homespun's `{backend}` extra: pip install '.[{backend}]'"
        )
    if name.endswith("cpu"):
        return _cpu_device(name, backend)
    if name.startswith("cuda"):
        _, _, index = name.partition(":")
        return _cuda_device(int(index or 0))
    if name == "mps":
        return _mps_device(quiet)
    return _mlx_gpu_device(quiet)


def card_serial(name: str) -> str:
    """The `serial` of the device with this name. Unlike `find_device`, it takes no memory on a card."""
    kind, _, index = _resolve_name(name).partition(":")
    if kind != "cuda" or not installed("torch"):
        return ""
    configure_allocator(kind)
    import torch

    number = int(index or 0)
    return "" if cuda.obstacle(number) else str(torch.cuda.get_device_properties(number).uuid)


def find_device_in_subprocess(name: str) -> Device:
    """Asks a process that then ends, because a supervisor that opened a GPU itself would hold memory on it."""
    if name.endswith("cpu"):
        return find_device(name)
    result = subprocess.run([sys.executable, "-P", "-m", __name__, name], capture_output=True, text=True)
    # The answer is on the last line, after whatever the framework printed.
    if result.returncode:
        raise InputError(result.stderr.strip().rpartition("\n")[2])
    return Device(**json.loads(result.stdout.splitlines()[-1]))


def configure_allocator(device_name: str) -> None:
    """Call before PyTorch first uses the device, in any process that is handed a `Device`. The user's settings win."""
    # Expandable segments leave fewer gaps. Windows lacks them, and under WSL they can fail the first allocation.
    if device_name.startswith("cuda") and not has_windows_driver() and "PYTORCH_CUDA_ALLOC_CONF" not in os.environ:
        os.environ.setdefault("PYTORCH_ALLOC_CONF", "expandable_segments:True")
    if device_name == "mps":
        # Have MPS free its cache well before the cap that the engine sets. By default it starts above the RAM's size.
        os.environ.setdefault("PYTORCH_MPS_LOW_WATERMARK_RATIO", "0.8")
        os.environ.setdefault("PYTORCH_MPS_HIGH_WATERMARK_RATIO", "1.0")


def has_windows_driver() -> bool:
    """Whether this is Windows, or Linux under WSL, which reaches a GPU through Windows' driver."""
    return sys.platform == "win32" or "microsoft" in platform.release().lower()


def installed(package: str) -> bool:
    return importlib.util.find_spec(package) is not None


@cache
def import_mlx(to_compute: bool = True) -> ModuleType:
    """Use this before any `import mlx`, which is when these settings are read. Its ring alone needs no fast BLAS."""
    # Without this, macOS may kill a long GPU command while the display is on ("Impacting Interactivity").
    os.environ.setdefault("AGX_RELAX_CDM_CTXSTORE_TIMEOUT", "1")
    # On an M5, MLX would multiply float32 matrices in TF32, which is accurate to only three digits.
    os.environ.setdefault("MLX_ENABLE_TF32", "0")
    # MLX's Linux wheel bundles the slow reference BLAS, so OpenBLAS is loaded first and its symbols win.
    if sys.platform == "linux" and not has_openblas() and to_compute:
        log.warning("MLX is about 50 times slower without OpenBLAS. Install it: apt install libopenblas0-pthread")
    return importlib.import_module("mlx.core")


@cache
def has_openblas() -> bool:
    """Also loads it into the process, where it is installed."""
    try:
        ctypes.CDLL("libopenblas.so.0", mode=ctypes.RTLD_GLOBAL)
    except OSError:
        return False
    return True


@cache
def processor() -> Processor:
    try:
        cpuinfo = Path("/proc/cpuinfo").read_text(encoding="utf-8")
    except OSError:
        return Processor(name=platform.processor() or platform.machine(), features=[])
    name = re.search(r"^model name\s*: (.*)", cpuinfo, re.MULTILINE)
    features = re.search(r"^(?:flags|Features)\s*: (.*)", cpuinfo, re.MULTILINE)  # on x86, and on Arm
    return Processor(
        name=name[1] if name else platform.machine(),
        features=features[1].split() if features else [],
    )


def _resolve_name(setting: str) -> str:
    """The name of one particular device, in place of `auto` or `gpu`."""
    asked = setting.strip().lower()
    name = _fastest_device_name() if asked in ("auto", "gpu") else asked
    if asked == "gpu" and name == "cpu":
        log.warning("device is gpu, but this machine has no GPU that Homespun can use. Using the CPU.")
    if name == "cpu" and not installed("torch"):
        return "mlx:cpu"
    if not re.fullmatch(r"cpu|cuda(:\d+)?|mps|mlx(:cpu)?", name):
        raise InputError(f"device cannot be {name!r}. Use auto, cpu, cuda:N, mps, mlx or mlx:cpu.")
    return name


def _fastest_device_name() -> str:
    if sys.platform == "darwin" and platform.machine() == "arm64":
        return "mlx" if installed("mlx") else "mps"
    if not (installed("torch") and cuda.gpu_count()):
        return "cpu"
    configure_allocator("cuda")
    index = cuda.first_usable_gpu()
    if isinstance(index, cuda.Obstacle):
        log.warning(f"Using the CPU, because {index.cause}. {index.fix}.")
        return "cpu"
    return f"cuda:{index}"


def _cpu_device(name: str, backend: Backend) -> Device:
    cpu = processor()
    # Without these instructions bfloat16 is emulated, and is several times slower than float32.
    has_bfloat16 = "avx512_bf16" in cpu.features or "amx_bf16" in cpu.features
    held = memory.footprint()
    return Device(
        name=name,
        label=cpu.name,
        backend=backend,
        kind="cpu",
        budget=limits.available_memory() + held,
        half="bfloat16" if has_bfloat16 and backend == "torch" else None,
        threads=limits.thread_count(),
        held=held,
    )


def _cuda_device(index: int) -> Device:
    configure_allocator("cuda")
    import torch

    if obstacle := cuda.obstacle(index):
        raise InputError(f"device cuda:{index} is not available: {obstacle.cause}. {obstacle.fix}.")
    properties = torch.cuda.get_device_properties(index)
    rating = cuda.rating_of(properties)
    free, _ = torch.cuda.mem_get_info(index)
    # Windows and WSL spill a process into system memory before the GPU is full, so they get a wider margin.
    margin = 3 * CUDA_MARGIN if has_windows_driver() else CUDA_MARGIN
    missing_on_amd = MISSING_ON_AMD if rating.half == "bfloat16" else MISSING_ON_OLD_AMD
    return Device(
        name=f"cuda:{index}",
        label=properties.name,
        backend="torch",
        kind="cuda",
        budget=free + torch.cuda.memory_reserved(index) - margin,
        half=rating.half,
        serial=str(properties.uuid),
        disabled=missing_on_amd if torch.version.hip else (),
        tflops=rating.tflops,
        bandwidth_gb=rating.bandwidth_gb,
        pcie_gb=pcie_gb(properties.name),
    )


def _mps_device(quiet: bool) -> Device:
    configure_allocator("mps")
    import torch

    if not torch.backends.mps.is_available():
        raise InputError("device mps is not available: it needs Apple silicon. Use --device auto.")
    chip = macos.sysctl_text("machdep.cpu.brand_string") or "Apple GPU"
    return _apple_gpu("mps", "torch", chip, torch.mps.recommended_max_memory(), quiet)


def _mlx_gpu_device(quiet: bool) -> Device:
    mx = import_mlx()
    if not mx.metal.is_available():
        raise InputError(
            "device mlx is not available: it needs Apple silicon. Use --device mlx:cpu to run MLX on this CPU."
        )
    info = mx.device_info(mx.gpu)
    return _apple_gpu("mlx", "mlx", info["device_name"], info["max_recommended_working_set_size"], quiet)


def _apple_gpu(name: str, backend: Backend, chip: str, working_set: int, quiet: bool = False) -> Device:
    """Metal's recommended working set is a fixed share of the RAM, which other programs may be using."""
    held = memory.footprint()
    budget = min(working_set, held + max(macos.available_memory() - MAC_RESERVE, 0))
    if budget < 0.9 * working_set and not quiet:
        log.info(
            f"Other programs leave {size(budget)} of the {size(working_set)} that this Mac's GPU can use. "
            "Closing them gives Homespun more."
        )
    rating = find_rating(chip)
    half = rating.half if rating else "bfloat16"
    return Device(name=name, label=chip, backend=backend, kind="metal", budget=budget, half=half, held=held)


if __name__ == "__main__":  # the other end of find_device_in_subprocess
    try:
        sys.stdout.write(json.dumps(asdict(find_device(sys.argv[1]))))
    except InputError as error:
        sys.exit(str(error))
