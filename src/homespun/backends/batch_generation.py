"""The interface through which an engine generates many sequences at once."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from homespun.backends.sampling import Draw, Sampled
from homespun.data.batching import ImageRef

MIN_CACHE_TOKENS = 256  # enough for a short answer never to copy its cache


class CacheShape(NamedTuple):
    """What a KV cache has room for. It grows by doubling, and is freed only when its last sequence has ended."""

    slots: int = 0
    tokens: int = 0  # in each

    def grown(self, slots: int, tokens: int) -> "CacheShape":
        """Once it has held so many slots, of which the longest has so many tokens."""
        return CacheShape(
            slots=max(self.slots, _power_of_two(slots)),
            tokens=max(self.tokens, _power_of_two(tokens), MIN_CACHE_TOKENS),
        )


def _power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


class Feed(NamedTuple):
    """The tokens that one sequence gains in a forward pass: a chunk of its prompt, or its latest token.

    Neither an image nor a prefix that attends both ways may be split between two feeds.
    """

    slot: int
    tokens: list[int]
    # One next token is sampled for each draw, all from the same logits. With none, the head is not computed.
    draws: Sequence[Draw] = ()
    image_refs: Sequence[ImageRef] = ()  # the images whose placeholders are among `tokens`


class BatchGeneration(Protocol):
    """Slots that each hold one sequence's KV cache and recurrent state. All start empty.

    What a sequence generates does not depend on its slot or on its neighbours, beyond rounding.
    """

    def step(self, feeds: Sequence[Feed]) -> list[list[Sampled]]:
        """Append each feed to its slot, and return what each of its draws chose. No slot comes twice.

        The weights are read once for all the feeds, and the device is waited for once.
        """

    def copy(self, source: int, target: int) -> None:
        """Make the empty slot `target` continue from all that `source` holds, without computing it again."""

    def release(self, slot: int) -> None:
        """Empty the slot, for another sequence."""
