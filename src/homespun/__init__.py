"""Pretrain and fine-tune language models on the machines you own."""

import logging
from typing import TYPE_CHECKING, Any

from homespun.errors import HomespunError, InputError
from homespun.version import __version__ as __version__

if TYPE_CHECKING:
    from homespun.api import (
        clean,
        compare,
        doctor,
        eval,
        export,
        find_lr,
        generate,
        join,
        list_runs,
        load,
        plan,
        plot,
        preview,
        serve,
        tokenizer,
        train,
    )

__all__ = [
    "HomespunError",
    "InputError",
    "clean",
    "compare",
    "doctor",
    "eval",
    "export",
    "find_lr",
    "generate",
    "join",
    "list_runs",
    "load",
    "plan",
    "plot",
    "preview",
    "serve",
    "tokenizer",
    "train",
]

logging.getLogger(__name__).addHandler(logging.NullHandler())


def __getattr__(name: str) -> Any:
    """The functions are imported on first use, so that `homespun --help` answers at once."""
    if name not in __all__:
        raise AttributeError(f"module 'homespun' has no attribute {name!r}")
    from homespun import api

    return getattr(api, name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
