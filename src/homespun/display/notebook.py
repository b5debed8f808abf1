"""A progress bar for Jupyter, Colab and VS Code: one HTML output that is updated in place, and needs no widgets."""

import html
import sys
import time
from typing import Any

from homespun.display.terminal import escape_controls

SECONDS_BETWEEN_UPDATES = 0.5  # each is a message to the browser, and Jupyter drops them if they come too fast
MAX_VALIDATIONS = 6  # the first and the latest ones are shown


def in_notebook() -> bool:
    """IPython in a terminal has no kernel. Spyder's console has one, and cannot update an output."""
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel") and "spyder_kernels" not in sys.modules


class NotebookBar:
    def __init__(self) -> None:
        self.fraction = 0.0
        self.status = ""
        self.validations: list[str] = []
        self.output: Any = None  # IPython's handle, once there is something to show
        self.next_update_time = time.monotonic()

    def show_step(self, status: str, fraction: float) -> None:
        self.status = status
        self.fraction = fraction
        self._draw_if_due()

    def show_validation(self, text: str) -> None:
        self.validations.append(text)
        if len(self.validations) > MAX_VALIDATIONS:
            self.validations[1:3] = ["..."]
        self._draw_if_due()

    def close(self) -> None:
        """The last state stays in the notebook."""
        if self.output:
            self._draw()

    def _draw_if_due(self) -> None:
        if time.monotonic() >= self.next_update_time:
            self._draw()

    def _draw(self) -> None:
        text = escape_controls("\n".join([self.status, *self.validations]).strip())
        bar = f'<progress value="{self.fraction:.3f}" max="1" style="width: 100%"></progress>'
        content = {
            "text/html": f'{bar}<pre style="white-space: pre-wrap">{html.escape(text)}</pre>',
            "text/plain": text,
        }
        if self.output:
            self.output.update(content, raw=True)
        else:
            self.output = sys.modules["IPython"].display.display(content, raw=True, display_id=True)
        self.next_update_time = time.monotonic() + SECONDS_BETWEEN_UPDATES
