"""Why the server will not answer a request. Each is raised before the answer begins."""

from homespun.errors import InputError
from homespun.inference.context import PromptTooLong as PromptTooLong


class UnknownModel(InputError):
    """The catalog has no model of that name."""


class ModelUnavailable(InputError):
    """The model is listed but cannot be opened, as when its files are damaged or a run has no checkpoint yet."""


class QueueFull(InputError):
    """Too many requests are waiting."""


class NoMemory(InputError):
    """The model does not fit in memory."""


class MemoryClaimed(NoMemory):
    """It is a live run that needs the memory."""


class BadPrompt(InputError):
    """The model cannot take the prompt, or an option that came with it."""


class Closing(ModelUnavailable):
    def __init__(self) -> None:
        super().__init__("The server is shutting down.")


def first_line(error: Exception) -> str:
    """What a client is told of an error that a framework raised."""
    return str(error).strip().partition("\n")[0] or type(error).__name__
