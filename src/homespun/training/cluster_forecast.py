"""Before a cluster's first step: measuring its link, and saying whether it should beat its best member."""

import logging
from dataclasses import asdict, replace
from ipaddress import ip_address
from typing import Any

from homespun.backends.roofline import measured_roofline
from homespun.backends.workload import FLOAT32
from homespun.cluster.collectives import BUCKET_SIZE, LinkSpeed, ProcessGroup
from homespun.cluster.worker_ipc import Assignment
from homespun.hardware.devices import Device
from homespun.hardware.known_devices import Roofline
from homespun.planning.cluster import ClusterPlan, Member
from homespun.planning.exchange import Link
from homespun.planning.forecast import Cluster, Participant, describe_remedies, describe_speedup, forecast, is_held_back
from homespun.planning.planner import DevicePlan, RunPlan, execution_from_json, execution_to_json
from homespun.training.alternatives import with_lora
from homespun.training.job import Job
from homespun.training.resolve import JobSpec
from homespun.units import size

log = logging.getLogger(__name__)

# The settings of a machine that decide how the planner has its devices compute.
EXECUTION_SETTINGS = ("precision", "micro_batch", "recompute", "offload", "compile", "attention_block", "image_cache")


def survey_cluster(
    group: ProcessGroup, assignment: Assignment, local_processes: int, job: Job, run_plan: RunPlan
) -> tuple[Cluster, LinkSpeed]:
    """Every process calls this, with the plan of its own device."""
    [plan] = run_plan.devices
    # A test that is much shorter than the gradient's buckets would show more of the latency than of the bandwidth.
    values = max(min(job.workload.trained_parameters, BUCKET_SIZE), group.link_test_size)
    speed = group.measure_link(values)

    descriptions = group.all_gather_json(_describe(plan, assignment.local_rank, local_processes))
    is_network = sum(description["is_first_there"] for description in descriptions) > 1
    # The ends of a tunnel are on loopback.
    tunnelled = is_network and all(ip_address(address.ip).is_loopback for address in assignment.addresses)
    link = Link.measured(speed, values, group.size, is_network, tunnelled)
    participants = [_participant(*each) for each in zip(assignment.labels, descriptions, strict=True)]
    return Cluster(job.workload, job.config, participants, run_plan.world, link), speed


def announce_forecast(cluster: Cluster, spec: JobSpec, run_plan: RunPlan, is_first_start: bool) -> bool:
    """After a resume or a change of members, it takes one line. Returns whether it warned of a slow cluster."""
    link = cluster.link
    measured = f"{size(link.bytes_per_second)}/s, {1000 * link.hop_seconds:.2g} ms latency"
    plan = forecast(cluster, lambda: with_lora(spec, run_plan))
    if is_first_start:
        log.info(f"Link: {measured}. Gradients are {size(FLOAT32 * cluster.workload.trained_parameters)}.")
    if plan.speedup is None:  # the job fits no device alone
        return False

    message = f"This cluster should be {describe_speedup(plan)}"
    if is_first_start:
        message += f", with {plan.exchange_share:.0%} of a step spent on communication."
        message = "\n".join([message, *describe_remedies(plan), *_how_to_change(plan)])
    else:
        message += f" (link: {measured})."
        if best := max(plan.remedies, key=lambda remedy: remedy.speedup, default=None):
            change = f"Starting over with {best.change}" if best.is_flag else best.change[0].upper() + best.change[1:]
            message += f" {change} would give {best.speedup:.2f}x."
    log.log(logging.WARNING if is_held_back(plan) else logging.INFO, "%s", message)
    return is_held_back(plan)


def _how_to_change(plan: ClusterPlan) -> list[str]:
    if any(remedy.is_flag for remedy in plan.remedies):
        return ["Those flags change the result, so start over with --overwrite to use one."]
    return []


def _describe(plan: DevicePlan, local_rank: int, local_processes: int) -> dict[str, Any]:
    return {
        "device": asdict(plan.device),
        "execution": execution_to_json(plan.execution),
        "roofline": measured_roofline(plan.device, plan.execution.precision),  # it is in the cache by now
        "placement": {key: plan.placement[key] for key in EXECUTION_SETTINGS},
        "machine_threads": plan.device.threads * local_processes,
        "is_first_there": local_rank == 0,
    }


def _participant(name: str, description: dict[str, Any]) -> Participant:
    device = Device(**description["device"])
    roofline = Roofline(*description["roofline"])
    alone = member = Member(device, execution_from_json(description["execution"]), roofline)
    if device.kind == "cpu":  # it shares the cores with the machine's other processes, and alone would have them all
        threads = description["machine_threads"]
        roofline = roofline._replace(flops=roofline.flops * threads / device.threads)
        alone = member._replace(device=replace(device, threads=threads), roofline=roofline)
    return Participant(name, member, alone, description["placement"])
