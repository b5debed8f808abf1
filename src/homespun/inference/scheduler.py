"""Continuous batching: which tokens each forward pass takes, for requests that come and go. It knows only token ids."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from typing import NamedTuple

import numpy as np

from homespun.backends.batch_generation import Feed
from homespun.backends.engine import Engine
from homespun.backends.sampling import Draw, Sampled
from homespun.data.batching import ImageRef
from homespun.errors import HomespunError, InputError
from homespun.inference.completion import FinishReason
from homespun.inference.sampler import BiasedSampler, Sampler
from homespun.planning.kv_cache import PREFILL_CHUNK
from homespun.storage.safetensors_io import Array

LOOKAHEAD = 4  # for each slot, so many waiting requests are searched for a prefix that they share
MIN_SHARED_TOKENS = 16  # a shorter prefix costs less to compute again than a forward pass of its own does


@dataclass(frozen=True, eq=False)
class Request:
    prompt: Sequence[int]
    sampler: Sampler  # its stop strings are left to the caller, which has the text
    stops: Collection[int] = ()  # the ids that end the answer
    image_refs: Sequence[ImageRef] = ()
    top_logprobs: int | None = None  # as in `Draw`
    answered: Sequence[int] = ()  # the tokens that it had when it lost its slot. It goes on as if it had kept that


class LogitsNotFinite(HomespunError):
    def __init__(self, request: Request) -> None:
        super().__init__(
            "The model's logits are not finite (NaN or inf). Try an earlier --checkpoint, or --precision float32."
        )
        self.request = request


class NewToken(NamedTuple):
    request: Request
    sampled: Sampled
    finish_reason: FinishReason | None  # None unless this is the request's last token


@dataclass(eq=False)
class _Sequence:
    """Tokens that take a slot. A plain instance is a prefix, which is computed once for several answers."""

    tokens: list[int]
    image_refs: Sequence[ImageRef]
    source: _Sequence | None  # while it waits: the prefix whose slot it will copy, or take over as its last user
    slot: int = -1  # until it has one
    fed: int = 0  # how many of `tokens` the slot holds

    @property
    def unread(self) -> int:
        return len(self.tokens) - self.fed

    @property
    def prompt_length(self) -> int:
        return len(self.tokens)


@dataclass(eq=False, kw_only=True)
class _Answer(_Sequence):
    request: Request
    vocab_size: int
    random: np.random.Generator = field(init=False)

    def __post_init__(self) -> None:
        self.random = np.random.default_rng(self.request.sampler.seed)
        self.random.random(len(self.request.answered))  # each token has used one number

    @property
    def prompt_length(self) -> int:
        return len(self.request.prompt)

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.request.prompt)

    @cached_property
    def seen(self) -> Array:
        seen = np.zeros(self.vocab_size, bool)
        seen[[token for token in self.tokens if token < self.vocab_size]] = True
        return seen

    def draw(self) -> Draw:
        return Draw(self.request.sampler, self.seen, self.random.random(), self.request.top_logprobs, self._offsets())

    def _offsets(self) -> Array | None:
        sampler = self.request.sampler
        if not (isinstance(sampler, BiasedSampler) and sampler.has_offsets):
            return None
        offsets = np.zeros(self.vocab_size, np.float32)
        offsets[list(sampler.logit_bias)] = list(sampler.logit_bias.values())
        tokens, counts = np.unique(np.array(self.tokens[len(self.request.prompt) :], int), return_counts=True)
        offsets[tokens] -= sampler.presence_penalty + sampler.frequency_penalty * counts
        return offsets


class Scheduler:
    """Generates for up to `slots` requests at once. Requests can be added and cancelled between steps.

    A sequence ends at `capacity` tokens, prompt and answer together. `vocab_size` is the tokenizer's: a model may pad
    its vocabulary beyond that, with ids that stand for no text. The engine's weights must not change while it is busy.
    """

    def __init__(self, engine: Engine, slots: int, capacity: int, vocab_size: int) -> None:
        self._generation = engine.start_batch_generation(slots, capacity)
        self._slots = slots
        self._capacity = capacity
        self._vocab_size = min(vocab_size, engine.model_spec.config.vocab_size)
        self._bidirectional_tokens = engine.model_spec.prefix
        self._free_slots = set(range(slots))
        self._waiting: dict[Request, _Answer] = {}  # in the order in which they will get a slot
        self._running: dict[Request, _Answer] = {}
        self._prefixes: list[_Sequence] = []

    @property
    def busy(self) -> bool:
        return bool(self._waiting or self._running)

    def add(self, request: Request) -> None:
        if not 0 < len(request.prompt) < self._capacity:
            raise InputError(f"A prompt must have from 1 to {self._capacity - 1} tokens, not {len(request.prompt)}.")
        tokens = [*request.prompt, *request.answered]
        answer = _Answer(tokens, request.image_refs, None, request=request, vocab_size=self._vocab_size)
        usable = (prefix for prefix in self._prefixes if self._can_start_from(answer, prefix))
        answer.source = max(usable, key=lambda prefix: len(prefix.tokens), default=None)
        self._waiting[request] = answer

    def cancel(self, request: Request) -> None:
        """Does nothing if the request has finished."""
        if answer := self._running.pop(request, None):
            self._release(answer)
        elif (answer := self._waiting.pop(request, None)) and answer.source and not self._is_needed(answer.source):
            self._prefixes.remove(answer.source)
            self._release(answer.source)

    def step(self) -> list[NewToken]:
        """One forward pass: a token for each request whose prompt has been read, and a chunk of the other prompts."""
        self._admit()
        chunks = self._chunks()
        drawing = [self._drawing_after(sequence) if size == sequence.unread else [] for sequence, size in chunks]
        feeds = [self._feed(*chunk, answers) for chunk, answers in zip(chunks, drawing, strict=True)]
        results = self._generation.step(feeds) if feeds else []
        for sequence, size in chunks:
            sequence.fed += size
        return [
            self._append(answer, sampled)
            for answers, result in zip(drawing, results, strict=True)
            for answer, sampled in zip(answers, result, strict=True)
        ]

    # Giving out slots.

    def _admit(self) -> None:
        # Slots are kept for those whose prefix is still being computed. The last of them takes over the prefix's.
        reserved = sum(len(self._users(prefix)) - 1 for prefix in self._prefixes if prefix.unread)
        line = list(islice(self._waiting.values(), LOOKAHEAD * self._slots))
        for place, answer in enumerate(line):
            if answer.source and answer.source.unread:
                continue
            has_room = len(self._free_slots) > reserved
            if has_room and (length := self._length_to_share(answer, line[place + 1 :])):
                reserved += len(self._users(self._share(answer, length))) - 1
            elif has_room or (answer.source and not self._is_needed(answer.source, apart_from=answer)):
                self._running[answer.request] = self._waiting.pop(answer.request)
                self._place(answer)

    def _place(self, sequence: _Sequence) -> None:
        """Give it a slot that holds its source. It must no longer count as waiting."""
        source, sequence.source = sequence.source, None
        if source and not self._is_needed(source):
            self._prefixes.remove(source)
            sequence.slot = source.slot
        else:
            sequence.slot = min(self._free_slots)  # an engine allocates only up to the highest slot in use
            self._free_slots.remove(sequence.slot)
            if source:
                self._generation.copy(source.slot, sequence.slot)
        sequence.fed = source.fed if source else 0

    def _release(self, sequence: _Sequence) -> None:
        self._generation.release(sequence.slot)
        self._free_slots.add(sequence.slot)

    # Sharing prefixes.

    def _length_to_share(self, answer: _Answer, later: Sequence[_Answer]) -> int:
        """The shortest prefix that is worth a slot of its own, or 0. A longer one can then start from that."""
        if answer.generated or len(self._prefixes) == self._slots - 1:  # a slot must be left for generating
            return 0
        least = MIN_SHARED_TOKENS
        if len(self._waiting) > len(self._free_slots):  # the prefix will keep a request from its slot
            longest = min(len(answer.tokens) + answer.request.sampler.max_tokens, self._capacity)
            least = max(least, longest // self._slots)
        already_shared = len(answer.source.tokens) if answer.source else 0
        others = (other for other in later if other.source is answer.source and not other.generated)
        lengths = (self._common_length(answer, other) for other in others)
        return min((n for n in lengths if n >= already_shared + least or n == len(answer.tokens)), default=0)

    def _share(self, answer: _Answer, length: int) -> _Sequence:
        prefix = _Sequence(answer.tokens[:length], answer.image_refs, answer.source)
        users = {
            request: other
            for request, other in self._waiting.items()
            if other.source is prefix.source and self._can_start_from(other, prefix)
        }
        for user in users.values():
            user.source = prefix
        self._waiting = users | self._waiting  # they go first, so that the prefix soon gives up its slot
        self._place(prefix)
        self._prefixes.append(prefix)
        return prefix

    def _common_length(self, first: _Sequence, second: _Sequence) -> int:
        """How many of their first tokens can be computed once for both."""
        if tuple(first.image_refs) != tuple(second.image_refs):
            return 0
        if first.tokens == second.tokens:
            return len(first.tokens)
        pairs = enumerate(zip(first.tokens, second.tokens, strict=False))
        length = next((index for index, (a, b) in pairs if a != b), min(len(first.tokens), len(second.tokens)))
        return length if length >= max(self._first_chunk(first), self._first_chunk(second)) else 0

    def _can_start_from(self, answer: _Answer, prefix: _Sequence) -> bool:
        if answer.request.answered:
            return False
        length = len(prefix.tokens)
        if answer.tokens[length - 1 : length] != prefix.tokens[-1:]:  # a quick way to rule out most of a long queue
            return False
        if len(answer.tokens) == length and not prefix.unread:  # the logits for its first token are gone
            return False
        return self._common_length(answer, prefix) == length

    def _users(self, prefix: _Sequence) -> list[_Answer]:
        return [answer for answer in self._waiting.values() if answer.source is prefix]

    def _is_needed(self, prefix: _Sequence, apart_from: _Answer | None = None) -> bool:
        return any(answer.source is prefix and answer is not apart_from for answer in self._waiting.values())

    # The forward pass.

    def _chunks(self) -> list[tuple[_Sequence, int]]:
        """The sequences in the next pass, each with its number of tokens."""
        chunks: list[tuple[_Sequence, int]] = []
        room = PREFILL_CHUNK
        for sequence in [*self._running.values(), *self._prefixes]:
            least = 1 if sequence.fed else self._first_chunk(sequence)
            # A first feed says which tokens attend both ways, so it never goes beyond the prompt.
            most = sequence.unread if sequence.fed else sequence.prompt_length
            if most == 1:
                chunks.append((sequence, 1))
            elif most and (least <= room or room == PREFILL_CHUNK):
                size = max(least, min(most, room))
                chunks.append((sequence, size))
                room -= size
        return chunks

    def _first_chunk(self, sequence: _Sequence) -> int:
        """The fewest tokens to start with. Neither images nor tokens that attend both ways can be split."""
        if sequence.image_refs:
            return sequence.prompt_length
        return max(1, min(self._bidirectional_tokens, sequence.prompt_length))

    def _drawing_after(self, sequence: _Sequence) -> list[_Answer]:
        """Those whose next token follows this sequence. Requests with one prompt draw before they have slots."""
        if isinstance(sequence, _Answer):
            return [sequence]
        return [answer for answer in self._users(sequence) if len(answer.tokens) == len(sequence.tokens)]

    def _feed(self, sequence: _Sequence, size: int, drawing: Sequence[_Answer]) -> Feed:
        tokens = sequence.tokens[sequence.fed : sequence.fed + size]
        image_refs = () if sequence.fed else sequence.image_refs
        return Feed(sequence.slot, tokens, [answer.draw() for answer in drawing], image_refs)

    def _append(self, answer: _Answer, sampled: Sampled) -> NewToken:
        if sampled.token == self._vocab_size:
            raise LogitsNotFinite(answer.request)
        request = answer.request
        answer.tokens.append(sampled.token)
        answer.seen[sampled.token] = True
        finish_reason: FinishReason | None = None
        if sampled.token in request.stops:
            finish_reason = "stop"
        elif answer.generated == request.sampler.max_tokens or len(answer.tokens) == self._capacity:
            finish_reason = "length"
        if finish_reason:
            self.cancel(request)
        return NewToken(request, sampled, finish_reason)
