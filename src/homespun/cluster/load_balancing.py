"""Dividing a step among devices of unequal speed, and saying when that does not pay."""

import logging
from collections.abc import Sequence

import numpy as np

from homespun.cluster.parallel import DeviceTimes
from homespun.cluster.row_assignment import Load, Pace, assign_greedily, assign_rows
from homespun.storage.safetensors_io import Array

log = logging.getLogger(__name__)

SPEED_DECAY = 0.8  # of the moving average of a device's speed, which thus follows a change within about five steps
MAX_SLOWDOWN = 3  # a step that took longer than this many times its prediction counts as that, since it may be a stall
# A device without rows cannot be measured. Its estimate grows by this factor in each step, so that one which was only
# busy for a while gets rows again.
IDLE_GROWTH = 1.02
# How much of a device's time is fixed changes slowly, and shows only where its share varies from step to step.
FIXED_DECAY = 0.98
FIXED_PRIOR = 0.1  # how much squared variation the assumption that none is fixed is worth
MAX_FIXED = 0.75  # with more, shares could swing back and forth
ADVICE_STEP = 10  # enough steps for a steady median, and early enough to start over cheaply


def assign_by_speed(lengths: Sequence[int], speeds: Sequence[float]) -> list[int]:
    """A device for each row, where all that is known of the devices is their speeds."""
    return assign_greedily(lengths, [Pace(fixed=0.0, per_token=1 / speed) for speed in speeds])


class DeviceTiming:
    """One device's recent steps, as a line through their mean work and their mean time."""

    def __init__(self, estimate: float) -> None:
        self.work = estimate
        self.seconds = 1.0
        self.weight = 0.0  # of the measurements in those means. The estimate has none, so the first one replaces it
        # The line's slope is fitted to the relative changes between steps, which a drift in speed hardly disturbs.
        self.latest: tuple[float, float] | None = None
        self.variation = 0.0
        self.covariation = 0.0

    @property
    def pace(self) -> Pace:
        proportional = (self.covariation + FIXED_PRIOR) / (self.variation + FIXED_PRIOR)
        proportional = min(max(proportional, 1 - MAX_FIXED), 1.0)
        return Pace(fixed=(1 - proportional) * self.seconds, per_token=proportional * self.seconds / self.work)

    def record(self, work: int, seconds: float) -> None:
        seconds = max(seconds, 1e-6)
        if self.weight > 1:
            seconds = min(seconds, MAX_SLOWDOWN * self.pace.seconds(work))
        self.weight += 1
        self.work += (work - self.work) / self.weight
        self.seconds += (seconds - self.seconds) / self.weight
        if self.latest:
            more_work = (work - self.latest[0]) / self.work
            more_time = (seconds - self.latest[1]) / self.seconds
            self.variation = FIXED_DECAY * self.variation + more_work * more_work
            self.covariation = FIXED_DECAY * self.covariation + more_work * more_time
        self.latest = work, seconds


class DeviceSpeeds:
    """Every process feeds this the same numbers, so all divide a step alike. Its arithmetic is exact to the bit."""

    def __init__(self, estimates: Sequence[float]) -> None:
        self.devices = [DeviceTiming(estimate) for estimate in estimates]

    @property
    def rates(self) -> Array:
        """Each device's work in a second, at the size of its recent shares."""
        return np.array([device.work / device.seconds for device in self.devices])

    def record(self, works: Sequence[int], seconds: Sequence[float]) -> None:
        before = self.rates.tolist()
        for device, work, taken in zip(self.devices, works, seconds, strict=True):
            device.weight *= SPEED_DECAY
            if work:
                device.record(work, taken)

        rates = self.rates.tolist()
        busiest = max(range(len(works)), key=lambda rank: works[rank])
        for device, work, rate in zip(self.devices, works, rates, strict=True):
            if not device.latest:  # its estimate only says how it compares with the others
                device.seconds *= before[busiest] / rates[busiest]
            if not work and rate < max(rates):
                device.seconds /= IDLE_GROWTH


class LoadBalancer:
    def __init__(self, labels: Sequence[str], estimates: Sequence[float], sharded: bool, local_steps: int) -> None:
        """`labels` name the processes in messages, and `estimates` are their planned tokens a second."""
        self.labels = labels
        self.speeds = DeviceSpeeds(estimates)
        self.sharded = sharded
        self.local_steps = local_steps
        self.was_warned = False  # whether the forecast before step 1 has given its advice already
        self.steps = 0
        self.history: list[DeviceTimes] = []
        self.step_works: list[int] = []  # of the same steps

    def assign(self, rows: Sequence[Load]) -> list[int]:
        if self.sharded:  # the processes wait for each other at every layer, so their timings do not show their speeds
            return assign_by_speed([row.work for row in rows], [1.0] * len(self.labels))
        return assign_rows(rows, [device.pace for device in self.speeds.devices])

    def record(self, times: DeviceTimes, works: Sequence[int], busy_seconds: Sequence[float]) -> None:
        """`busy_seconds` is all that each process did for its `works` between two exchanges."""
        self.steps += 1
        if self.steps == 1:  # its time includes compiling
            return
        self.speeds.record(works, busy_seconds)
        if self.steps <= ADVICE_STEP:
            self.history.append(times)
            self.step_works.append(sum(works))
        # The advice is mostly to take local steps, so a run that takes them gets none.
        if self.steps == ADVICE_STEP and self.local_steps == 1:
            self._advise(DeviceTimes(*np.median(self.history, axis=0)))

    def _advise(self, typical: DeviceTimes) -> None:
        for rank in np.flatnonzero(typical.tokens == 0).tolist():
            log.warning(
                f"{self.labels[rank]} gets no share of a batch, and only slows the run. "
                "Leave it out, or raise --batch-size."
            )

        computing = typical.compute_seconds.max()
        exchanging = typical.exchange_seconds.min()  # the slowest process waits for nobody, so this is the link's time
        step_seconds = computing + exchanging
        alone = [device.pace.seconds(round(np.median(self.step_works))) for device in self.speeds.devices]
        fastest = int(np.argmin(alone))
        if self.was_warned and not self.sharded:
            log.info(
                f"Measured over {ADVICE_STEP} steps: {alone[fastest] / step_seconds:.2f}x the speed of "
                f"{self.labels[fastest]}, with {exchanging / step_seconds:.0%} of a step spent on communication."
            )
            return

        if exchanging > computing / 2:
            # Enough local steps to bring the exchange down to a tenth of the computing.
            sync_every = min(100, max(10, round(10 * exchanging / computing)))
            log.warning(
                f"Exchanging gradients takes {exchanging / step_seconds:.0%} of each step. "
                f"--sync-every {sync_every} would remove most of that."
            )

        if alone[fastest] < step_seconds and not self.sharded:
            log.warning(
                f"{self.labels[fastest]} alone would be faster: {alone[fastest]:.2g} s a step, "
                f"against {step_seconds:.2g} s."
            )
