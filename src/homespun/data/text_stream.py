"""Text that is read while it is still being written.

A reader is a generator that yields whenever it has to wait for more text, and returns what it has read. So a grammar
is written as for a whole text, with `yield from` before each read, and cannot tell how the text was cut into pieces.
"""

import re
from collections.abc import Container, Generator
from functools import lru_cache
from typing import TypeVar

from homespun.data.chat_replies import PIECE

T = TypeVar("T")
Reading = Generator[None, None, T]

SPACE = re.compile(r"\s")
ANY_ID = "\ufdd2"  # in a marker, it stands for the id or the count of a call. It is a noncharacter.
ID_CHARACTER = re.compile(r"[\w-]")


class Malformed(ValueError):
    """The text departs from the grammar, or ends too early."""


class TextStream:
    """A reader may set `position` back. To keep the time linear, it does so by no more than a marker or a name."""

    def __init__(self) -> None:
        self.position = 0
        self.is_complete = False
        self._characters: list[str] = []  # a string would be copied for every piece

    def add(self, piece: str) -> None:
        self._characters.extend(piece)

    def since(self, start: int) -> str:
        return "".join(self._characters[start : self.position])

    def peek(self) -> Reading[str]:
        """The next character, which is empty at the end of the text."""
        while self.position == len(self._characters):
            if self.is_complete:
                return ""
            yield
        return self._characters[self.position]

    def take(self) -> Reading[str]:
        character = yield from self.peek()
        if not character:
            raise Malformed("the text ends")
        self.position += 1
        return character

    def take_while(self, allowed: re.Pattern[str]) -> Reading[str]:
        """`allowed` matches one character."""
        start = self.position
        while (character := (yield from self.peek())) and allowed.match(character):
            self.position += 1
        return self.since(start)

    def take_arrived(self, up_to: Container[str]) -> str:
        """The text before the next of these characters, as far as it has arrived."""
        start = self.position
        while self.position < len(self._characters) and self._characters[self.position] not in up_to:
            self.position += 1
        return self.since(start)

    def take_through(self, end: str) -> Reading[str]:
        """The text up to and including the next `end`."""
        start = self.position
        while not (yield from self.skip_exactly(end)):
            yield from self.take()
            self.take_arrived(up_to=end[0])
        return self.since(start)

    def skip_space(self) -> Reading[str]:
        return self.take_while(SPACE)

    def skip_exactly(self, text: str) -> Reading[bool]:
        """Moves past `text` if it comes next, and otherwise stays."""
        start = self.position
        for character in text:
            if (yield from self.peek()) != character:
                self.position = start
                return False
            self.position += 1
        return True

    def skip(self, marker: str) -> Reading[bool]:
        """The same, with any white space before each of the marker's tags, words and signs."""
        start = self.position
        for piece in pieces_of(marker):
            yield from self.skip_space()
            if piece == ANY_ID:
                yield from self.take_while(ID_CHARACTER)
            elif not (yield from self.skip_exactly(piece)):
                self.position = start
                return False
        return True

    def skip_any(self, markers: tuple[str, ...]) -> Reading[bool]:
        for marker in markers:
            if (yield from self.skip(marker)):
                return True
        return False

    def is_at(self, *markers: str) -> Reading[bool]:
        start = self.position
        found = yield from self.skip_any(markers)
        self.position = start
        return found

    def expect(self, marker: str) -> Reading[None]:
        if not (yield from self.skip(marker)):
            raise Malformed(f"no {marker}")


@lru_cache(maxsize=1024)
def pieces_of(marker: str) -> tuple[str, ...]:
    return tuple(PIECE.findall(marker.replace(ANY_ID, f" {ANY_ID} ")))
