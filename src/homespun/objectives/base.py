"""The seam between a training objective and the trainer.

An engine computes only a weighted sum of cross entropies, and its gradient. Any loss that is a function of
log-probabilities has the gradient of such a sum, so an objective is written once, in NumPy, for every back end.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple, Protocol

from homespun.data.batching import Example
from homespun.runs.metrics import Record
from homespun.storage.safetensors_io import Array


class Mean(NamedTuple):
    """A metric as two sums, which add up over micro-batches and processes."""

    total: float
    over: float = 1.0


Metrics = Mapping[str, Mean]
NO_METRICS: Metrics = MappingProxyType({})


class TermValue(NamedTuple):
    loss: float
    # For each example, the derivative of `loss` by its cross entropies, in the shape of its log-probabilities.
    weights: Sequence[Array]
    metrics: Metrics = NO_METRICS


class Term(NamedTuple):
    """A part of a step's loss that depends on these examples alone, such as a pair's."""

    examples: Sequence[Example]
    # From each example's log-probabilities: (trained tokens,), or with soft targets (trained tokens, k).
    # It has no side effects, as it is called again when a step is repeated.
    # A value that is known without them stands in its place, which may save a forward pass.
    evaluate: Callable[[Sequence[Array]], TermValue] | TermValue


class StepSize(NamedTuple):
    """Both are sums over rows. That is why neither the micro-batch size nor the number of devices can matter."""

    denominator: float  # what the summed loss is divided by
    tokens: int


class StepLoss(NamedTuple):
    """One process's part of a step. The step's loss is the sum of all parts, divided by the summed denominators.

    The part is the sum of its `terms` if the objective has terms, and else of the examples' weighted cross entropies.
    """

    examples: Sequence[Example]  # no two have both the same `row` and the same `branch`
    size: StepSize
    whole_size: StepSize | None = None  # over all processes, if that is known without an exchange
    terms: Sequence[Term] = ()  # each example is in exactly one
    metrics: Metrics = NO_METRICS  # with those of the terms, they go into the step's row of metrics.jsonl


class Sample(NamedTuple):
    """An answer that the policy gave."""

    example: Example  # the prompt with the answer, whose tokens are the targets
    token_ids: list[int]  # of the answer, with its stop token
    text: str
    truncated: bool  # whether `max_new_tokens` ended it, and not a stop token
    entropy: float  # of the model's distribution, summed over the answer's tokens


class TopLogprobs(NamedTuple):
    """A model's likeliest tokens at each trained position of an example. Both are (trained positions, k)."""

    ids: Array
    logprobs: Array


class Policy(Protocol):
    """What an objective may ask of the model that is being trained, and of the other processes.

    Where the weights are sharded, every process must make the same calls in the same order, even with no examples.
    """

    folder: Path | None  # the run's, if this process writes to it

    def check_in(self) -> None:
        """Show a supervisor that work goes on, and raise Stopped if this process may stop at once."""

    @property
    def first_step(self) -> int:
        """Of the whole run, and not of this start."""

    @property
    def last_step(self) -> int | None:
        """None for a run that ends by the clock."""

    def rows(self, step: int) -> list[Example]:
        """The rows of any step."""

    def logprobs(self, examples: Sequence[Example]) -> list[Array]:
        """For each example, what `Term.evaluate` takes, with the weights as they are now and without dropout."""

    def reference_logprobs(self, examples: Sequence[Example]) -> list[Array]:
        """The same, with the weights that the run began with."""

    def as_reference(self) -> AbstractContextManager[None]:
        """Have `logprobs` compute with those weights meanwhile, which swaps them in only once for many calls."""

    def teacher_logprobs(self, examples: Sequence[Example]) -> list[TopLogprobs]:
        """For a run with a teacher. On given data, the examples must be those of a step or of a validation."""

    def sample(self, prompts: Sequence[Example], step: int, count: int = 1, greedy: bool = False) -> list[list[Sample]]:
        """`count` answers to each prompt, as its branches, with the weights as they are now and without dropout.

        The random numbers follow from the run's seed, `step`, the prompt's row and the branch. The longest length and
        the temperature are the run's.
        """

    def timing(self, phase: str) -> AbstractContextManager[None]:
        """Record the time meanwhile as a phase of the step, apart from its passes."""

    def share(self, examples: Sequence[Example]) -> Sequence[Example]:
        """This process's part. The examples of one row stay together."""

    def all_gather_json(self, value: Any) -> list[Any]:
        """Every process's value, by rank."""

    def stop_if_asked(self) -> None:
        """Raise Stopped in every process if any has had a signal. All must call this."""


class Objective(Protocol):
    has_terms: bool  # whether its loss is made of terms, and not of cross entropies with fixed weights

    def start(self, policy: Policy, step: int) -> None:
        """Called at each start or resume, before anything else. `step` is the last one that was taken."""

    def step_loss(self, policy: Policy, step: int, rows: Sequence[Example], own_rows: Sequence[Example]) -> StepLoss:
        """`rows` are the whole step's, and `own_rows` this process's share of them, which may be empty."""

    def validate(self, policy: Policy) -> Record | None:
        """A validation's row of metrics, with `val_loss` at least. None leaves it to next-token prediction."""


def sum_metrics(parts: Iterable[Metrics]) -> dict[str, Mean]:
    sums: dict[str, Mean] = {}
    for metrics in parts:
        for name, (total, over) in metrics.items():
            before = sums.get(name, Mean(0.0, 0.0))
            sums[name] = Mean(before.total + float(total), before.over + float(over))
    return sums


def sampling_metrics(samples: Sequence[Sample]) -> dict[str, Mean]:
    tokens = sum(len(sample.token_ids) for sample in samples)
    return {
        "completion_length": Mean(tokens, len(samples)),
        "truncated": Mean(sum(sample.truncated for sample in samples), len(samples)),
        "entropy": Mean(sum(sample.entropy for sample in samples), tokens),
    }


def means_over_processes(policy: Policy, metrics: Metrics) -> dict[str, float]:
    """A metric that nothing counted towards is left out."""
    sums = sum_metrics(policy.all_gather_json(sum_metrics([metrics])))
    return {name: total / over for name, (total, over) in sums.items() if over}
