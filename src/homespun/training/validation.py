"""The parts of a validation: which weights it sees, its scores and samples, and early stopping."""

import logging
from contextlib import AbstractContextManager, nullcontext

from homespun.backends.engine import Engine
from homespun.inference.sampler import Sampler
from homespun.runs.metrics import Record
from homespun.runs.state import TrainState
from homespun.scoring.perplexity import score_data
from homespun.settings.run_config import RunConfig
from homespun.training.ema import ema_weights
from homespun.training.job import Job
from homespun.training.policy import TrainedPolicy
from homespun.training.sampling import generator_for

log = logging.getLogger(__name__)

GREEDY = Sampler(max_tokens=64, temperature=0)  # so that samples differ between steps only as the model does


def weights_to_validate(engine: Engine, job: Job, state: TrainState) -> AbstractContextManager[None]:
    """The moving average, if the run keeps one and it has had an update."""
    if job.config.average and job.earlier_updates + state.updates:
        return ema_weights(engine, job.workload)
    return nullcontext()


def next_token_scores(policy: TrainedPolicy) -> Record:
    job, workload = policy.job, policy.job.workload
    scores = policy.within_memory(
        lambda: score_data(policy.parallel, job.val, workload.seq_len, policy.check, workload.largest_step_tokens)
    )
    return {"val_loss": scores.loss, "val_bits_per_byte": scores.bits_per_byte, "val_accuracy": scores.accuracy}


def sample_answers(engine: Engine, job: Job) -> dict[str, str]:
    generator = generator_for(engine, job)
    prompts = job.config.sample_prompts
    texts = {each.index: each.text for each in generator.complete(prompts, GREEDY, truncate=True)}
    return {prompt: texts[index] for index, prompt in enumerate(prompts)}


def record_validation(state: TrainState, config: RunConfig, loss: float) -> None:
    """Note the loss in `state`, and finish the run if `patience` validations have brought no improvement."""
    state.validated = state.step
    if state.step == 0:  # no checkpoint has these weights, and warmup must not use up the patience
        return
    state.val_loss = loss
    if state.best_loss is None or loss < state.best_loss:
        state.best_loss = loss

    if state.plateau_loss is None or loss < state.plateau_loss - config.min_delta:
        state.plateau_loss = loss
        state.plateau = 0
        return
    state.plateau += 1
    if config.patience and state.plateau >= config.patience and not state.finished:
        log.info(
            "Stopping early: %d validations brought no improvement. Use --checkpoint best for the best weights.",
            state.plateau,
        )
        state.finished = True
