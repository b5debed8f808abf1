"""Why the server will not answer a request. Each is raised before the answer begins."""

from homespun.errors import InputError


class UnknownModel(InputError):
    """The catalog has no model of that name."""


class ModelUnavailable(InputError):
    """The model is listed but cannot be opened, as when its files are damaged or a run has no checkpoint yet."""


class QueueFull(InputError):
    """Too many requests are waiting."""


class NoMemory(InputError):
    """The model does not fit, beside the live runs and the models that are answering."""


class BadPrompt(InputError):
    """The model cannot take the prompt, or an option that came with it."""


class PromptTooLong(InputError):
    """The prompt leaves no room for an answer, in the model's context or in the memory."""
