"""A run's clock: the learning rate, the end of the run, and when to validate and save."""

import math
import statistics
from collections import deque
from collections.abc import Callable

from homespun.data.dataset import Dataset
from homespun.hardware.known_devices import rated_roofline
from homespun.optim.schedule import Schedule
from homespun.planning.planner import DevicePlan
from homespun.planning.sampling import as_validation
from homespun.planning.speed import sampling_seconds, step_seconds
from homespun.runs.state import TrainState
from homespun.settings.run_config import RunConfig

OVERHEAD = 0.03  # the share of a run that validation may take by default, and likewise saving
MIN_SECONDS_BETWEEN_SAVES = 30.0
MIN_STEPS_BETWEEN_VALIDATIONS = 10
MAX_VALIDATIONS = 50  # more would add nothing to a loss curve
EPOCH_VALIDATIONS = 5  # a fine-tune that repeats its data is validated after up to this many of its epochs
FORWARD_SHARE = 3  # a training step is about three times the work of a forward pass

# Saving and training both take time in proportion to the model's size, so a save costs as much as training on a fixed
# number of tokens. These are rough figures: the faster the device, the more tokens.
SAVE_COST_IN_TOKENS = {"cpu": 500, "metal": 10_000, "cuda": 100_000}


def validation_steps(plan: DevicePlan, val: Dataset) -> float:
    """The time that a validation takes, in training steps."""
    workload, device, execution = plan.workload, plan.device, plan.execution
    if not workload.objective.samples:
        return val.tokens / FORWARD_SHARE / workload.whole_step_tokens
    roofline = rated_roofline(device, execution.precision)
    sampling = sampling_seconds(as_validation(workload, len(val)), device, execution, roofline)
    return sampling / step_seconds(workload, device, execution, roofline)


def default_eval_every(plan: DevicePlan, val: Dataset) -> int:
    # A validation that beats the best so far is followed by a save, so the two are budgeted together.
    cost = validation_steps(plan, val) + SAVE_COST_IN_TOKENS[plan.device.kind] / plan.workload.whole_step_tokens
    steps = max(cost / OVERHEAD, (plan.summary.steps or 0) / MAX_VALIDATIONS, MIN_STEPS_BETWEEN_VALIDATIONS)
    return int(float(f"{steps:.2g}"))  # two significant digits


def eval_every_for_epochs(steps_per_epoch: int, steps: int) -> int:
    """Whole epochs. Repeating data can overfit, and only a validation on the way leaves a better checkpoint."""
    least = max(steps / EPOCH_VALIDATIONS, MIN_STEPS_BETWEEN_VALIDATIONS)
    return steps_per_epoch * math.ceil(least / steps_per_epoch)


class RunClock:
    """A run ends after `steps`, or with None after the config's `minutes`. Time stopped or asleep does not count."""

    def __init__(
        self, config: RunConfig, steps: int | None, now: Callable[[], float], started: float, validation_steps: float
    ) -> None:
        """`now` counts seconds awake. `started` is when by it the run would have begun, had it never been stopped."""
        self.now = now
        self.config = config
        self.steps = steps
        self.started = started
        self.validation_steps = validation_steps
        self.schedule = Schedule(config.schedule, config.lr, config.warmup, config.min_lr_ratio)
        self.budget_seconds = (config.minutes or 0) * 60
        self.steps_timed = 0  # since this start
        self.recent_step_seconds: deque[float] = deque(maxlen=20)
        self.validation_seconds: float | None = None
        self.next_save = self.now() + MIN_SECONDS_BETWEEN_SAVES

    def elapsed(self) -> float:
        return self.now() - self.started

    def learning_rate(self, step: int, first_val_seconds: float = 0.0) -> tuple[float, bool]:
        """The rate of a step whose gradient is ready, and whether that step is the last.

        The validation before the first step comes out of the budget, but the schedule starts only after it.
        """
        if self.steps is not None:
            return self.schedule.at_step(step, self.steps), step >= self.steps

        # The first step alone says nothing, as it includes compiling.
        typical_seconds = statistics.median(self.recent_step_seconds) if self.steps_timed > 1 else 0.0
        # Training ends in time for the last validation, but gets at least half of the budget.
        reserved = self.validation_seconds or typical_seconds * self.validation_steps
        end = max(self.budget_seconds - first_val_seconds - reserved, self.budget_seconds / 2)
        elapsed = self.elapsed() - first_val_seconds
        is_last = elapsed + typical_seconds > end
        progress = 1.0 if is_last else elapsed / end
        return self.schedule.at_time(step, progress), is_last

    def seconds_left(self, step: int) -> float:
        """This goes by recent steps, so that a validation or a night's sleep does not distort it."""
        if not self.steps_timed:
            return 0.0
        if self.steps is None:
            return max(self.budget_seconds - self.elapsed(), 0.0)
        return (self.steps - step) * statistics.median(self.recent_step_seconds)

    def validation_due(self, state: TrainState) -> bool:
        if state.validated >= state.step:
            return False
        every = self.config.eval_every
        return state.step == 0 or state.finished or bool(every and state.step % every == 0)

    def save_due(self, step: int) -> bool:
        if self.config.save_every:
            return step % self.config.save_every == 0
        return self.now() >= self.next_save

    def save_soon(self) -> None:
        """Save after the next step, unless `save_every` says when to."""
        self.next_save = self.now()

    def step_took(self, seconds: float) -> None:
        self.steps_timed += 1
        self.recent_step_seconds.append(seconds)

    def validation_took(self, seconds: float) -> None:
        self.validation_seconds = seconds

    def save_took(self, seconds: float) -> None:
        self.next_save = self.now() + max(MIN_SECONDS_BETWEEN_SAVES, seconds / OVERHEAD)
