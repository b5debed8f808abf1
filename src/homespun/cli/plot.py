"""`homespun plot`."""

import homespun
from homespun.cli.flags import Json
from homespun.display.terminal import print_path


def plot(*runs: str, out_path: str | None = None, json: Json = False) -> None:
    """Plot the loss of one or more runs, with their speed and memory. A continued run is drawn after its parent.

    Args:
        runs: The names of runs under runs/, or their folders.
        out_path: A .png, .svg, .pdf or .jpg file. Default: the run's loss.png, or runs/comparison.png for several.
    """
    path = homespun.plot(*runs, out_path=out_path)
    print_path(path, as_json=json)
