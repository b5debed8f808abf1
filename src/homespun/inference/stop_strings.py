"""Ending a text at a stop string, which may arrive in several pieces."""

from collections.abc import Sequence


class StopStrings:
    """Passes on the text before the first stop string. An end that could begin one is held back until that is known."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.found = False
        self._stops = stops
        self._held_back = ""

    def add(self, piece: str, is_last: bool = False) -> str:
        """The text that can now be shown."""
        text = self._held_back + piece
        positions = [text.index(stop) for stop in self._stops if stop in text]
        if positions:
            self.found = True
            return text[: min(positions)]
        end = len(text) if is_last else self._possible_start(text)
        self._held_back = text[end:]
        return text[:end]

    def _possible_start(self, text: str) -> int:
        """The first position from which the rest of `text` begins a stop string."""
        for start in range(len(text)):
            if any(stop.startswith(text[start:]) for stop in self._stops):
                return start
        return len(text)
