"""The reference model's log-probabilities, computed ahead of training and kept in the run folder.

They are found by a digest of the example. So a row that comes again in a later epoch is scored only once.
"""

import base64
import hashlib
import logging
import struct
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np

from homespun.data.batching import Example, by_row, count_tokens, numbered
from homespun.objectives.base import Policy
from homespun.runs.folder import REFERENCE
from homespun.storage.files import write_bytes
from homespun.units import duration

log = logging.getLogger(__name__)

# Steps are scored together until they have this many tokens. Rounding depends on what is scored together, so these
# chunks must not depend on where a run was stopped.
CHUNK_TOKENS = 2**14
SECONDS_BETWEEN_SAVES = 10.0  # and between lines of progress
# A run that ends by the clock scores this share of its steps so far ahead, which bounds the work that is wasted.
LOOK_AHEAD = 0.125
MIN_STEPS_AHEAD = 4

# The file is a CRC-32 of the rest, the last step that is covered, and then the entries.
CHECKSUM = struct.Struct("<I")
LAST_STEP = struct.Struct("<q")
ENTRY = np.dtype([("digest", "<i8"), ("logprob", "<f8")])

ExamplesOf = Callable[[Sequence[Example]], Sequence[Example]]


class StoredReference:
    """Each answer's summed log-probability under the weights that the run began with. Every process holds them all."""

    def __init__(self, policy: Policy, examples_of: ExamplesOf, val_rows: Sequence[Example]) -> None:
        """`examples_of` gives what must be scored for the rows of a step, or of a validation."""
        self.policy = policy
        self.examples_of = examples_of
        self.path = policy.folder / REFERENCE if policy.folder else None
        self.logprobs: dict[int, float] = {}
        self.last_step = policy.first_step - 1
        self._restore()

        val_examples = self._missing(examples_of(val_rows))
        last_step = policy.last_step or 0
        if val_examples or self.last_step < last_step:
            log.info("Computing the reference's log-probabilities, once for the whole run")
            self._compute(last_step, val_examples)

    def __getitem__(self, example: Example) -> float:
        return self.logprobs[_digest(example)]

    def cover(self, step: int) -> None:
        """Every process calls this before each step. It has work only if the run's length is not known."""
        if step > self.last_step:
            self._compute(step + max(int(LOOK_AHEAD * step), MIN_STEPS_AHEAD))

    def _compute(self, last_step: int, val_examples: Sequence[Example] = ()) -> None:
        first_step = self.last_step
        started = saved = time.monotonic()
        try:
            with self.policy.as_reference():
                self._score(val_examples)
                for step, examples in self._chunks(last_step):
                    self._score(self._missing(examples))
                    self.last_step = step
                    self.policy.stop_if_asked()
                    if time.monotonic() - saved > SECONDS_BETWEEN_SAVES and step < last_step:
                        self._save()
                        saved = time.monotonic()
                        left = (saved - started) / (step - first_step) * (last_step - step)
                        log.info(f"Reference: {step:,} of {last_step:,} steps scored, {duration(left)} left")
        finally:
            self._save()

    def _chunks(self, last_step: int) -> Iterator[tuple[int, list[Example]]]:
        """The last step of each chunk, and its examples."""
        examples: list[Example] = []
        for step in range(self.last_step + 1, last_step + 1):
            examples += self.examples_of(self.policy.rows(step))
            if step == last_step or count_tokens(examples) >= CHUNK_TOKENS:
                yield step, examples
                examples = []

    def _missing(self, examples: Sequence[Example]) -> list[Example]:
        """In whole rows, whose prompt is computed once."""
        rows = [row for row in by_row(examples) if any(_digest(example) not in self.logprobs for example in row)]
        return [example for row in rows for example in row]

    def _score(self, examples: Sequence[Example]) -> None:
        if not examples:
            return
        distinct = {tuple(map(_digest, row)): row for row in by_row(examples)}
        own = self.policy.share(numbered([example for row in distinct.values() for example in row]))
        sums = [float(logprobs.sum(dtype=np.float64)) for logprobs in self.policy.logprobs(own)]
        for entries in self.policy.all_gather_json(list(zip(map(_digest, own), sums, strict=True))):
            for digest, logprob in entries:
                self.logprobs.setdefault(digest, logprob)

    def _restore(self) -> None:
        """All processes take the longest file that any of them has, so a machine that joins computes nothing again."""
        content = self._read()
        own = [len(content), zlib.crc32(content)]
        versions = self.policy.all_gather_json(own)
        longest = max(versions)
        if min(versions) != longest:
            offers = self.policy.all_gather_json(base64.b64encode(content).decode() if own == longest else "")
            content = base64.b64decode(max(offers, key=len))
        if content:
            (self.last_step,) = LAST_STEP.unpack_from(content)
            self.logprobs = dict(np.frombuffer(content, ENTRY, offset=LAST_STEP.size).tolist())
        if own != longest:
            self._save()

    def _read(self) -> bytes:
        if not (self.path and self.path.exists()):
            return b""
        stored = self.path.read_bytes()
        content = stored[CHECKSUM.size :]
        if content and stored.startswith(CHECKSUM.pack(zlib.crc32(content))):
            return content
        log.warning(f"{self.path} is damaged, so it is made again.")
        return b""

    def _save(self) -> None:
        if self.path and self.logprobs:
            content = LAST_STEP.pack(self.last_step) + np.fromiter(self.logprobs.items(), ENTRY).tobytes()
            write_bytes(self.path, CHECKSUM.pack(zlib.crc32(content)) + content)


def _digest(example: Example) -> int:
    digest = hashlib.blake2b(np.array([example.inputs, example.targets], "<i4").tobytes(), digest_size=8)
    for image in example.image_refs:
        digest.update(_image_digest(image.path))
    return int.from_bytes(digest.digest(), "little", signed=True)


@lru_cache(maxsize=2**12)
def _image_digest(path: str) -> bytes:
    """Of its content, since its path differs between machines."""
    return hashlib.blake2b(Path(path).read_bytes()).digest()
