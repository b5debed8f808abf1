"""`homespun join`."""

from typing import Any

import homespun
from homespun.cli.flags import Json, with_only_settings
from homespun.cli.train import print_trained

# The rest are the run's, and come from the first machine.
OWN_SETTINGS = (
    "device",
    "name",
    "memory_limit",
    "precision",
    "micro_batch",
    "recompute",
    "offload",
    "compile",
    "attention_block",
    "image_cache",
    "profile",
    "force",
    "trust_remote_code",
)


@with_only_settings(OWN_SETTINGS)
def join(address: str, code: str | None = None, /, *, json: Json = False, **settings: Any) -> None:
    """Join a run that another machine has started with `homespun train --machines N`.

    Args:
        address: The IP:PORT that the first machine printed.
        code: The code that it printed. The default is $HOMESPUN_CODE.
    """
    result = homespun.join(address, code, progress=True, **settings)
    print_trained(result, json, settings.get("device"))
