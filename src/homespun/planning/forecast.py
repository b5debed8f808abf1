"""Whether a cluster beats its best member on a job, and the smallest changes with which it would do better.

`homespun plan` and a run that is starting both call `forecast`. Each change is planned as the job itself is.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

from homespun.backends.workload import Workload
from homespun.errors import InputError
from homespun.planning.cluster import ClusterPlan, Member, Remedy, member_seconds, plan_cluster
from homespun.planning.exchange import Link
from homespun.planning.planner import SINGLE_PROCESS, World, plan_run
from homespun.settings.run_config import RunConfig
from homespun.units import RATES, parse

SLOW_NETWORK_SHARE = 1 / 3  # of a step. With more spent on communication, even a cluster that pays is held back
LEAST_SPEEDUP = 1.02  # that a change must reach in order to be offered
LEAST_GAIN = 1.1  # or, for a cluster that pays already, the least multiple of its speedup

# What is tried, from the smallest change.
SYNC_EVERY = (10, 20, 50, 100, 200, 500)
BATCH_FACTORS = (2, 4, 8)
LINKS = ("1Gbit", "2.5Gbit", "10Gbit", "25Gbit")
# A change must leave a run enough of these to learn.
FEWEST_OUTER_UPDATES = 10
FEWEST_STEPS = 50

OtherJob = Callable[[], tuple[Workload, RunConfig] | None]
Ladder = Iterator[tuple[str, ClusterPlan]]  # ever stronger changes of one kind, in words and as planned


class Participant(NamedTuple):
    """A member, with what it takes to plan it for another job."""

    name: str  # what messages call it
    member: Member
    alone: Member  # on a CPU, it would have all the cores
    placement: dict[str, Any]  # its own machine's settings, such as `precision`
    fits_alone: bool = False  # `forecast` finds this, and the execution of `alone`


@dataclass(frozen=True)
class Cluster:
    workload: Workload
    config: RunConfig
    participants: Sequence[Participant]
    world: World  # with `sharded` decided
    link: Link


def forecast(cluster: Cluster, with_lora: OtherJob = lambda: None, find_remedies: bool = True) -> ClusterPlan:
    """`with_lora` gives the same job with adapters, if it could have them."""
    cluster = _planned_alone(cluster)
    plan = _plan(cluster)
    if plan.speedup is None or not find_remedies:
        return plan

    ladders = [_without_slowest(cluster)]
    if is_held_back(plan):
        flags = [_local_steps(cluster), _larger_batch(cluster, plan.speedup), _lora(cluster, with_lora)]
        ladders = [*flags, *ladders, _faster_links(cluster)]
    remedies = [_smallest_that_pays(ladder, plan.speedup) for ladder in ladders]
    return replace(plan, remedies=[remedy for remedy in remedies if remedy])


def is_held_back(plan: ClusterPlan) -> bool:
    return not plan.beats_best_alone or plan.exchange_share > SLOW_NETWORK_SHARE


def describe_speedup(plan: ClusterPlan) -> str:
    verdict = "faster" if plan.beats_best_alone else "slower"
    return f"{verdict} than {plan.best_device} alone: {plan.speedup:.2f}x its {plan.best_alone:,.0f} tokens/s"


def describe_remedies(plan: ClusterPlan) -> list[str]:
    if not plan.remedies:
        return [] if plan.beats_best_alone else ["No one change makes it pay, so train on that device alone."]
    title = "Any one of these makes it faster still:" if plan.beats_best_alone else "Any one of these makes it pay:"
    return [title, *(f"  {remedy.speedup:5.2f}x  {remedy.change}" for remedy in plan.remedies)]


def _plan(cluster: Cluster) -> ClusterPlan:
    """With the executions that the participants have now."""
    world, sync_every = cluster.world, cluster.config.sync_every
    members = [participant.member for participant in cluster.participants]
    together = cluster.workload.for_cluster(len(members), bool(world.sharded), sync_every)
    plan = plan_cluster(together, members, cluster.link, world.uses_ring, sync_every)

    single = cluster.workload.for_cluster(processes=1, sharded=False, sync_every=1)
    speed_of = cache(lambda member: single.whole_step_tokens / member_seconds(single, member))
    able = [participant for participant in cluster.participants if participant.fits_alone]
    if not able:
        return plan
    best = max(able, key=lambda participant: speed_of(participant.alone))
    speedup = plan.tokens_per_second / speed_of(best.alone)
    return replace(
        plan, best_alone=speed_of(best.alone), beats_best_alone=speedup > 1, best_device=best.name, speedup=speedup
    )


# The changes.


def _smallest_that_pays(ladder: Iterable[tuple[str, ClusterPlan]], speedup: float) -> Remedy | None:
    """The first change that brings at least half of what the best of its kind would gain."""
    remedies = [Remedy(words, plan.tokens_per_second, plan.speedup) for words, plan in ladder if plan.speedup]
    best = max((remedy.speedup for remedy in remedies), default=0.0)
    worthwhile = LEAST_GAIN * speedup if speedup > 1 else LEAST_SPEEDUP
    least = max(worthwhile, (max(speedup, 1) + best) / 2)
    return next((remedy for remedy in remedies if remedy.speedup >= least), None)


def _local_steps(cluster: Cluster) -> Ladder:
    most = (cluster.workload.steps or math.inf) / FEWEST_OUTER_UPDATES
    counts = [count for count in SYNC_EVERY if cluster.config.sync_every < count <= most]
    if not counts or cluster.config.average:
        return
    # The outer state takes memory, and the same for any count.
    if changed := _planned_together(replace(cluster, config=cluster.config.replace(sync_every=counts[0]))):
        for count in counts:
            yield f"--sync-every {count}", _plan(replace(changed, config=changed.config.replace(sync_every=count)))


def _larger_batch(cluster: Cluster, speedup: float) -> Ladder:
    """Planning a large batch takes seconds. So the size is chosen with the present executions, and then planned."""
    workload = cluster.workload
    larger = {}
    for factor in BATCH_FACTORS:
        steps = workload.steps
        if steps and not cluster.config.steps:  # the run's length is in tokens or epochs
            steps = math.ceil(steps / factor)
            if steps < FEWEST_STEPS:
                break
        rows = factor * workload.batch_size
        larger[f"--batch-size {rows}"] = replace(cluster, workload=replace(workload, batch_size=rows, steps=steps))

    chosen = _smallest_that_pays(((flags, _plan(each)) for flags, each in larger.items()), speedup)
    if chosen and (changed := _planned_together(larger[chosen.change])):
        yield chosen.change, _plan(_planned_alone(changed))


def _lora(cluster: Cluster, with_lora: OtherJob) -> Ladder:
    job = with_lora()
    if job and (changed := _planned_together(replace(cluster, workload=job[0], config=job[1]))):
        yield "--method lora", _plan(_planned_alone(changed))


def _without_slowest(cluster: Cluster) -> Ladder:
    """All of a kind of device are left out together, or else half or three quarters of the devices."""
    if cluster.world.sharded:  # fewer might not hold the model
        return
    seconds = cache(lambda member: member_seconds(cluster.workload, member))
    ranked = sorted(cluster.participants, key=lambda participant: seconds(participant.member))
    labels = [participant.member.device.label for participant in ranked]
    for kept in range(len(ranked) - 1, 1, -1):
        if labels[kept] != labels[kept - 1] or kept in (len(ranked) // 2, len(ranked) // 4):
            count = len(ranked) - kept
            slowest = ranked[-1].name if count == 1 else f"the {count} slowest devices"
            yield f"leaving out {slowest}", _plan(replace(cluster, participants=ranked[:kept]))


def _faster_links(cluster: Cluster) -> Ladder:
    now = cluster.link
    if not now.is_network:
        return
    for name in LINKS:
        link = Link.rated(parse(name, RATES, name), tunnelled=now.tunnelled)
        # A cable may be no wider than Wi-Fi, and still have much less latency.
        if link.bytes_per_second > 1.5 * now.bytes_per_second or link.hop_seconds < now.hop_seconds / 5:
            yield f"a wired link of {name}", _plan(replace(cluster, link=link))


# Planning the participants anew.


def _planned_alone(cluster: Cluster) -> Cluster:
    plan = _planner(cluster, SINGLE_PROCESS)
    participants = []
    for participant in cluster.participants:
        alone, fits = plan(participant.alone, participant.placement)
        participants.append(participant._replace(alone=alone, fits_alone=fits))
    return replace(cluster, participants=participants)


def _planned_together(cluster: Cluster) -> Cluster | None:
    """None if its job does not fit every member, or has settings that conflict."""
    plan = _planner(cluster, cluster.world)
    participants = []
    for participant in cluster.participants:
        try:
            member, fits = plan(participant.member, participant.placement)
        except InputError:
            return None
        if not fits:
            return None
        participants.append(participant._replace(member=member))
    return replace(cluster, participants=participants)


def _planner(cluster: Cluster, world: World) -> Callable[[Member, dict[str, Any]], tuple[Member, bool]]:
    """A function that gives a member its execution, and says whether that fits. Alike devices share one plan."""
    plans = {}

    def plan(member: Member, placement: dict[str, Any]) -> tuple[Member, bool]:
        device = member.device
        kind = (device.label, device.backend, device.threads, device.budget // 10**8, str(placement))
        if kind not in plans:
            plans[kind] = plan_run(cluster.workload, cluster.config.replace(**placement), [device], world).tightest
        return member._replace(execution=plans[kind].execution), plans[kind].summary.fits

    return plan
