"""What the trainer remembers beside the tensors, as it is stored in a checkpoint's state.json."""

from dataclasses import dataclass
from typing import Any

INITIAL_LOSS_SCALE = 2.0**16  # as in PyTorch's GradScaler


@dataclass
class TrainState:
    step: int = 0
    updates: int = 0  # steps that were applied, and not skipped
    tokens: int = 0
    seconds: float = 0.0  # wall time spent training, over all starts
    finished: bool = False  # whether the last step has been taken

    first_loss: float | None = None  # of the run's first step, before any update
    first_val_seconds: float = 0.0  # what the validation before the first step took
    validated: int = 0  # the step of the latest validation, or -1 while that of step 0 is due
    val_loss: float | None = None
    best_loss: float | None = None
    plateau_loss: float | None = None  # the last validation loss that counted as an improvement
    plateau: int = 0  # validations since then

    loss_scale: float = INITIAL_LOSS_SCALE  # for float16

    # The automatic choices. A resume reuses them, because other ones would round differently.
    placement: dict[str, Any] | None = None  # the placement settings and the device for which `execution` was chosen
    execution: dict[str, Any] | None = None  # an ExecutionConfig, as JSON
    eval_every: int | None = None

    @property
    def complete(self) -> bool:
        return self.finished and self.validated == self.step

    def to_json(self) -> dict[str, Any]:
        """The keys are part of the stored format, and stay as they are when a field is renamed."""
        choices = {"asked": self.placement, "tactics": self.execution, "eval_every": self.eval_every}
        return {
            "step": self.step,
            "updates": self.updates,
            "tokens": self.tokens,
            "seconds": self.seconds,
            "finished": self.finished,
            "first_loss": self.first_loss,
            "first_val_seconds": self.first_val_seconds,
            "validated": self.validated,
            "val_loss": self.val_loss,
            "best_loss": self.best_loss,
            "plateau_loss": self.plateau_loss,
            "plateau": self.plateau,
            "loss_scale": self.loss_scale,
            "placement": {key: value for key, value in choices.items() if value is not None},
        }

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> "TrainState":
        choices = record["placement"]
        return cls(
            step=record["step"],
            updates=record["updates"],
            tokens=record["tokens"],
            seconds=record["seconds"],
            finished=record["finished"],
            first_loss=record.get("first_loss"),
            first_val_seconds=record.get("first_val_seconds", 0.0),
            validated=record["validated"],
            val_loss=record["val_loss"],
            best_loss=record["best_loss"],
            plateau_loss=record["plateau_loss"],
            plateau=record["plateau"],
            loss_scale=record["loss_scale"],
            placement=choices.get("asked"),
            execution=choices.get("tactics"),
            eval_every=choices.get("eval_every"),
        )
