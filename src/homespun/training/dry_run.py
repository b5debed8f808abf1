"""Trying a run's largest work before its first step, so that nothing runs out of memory or disk hours later."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from homespun.backends.engine import Engine
from homespun.backends.workload import Workload
from homespun.data.batching import IGNORE_INDEX, Batch, Example, SoftTargets
from homespun.data.packing import split_micro_batches
from homespun.inference.sampler import Sampler
from homespun.inference.scheduler import Request, Scheduler
from homespun.scoring.perplexity import score_batches
from homespun.training.job import Job
from homespun.training.policy import TrainedPolicy


def dry_run(policy: TrainedPolicy) -> None:
    """This changes no weight, and leaves no gradient."""
    engine, workload = policy.parallel.engine, policy.guard.workload
    policy.within_memory(partial(_try_passes, engine, policy.job, workload, policy.check))
    if workload.objective.samples:
        policy.guard.retry(partial(_try_sampling, engine, workload, policy.check_while_sampling), sampling=True)
    if workload.objective.resident_teacher:
        policy.teacher_logprobs(_full_rows(replace(workload, row_sharing=0), engine.execution.micro_batch))


def _try_passes(engine: Engine, job: Job, workload: Workload, check: Callable[[], None]) -> None:
    rows = engine.execution.micro_batch

    def micro_batches(examples: Sequence[Example]) -> list[Batch]:
        share = workload.most_sharing > 1
        return split_micro_batches(examples, rows, workload.seq_len, engine.packs_sequences, share)

    [largest] = micro_batches(_full_rows(workload, rows))
    if workload.lengths:  # where all rows have one length, the first step is as large as any
        batches = [batch for example in job.train.dry_run_examples() for batch in micro_batches([example])] + [largest]
        offload = engine.execution.offload
        if offload.streams_weights:  # then all of a step's micro-batches are under way at once
            missing = workload.largest_step_tokens - sum(batch.computed_tokens for batch in batches)
            batches += micro_batches(_full_rows(workload, math.ceil(missing / workload.seq_len)))
        if workload.objective.has_terms:
            batches = [replace(batch, weigh=np.ones_like) for batch in batches]
        if offload.by_layer:
            engine.forward_backward_by_layer(batches, 1.0, check)
        else:
            for batch in batches:
                engine.forward_backward(batch, 1.0)
        engine.synchronize()
        check()
        engine.zero_grad()
    # A streamed validation takes a step's tokens at once, but holds less of each than a step does.
    next(score_batches(engine, [largest], check))


def _full_rows(workload: Workload, count: int) -> list[Example]:
    """Each fills a row of a micro-batch, with as many tokens shared as can be, and all its positions trained."""
    branches = math.ceil(workload.most_sharing)
    tokens = np.zeros(workload.seq_len - (branches - 1), np.int32)  # each further branch has one token of its own
    soft_targets = None
    if k := workload.objective.soft_targets:
        soft_targets = SoftTargets(np.tile(np.arange(k), (len(tokens), 1)), np.ones((len(tokens), k), np.float32))
    examples = [Example(tokens, tokens, soft_targets=soft_targets)] * min(branches, workload.objective.branches)
    # The others stand for the prefixes that different rows share, which have no targets.
    for branch in range(len(examples), branches):
        prefix = tokens[: math.ceil(min(workload.most_sharing - branch, 1) * len(tokens))]
        examples.append(Example(prefix, np.full_like(prefix, IGNORE_INDEX)))
    return [example._replace(row=row, branch=branch) for row in range(count) for branch, example in enumerate(examples)]


def _try_sampling(engine: Engine, workload: Workload, check: Callable[[], None]) -> None:
    """Every slot at its full length. One prompt is read and copied to all of them, so this takes few passes."""
    slots = engine.execution.generation_slots
    scheduler = Scheduler(engine, slots, workload.seq_len, workload.model_spec.config.vocab_size)
    prompt = [0] * max(workload.seq_len - 2, 1)
    for seed in range(slots):
        scheduler.add(Request(prompt, Sampler(max_tokens=2, temperature=1, seed=seed), top_logprobs=0))
    while scheduler.busy:
        scheduler.step()
        check()
