"""A run's teacher. On given data it scores the rows and is gone before the student is loaded. Otherwise it stays."""

import logging
import time
from collections.abc import Callable, Iterator
from itertools import chain, islice
from typing import NamedTuple

from homespun.backends.release import frees_memory
from homespun.data.batching import Example, count_tokens, numbered, trained_tokens
from homespun.loading.pretrained import Pretrained
from homespun.offload.grouping import groups_within
from homespun.planning.claims import claiming_memory
from homespun.planning.offload_cost import describe
from homespun.planning.planner import DevicePlan
from homespun.runs.folder import RUNS
from homespun.scoring.perplexity import EXAMPLES_AT_ONCE
from homespun.storage.direct_io import DiskError
from homespun.storage.disks import free_space
from homespun.storage.files import cache_folder
from homespun.teaching.loaded import LoadedTeacher
from homespun.teaching.placement import Placement
from homespun.teaching.stored import StoredTeacher, digest
from homespun.teaching.suitability import shared_vocab_size
from homespun.training.job import Job
from homespun.units import duration, number, size

log = logging.getLogger(__name__)

# Examples are scored and stored together until they have this many tokens. Rounding depends on what is scored together,
# so these chunks do not depend on where a run was stopped.
CHUNK_TOKENS = 2**13
PROGRESS_SECONDS = 15


class Neighbours(NamedTuple):
    """The processes of one machine, which share its cache and so divide the teacher's work."""

    rank: int = 0
    size: int = 1
    barrier: Callable[[], object] = lambda: None


ALONE = Neighbours()


def load_teacher(job: Job, placement: Placement) -> LoadedTeacher:
    return LoadedTeacher(placement.load(), *_k_and_vocab_size(job, placement.teacher), job.workload.seq_len)


def store_teacher(
    job: Job, teacher: Pretrained, plan: DevicePlan, step: int, neighbours: Neighbours, check: Callable[[], None]
) -> StoredTeacher:
    """With all that the run needs after `step`. The teacher is loaded only if the cache lacks some of that."""
    store = StoredTeacher((teacher.key, teacher.config, job.config.precision), *_k_and_vocab_size(job, teacher))

    def missing_chunks() -> Iterator[list[Example]]:
        chunks = groups_within(_distinct_examples(job, step, check), lambda example: len(example.inputs), CHUNK_TOKENS)
        return filter(None, map(store.missing, islice(chunks, neighbours.rank, None, neighbours.size)))

    sizes = [(count_tokens(chunk), trained_tokens(chunk)) for chunk in missing_chunks()]
    if sizes:
        tokens, trained = map(sum, zip(*sizes, strict=True))
        needed = trained * store.k * store.dtype.itemsize
        _require_disk(needed * neighbours.size, job.config.force)
        placement = Placement.alone(teacher, job.config, plan)
        placement.require_room(job.config)
        _announce(placement, tokens, store, needed)
        with claiming_memory(RUNS / job.config.name, plan, placement.peak_bytes):
            _score(job, placement.tested(), _with_progress(missing_chunks(), tokens), store, check)
    else:
        log.info(f"Teacher: {teacher.name}. Its log-probabilities are in the cache already.")
    neighbours.barrier()
    return store


@frees_memory
def _score(
    job: Job, placement: Placement, chunks: Iterator[list[Example]], store: StoredTeacher, check: Callable[[], None]
) -> None:
    loaded = load_teacher(job, placement)
    try:
        for chunk in chunks:
            store.add(chunk, loaded.top_logprobs(numbered(chunk), check))
    finally:
        loaded.engine.close_files()


def _k_and_vocab_size(job: Job, teacher: Pretrained) -> tuple[int, int]:
    assert job.config.teacher_top_k
    vocab_size = shared_vocab_size(teacher, job.workload.model_spec, job.tokenizer)
    return min(job.config.teacher_top_k, vocab_size), vocab_size


def _distinct_examples(job: Job, step: int, check: Callable[[], None]) -> Iterator[Example]:
    """Those of a validation, and those of the steps after `step`."""
    last_step = job.workload.steps
    assert last_step
    if not job.config.mix:  # wherever they begin, two epochs' steps hold a whole epoch
        last_step = min(last_step, step + job.train.steps_for_epochs(2, job.config.batch_size))
    seen = set()
    for examples in chain(job.val.in_order(EXAMPLES_AT_ONCE), map(job.rows, range(step + 1, last_step + 1))):
        check()
        for example in examples:
            if (key := digest(example)) not in seen:
                seen.add(key)
                yield example


def _require_disk(needed: int, force: bool) -> None:
    free = free_space(cache_folder())
    if needed > free and not force:
        raise DiskError(
            f"The teacher's log-probabilities need {size(needed)} of disk, and {cache_folder()} has {size(free)} free. "
            "Free some space, lower --teacher-top-k, or set HOMESPUN_CACHE to a folder on another disk."
        )


def _announce(placement: Placement, tokens: int, store: StoredTeacher, needed: int) -> None:
    teacher, execution = placement.teacher, placement.execution
    log.info(
        f"Teacher: {teacher.name}, {number(teacher.model_spec.parameters)} parameters in {execution.precision}. "
        f"It scores {number(tokens)} tokens before the student is loaded, in about {size(placement.peak_bytes)} of "
        f"memory. Its top {store.k:,} log-probabilities take {size(needed)} of the cache."
    )
    if execution.offload:
        log.info(f"Offloading the teacher: {describe(execution.offload, teacher.model_spec.config.num_layers)}.")


def _with_progress(chunks: Iterator[list[Example]], tokens: int) -> Iterator[list[Example]]:
    started = reported = time.monotonic()
    done = 0
    for chunk in chunks:
        yield chunk
        done += count_tokens(chunk)
        now = time.monotonic()
        if now - reported >= PROGRESS_SECONDS and done < tokens:
            reported = now
            left = (now - started) * (tokens - done) / done
            log.info(f"The teacher has scored {number(done)} of {number(tokens)} tokens. About {duration(left)} to go.")
