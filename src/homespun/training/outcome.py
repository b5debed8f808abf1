"""Saying so when a run stops learning, or ends no better than it began, or worse than it was on the way."""

import logging
import shlex
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from homespun.cluster.parallel import Parallel
from homespun.diagnosis.learning import watch_of
from homespun.runs.folder import RunFolder
from homespun.runs.manifest import RunManifest
from homespun.scoring.perplexity import score_batches
from homespun.training.events import StepEvent
from homespun.training.job import Job

log = logging.getLogger(__name__)

CLEAR_GAIN = 0.2  # a validation loss this far below the first step's loss needs no second look
MIN_GAIN = 0.01  # rows that were trained on should have lost at least this share of their loss
CLEARLY_WORSE = 0.01  # a rise in the validation loss, which is one of 1% in perplexity


def watched(events: Iterable[StepEvent], folder: RunFolder) -> Iterator[StepEvent]:
    """Pass the events on, and warn once of each thing that the doctor finds wrong with the learning."""
    watch = None
    warned_causes = set()
    for number, event in enumerate(events):
        if number == 0:  # only now is the run's folder sure to exist
            watch = watch_of(folder, before_step=event.record["step"])
        yield event
        if not watch:
            continue
        watch.add(event.record)
        for finding in watch.findings:
            if finding.cause not in warned_causes:
                warned_causes.add(finding.cause)
                log.warning("%s: %s %s", finding.cause, finding.evidence, finding.fix)


def warn_if_no_better(
    parallel: Parallel, job: Job, first_loss: float, val_loss: float, check: Callable[[], None]
) -> None:
    """The first step's rows are scored again. Other rows would differ from them by more than a short run gains."""
    if val_loss < (1 - CLEAR_GAIN) * first_loss:
        return
    rows = job.rows(job.config.start_step + 1)
    sums = np.zeros(2)  # the loss and the tokens
    batches = parallel.micro_batches(parallel.share(rows), job.workload.seq_len)
    for losses, _ in score_batches(parallel.engine, batches, check, job.workload.largest_step_tokens):
        sums += losses.sum(dtype=np.float64), len(losses)
    loss_sum, count = parallel.all_gather(*sums).sum(0).tolist()
    loss = loss_sum / count
    if loss > (1 - MIN_GAIN) * first_loss:
        log.warning(
            f"This run ended no better than it began: the loss on its first batch was {first_loss:.3f}, and is now "
            f"{loss:.3f}. If the loss rose or jumped, lower --lr. If it stayed flat, train longer or raise --lr."
        )


def warn_if_worse(folder: RunFolder, val_loss: float, val_loss_before: float | None) -> None:
    """Name the model that validated best, if that is not the run's last checkpoint."""
    best = folder.checkpoints.best()
    if best is None or best.val_loss is None:
        return
    manifest = folder.manifest()
    has_reward = manifest.objective == "grpo"
    score = "reward" if has_reward else "loss"

    def shown(loss: float) -> str:
        return f"{0.0 - loss if has_reward else loss:.3f}"

    if val_loss_before is not None and val_loss_before < min(best.val_loss, val_loss - CLEARLY_WORSE):
        log.warning(
            f"Validation got worse: the {score} was {shown(val_loss_before)} before training and is now "
            f"{shown(val_loss)}, and no checkpoint is better. Keep to {_starting_model(manifest)}, or train again with "
            f"a lower --lr, {'a larger --batch-size' if has_reward else 'fewer --epochs'} or more data."
        )
    elif best.val_loss < val_loss - CLEARLY_WORSE:
        cause = "may be chance, with few held-out prompts" if has_reward else "is a sign of overfitting"
        log.warning(
            f"Validation got worse: the {score} was {shown(best.val_loss)} at step {best.state.step} and is now "
            f"{shown(val_loss)}, which {cause}. To use that earlier checkpoint, pass --checkpoint best "
            "to generate, compare or export."
        )


def _starting_model(manifest: RunManifest) -> str:
    if manifest.parent:
        return f"the parent (--run {shlex.quote(manifest.parent.name)})"
    assert manifest.base
    return f"the base (--run {shlex.quote(manifest.base['name'])})"
