"""The doctor's examinations: of one or two runs, of this machine, of a device's fast paths, and of a cluster."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypedDict

from homespun.backends.roofline import mark_beaten, measured_roofline
from homespun.cluster.code import Code
from homespun.cluster.topology import Topology
from homespun.compat.trainer_logs import read_log
from homespun.diagnosis.comparison import Comparison, compare
from homespun.diagnosis.learning import learning_findings
from homespun.diagnosis.machines import device_findings, power_findings
from homespun.diagnosis.rules import costliest_first, findings
from homespun.diagnosis.summary import Summary, summarize
from homespun.errors import HomespunError, InputError
from homespun.hardware.cuda import gpu_count
from homespun.hardware.devices import Device, find_device, has_windows_driver
from homespun.results import readable
from homespun.runs.folder import RunFolder
from homespun.runs.metrics import read_metrics
from homespun.runs.traces import Finding, Trace, trace_of
from homespun.selftest.process import Check
from homespun.selftest.report import check_every_path, environment
from homespun.selftest.verdicts import how_to_install

GPU_UTILIZATION_NOTE = (
    "The GPU and memory utilization in nvidia-smi are the shares of time in which the GPU or its memory did anything "
    "at all. They do not say how much of its compute or bandwidth is used. The MFU from `homespun doctor RUN` does."
)
SYSMEM_FALLBACK_NOTE = (
    "When a GPU is out of memory, Windows moves data to system RAM without an error, and training becomes very slow. "
    "Homespun stays below that point. For other trainers, set CUDA - Sysmem Fallback Policy to Prefer No Sysmem "
    "Fallback in the NVIDIA Control Panel."
)


class DeviceReport(TypedDict):
    device: str
    hardware: str
    budget_bytes: int
    threads: int
    precision: str  # The one in which the rates were measured.
    flops_per_second: float
    bytes_per_second: float


class LinkReport(TypedDict):
    """What `cluster/link_test.py` measured."""

    engine: str  # The transport. The key is public, and so keeps its name.
    processes: list[str]
    latency_seconds: float
    bytes_per_second: float
    sum_is_right: bool


@readable
@dataclass(frozen=True)
class Report:
    """What `homespun.doctor` returns. Each examination fills in only the fields that concern it."""

    findings: list[Finding]
    runs: list[Summary] = field(default_factory=list)
    comparison: Comparison | None = None
    devices: list[DeviceReport] = field(default_factory=list)
    cluster: LinkReport | None = None
    notes: list[str] = field(default_factory=list)
    checks: list[Check] = field(default_factory=list)
    environment: dict[str, str] = field(default_factory=dict)


def open_trace(name: str | Path) -> Trace:
    """The trace of a Homespun run, or of another trainer's log."""
    path = Path(name).expanduser()
    if not RunFolder.find(name) and path.exists():
        return read_log(path)
    trace = trace_of(str(name), read_metrics(RunFolder.named(name).health))
    if not trace.spans:
        trace.unknown = ["speed: the run has not taken two steps yet"]
    return trace


def review_roofline(trace: Trace) -> None:
    """A roofline that a run has beaten was timed while the machine was busy, and must not stay in the cache."""
    use = summarize(trace).ceiling
    if use and use["beaten"]:
        mark_beaten(trace.start["ceiling"]["flops"])


def examine_runs(names: Sequence[str | Path]) -> Report:
    """With two runs, the findings are about the second."""
    if len(names) > 2:
        raise InputError("The doctor takes one run, or two to compare.")
    traces = [open_trace(name) for name in names]
    for trace in traces:
        review_roofline(trace)
    run_findings = findings(traces[-1])
    comparison = None
    if len(traces) == 2:
        comparison, pair_findings = compare(traces[0], traces[1])
        # Where both name the same cause, the comparison's finding is kept, since it can point to the setting.
        pair_causes = {finding.cause for finding in pair_findings}
        run_findings = pair_findings + [finding for finding in run_findings if finding.cause not in pair_causes]
    folder = RunFolder.find(names[-1])
    ran_on_nvidia = any(len(trace.reading_values("gpu_busy")) for trace in traces)
    return Report(
        findings=(learning_findings(folder) if folder else []) + costliest_first(run_findings),
        runs=[summarize(trace) for trace in traces],
        comparison=comparison,
        notes=[GPU_UTILIZATION_NOTE] if ran_on_nvidia else [],
    )


def examine_machine() -> Report:
    devices = _usable_devices()
    machine_findings: list[Finding] = []
    device_reports = []
    for device in devices:
        precision = device.half or "float32"
        roofline = measured_roofline(device, precision)
        # A run takes the first device by default, so only that one can be the wrong choice.
        machine_findings += device_findings(device, roofline, precision, gpu_in_use=device != devices[0])
        device_reports.append(
            DeviceReport(
                device=device.name,
                hardware=device.label,
                budget_bytes=device.budget,
                threads=device.threads,
                precision=precision,
                flops_per_second=roofline.flops,
                bytes_per_second=roofline.bandwidth,
            )
        )
    machine_findings += power_findings()

    notes = []
    if any(device.kind == "cuda" for device in devices):
        notes.append(GPU_UTILIZATION_NOTE)
        if has_windows_driver():
            notes.append(SYSMEM_FALLBACK_NOTE)
    return Report(findings=machine_findings, devices=device_reports, notes=notes)


def examine_fast_paths(device: Device) -> Report:
    checks = check_every_path(device)
    notes = [tip for check in checks if not check.ok and (tip := how_to_install(check.name, device))]
    return Report(findings=[], checks=checks, environment=environment(device), notes=notes)


def _usable_devices() -> list[Device]:
    """GPUs first."""
    cuda_names = [f"cuda:{index}" for index in range(gpu_count())]
    devices: dict[str, Device] = {}
    for name in ["mlx", "mps", *cuda_names, "cpu", "mlx:cpu"]:
        try:
            device = find_device(name)
        except InputError:
            continue
        devices.setdefault(device.name, device)  # Without PyTorch, "cpu" also gives mlx:cpu.
    return list(devices.values())


def examine_cluster(topology: Topology, devices: Sequence[Device], timeout: float) -> Report:
    from homespun.cluster.host_supervisor import HostSupervisor  # the network's modules would slow every command

    if topology.alone:
        raise InputError("A cluster needs two processes: list more --hosts, or more than one --device.")
    code = Code.from_environment() if topology.hosts else None
    with HostSupervisor(topology, devices, timeout, restarts=0, code=code) as supervisor:
        try:
            supervisor.agree("met", {"the command": "doctor"}, limit=timeout)
            [link] = supervisor.results("homespun.cluster.link_test", {})
        except InputError:
            raise
        except HomespunError as error:
            unreachable = Finding(
                cause="unreachable",
                evidence=str(error),
                fix="Run the same command on every host. In each firewall, open the host's port and the few above it.",
            )
            return Report(findings=[unreachable])

    if link["sum_is_right"]:
        return Report(findings=[], cluster=link)
    wrong_sum = Finding(
        cause="wrong-sum",
        evidence="An all-reduce of known values gave the wrong sum.",
        fix="Install the same versions of MLX and PyTorch on every host.",
    )
    return Report(findings=[wrong_sum], cluster=link)
