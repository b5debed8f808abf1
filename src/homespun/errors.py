"""The three ways in which a command ends early."""


class HomespunError(Exception):
    """A failure during the work. The message names what went wrong and what to do."""

    status = 1


class InputError(HomespunError, ValueError):
    """Bad input or a refusal, found before any work."""

    status = 2


class Stopped(KeyboardInterrupt):
    """A signal stopped the run, which was saved first."""

    def __init__(self, signal: int) -> None:
        super().__init__()
        self.status = 128 + signal
