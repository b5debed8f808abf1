"""What an objective adds to a step's forward and backward pass, as far as memory and time depend on it."""

from dataclasses import dataclass

from homespun.model.spec import ModelSpec


@dataclass(frozen=True)
class ObjectiveWork:
    """It follows from the settings alone, so a plan needs no data. The defaults are those of next-token prediction."""

    branches: int = 1  # the examples that each row trains on: 2 for a pair, or a group's answers
    has_terms: bool = False  # whether the weights on the cross entropies depend on the examples' log-probabilities
    joint_branches: bool = False  # whether one term spans a row's examples, as a pair's does
    scoring_passes: int = 0  # further forward passes of the model in each step, each over about a step's examples
    reference_passes: int = 0  # the model's forward passes over the whole dataset, before step 1
    soft_targets: int = 0  # tokens at each trained position
    # If this is set, each step samples its examples. The dataset's are then the prompts.
    max_new_tokens: int = 0
    swaps_weights: bool = False  # whether steps score with the run's first weights, while the current ones wait
    # Where steps sample, the teacher stays loaded and scores each step. Otherwise it scores the dataset before the
    # model is loaded.
    teacher: ModelSpec | None = None

    @property
    def samples(self) -> bool:
        return self.max_new_tokens > 0

    @property
    def resident_teacher(self) -> ModelSpec | None:
        return self.teacher if self.samples else None


NEXT_TOKEN_WORK = ObjectiveWork()
