"""`homespun doctor`."""

from __future__ import annotations

from typing import TYPE_CHECKING

import homespun
from homespun.cli.flags import Json
from homespun.display.terminal import print_json, print_result
from homespun.errors import HomespunError
from homespun.units import duration, size

if TYPE_CHECKING:
    from homespun.diagnosis.comparison import Comparison
    from homespun.diagnosis.reports import Report
    from homespun.diagnosis.summary import Summary

SMALLEST_SHARE = 0.005  # a phase that takes less of the time would be shown as 0%


def doctor(
    *runs: str,
    hosts: str | None = None,
    host_index: int | None = None,
    device: str | None = None,
    peer_timeout: float | None = None,
    selftest: bool = False,
    json: Json = False,
) -> None:
    """Explain why a run is slow or not learning, or why one is slower than another. With no run, check this machine.

    Args:
        runs: One or two runs, or logs of LLaMA-Factory, transformers, mlx-lm or mlx-pretrain, as files or folders.
        hosts: Test a cluster's network without training. Give the same IP:PORT,IP:PORT list on each machine.
        host_index: This machine's position in the list of hosts, counting from 0.
        device: This machine's devices in the cluster test, or the device for the self-test.
        peer_timeout: The seconds to wait for the other machines. Default: 60.
        selftest: Compare every fast kernel with plain operators on one device, and print a report for a bug report.
    """
    report = homespun.doctor(
        *runs, hosts=hosts, host_index=host_index, device=device, peer_timeout=peer_timeout, selftest=selftest
    )
    if json:
        print_json(report)
    elif selftest:
        _print_selftest(report)
    else:
        _print_examination(report)
    failed = [check.name for check in report.checks if not check.ok]
    if failed:
        from homespun.selftest.process import OFFLOADING  # only now, so that the command line starts quickly

        advice = "A run goes without a fast path that fails."
        if OFFLOADING in failed:
            advice += " Offloading has no such fallback, so train with --offload off."
        raise HomespunError(f"The self-test failed: {', '.join(failed)}. {advice}")


def _print_selftest(report: Report) -> None:
    for name, value in report.environment.items():
        print_result(f"{name:<15}{value}")
    print_result()
    width = max((len(check.name) for check in report.checks), default=0)
    for check in report.checks:
        outcome = f"FAILED  {check.problem}"
        if check.ok and check.seconds and check.seconds_without:
            outcome = f"ok      {1000 * check.seconds:,.0f} ms with it, {1000 * check.seconds_without:,.0f} ms without"
        print_result(f"{check.name:<{width}}  {outcome}")
    print_result("\nThe times are those of a tiny model. They do not predict a run's speed.")
    for note in report.notes:
        print_result(note)


def _print_examination(report: Report) -> None:
    _print_devices(report)
    _print_cluster_test(report)
    for run in report.runs:
        _print_run(run)
    if report.comparison:
        _print_comparison(report.comparison)
    _print_findings(report)
    for note in report.notes:
        print_result(f"\n{note}")


def _print_devices(report: Report) -> None:
    for device in report.devices:
        budget = f"memory budget {size(device['budget_bytes'])}"
        compute = f"{_flops(device['flops_per_second'])} in {device['precision']}"
        bandwidth = f"memory bandwidth {size(device['bytes_per_second'])}/s"
        print_result(f"{device['device']:<8} {device['hardware']}: {budget}, {compute}, {bandwidth}")


def _print_cluster_test(report: Report) -> None:
    link = report.cluster
    if not link:
        return
    for process in link["processes"]:
        print_result(process)
    latency = f"{1000 * link['latency_seconds']:.2g} ms latency"
    print_result(f"Connected over {link['engine']}: {size(link['bytes_per_second'])}/s, {latency}.")


def _print_run(run: Summary) -> None:
    title = f"{run.name} ({run.trainer})"
    if run.step:
        title += f", at step {run.step:,}"
    if run.steps:
        title += f" of {run.steps:,}"
    print_result(title)
    _print_speed(run)
    _print_roofline(run)
    for missing in run.unknown:
        print_result(f"  Unknown  {missing}")
    print_result()


def _print_speed(run: Summary) -> None:
    if not run.seconds_per_step:
        return
    speed = f"{run.seconds_per_step:,.2f} s per step"
    if run.tokens_per_second:
        speed = f"{run.tokens_per_second:,.0f} tokens/s, {speed}"
    if run.seconds_left:
        speed += f", {duration(run.seconds_left)} left"
    print_result(f"  Speed    {speed}")

    total = sum(run.seconds.values())
    shares = {phase: seconds / total for phase, seconds in run.seconds.items()}
    shown = [f"{phase} {share:.0%}" for phase, share in shares.items() if share >= SMALLEST_SHARE]
    print_result(f"  Time     {', '.join(shown)}")


def _print_roofline(run: Summary) -> None:
    """How much of the device's measured peak compute and bandwidth each phase of a step reaches."""
    roofline = run.ceiling
    if not roofline:
        return
    peak_flops = roofline["flops_per_second"]
    peak_bandwidth = roofline["bytes_per_second"]
    peaks = f"{_flops(peak_flops)} and {size(peak_bandwidth)}/s"
    if roofline["beaten"]:
        print_result(
            f"  Roofline at least {peaks}. The run beat the measured peak, so the machine was probably busy "
            "when that was timed. The next run times it again."
        )
        return
    print_result(f"  Roofline {peaks}, measured on this device")
    for name, phase in roofline["phases"].items():
        compute = f"{phase['flops_per_second'] / peak_flops:.0%} of peak compute"
        bandwidth = f"about {phase['bytes_per_second'] / peak_bandwidth:.0%} of peak bandwidth"
        print_result(f"    {name:<9}{compute}, {bandwidth}; bound by {phase['bound']}")
    if roofline["most_gain"]:
        print_result(
            f"  MFU      {roofline['utilisation']:.0%} of peak compute, so no tuning at this precision "
            f"could make the run more than {roofline['most_gain']:.1f}x faster."
        )


def _print_comparison(comparison: Comparison) -> None:
    print_result("Changed settings:" if comparison.changed else "No setting is known to have changed.")
    for name, (before, after) in comparison.changed.items():
        print_result(f"  {name}: {_or_unset(before)} -> {_or_unset(after)}")
    for line in comparison.explanation:
        print_result(line)


def _print_findings(report: Report) -> None:
    if not report.findings:
        print_result("\nNo findings.")
        return
    print_result("\nFindings, starting with the costliest:")
    for rank, finding in enumerate(report.findings, start=1):
        cost = f", about {duration(finding.seconds_lost)} lost" if finding.seconds_lost else ""
        print_result(f"\n{rank}. {finding.cause} ({finding.basis}{cost})")
        print_result(f"   {finding.evidence}")
        print_result(f"   Fix: {finding.fix}")


def _or_unset(value: object) -> object:
    return "unset" if value is None else value


def _flops(rate: float) -> str:
    return f"{rate / 1e12:.1f} TFLOP/s" if rate >= 1e12 else f"{rate / 1e9:.0f} GFLOP/s"
