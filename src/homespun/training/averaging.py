"""A running average of the weights. It is the model that is validated, and that a checkpoint offers for use."""

from collections.abc import Iterator
from contextlib import contextmanager

from homespun.backends.engine import Engine
from homespun.tensors import Array


def exchanged(name: str) -> str:
    """Between an engine's names and a checkpoint's, either way. On disk the weight's own name holds the average."""
    weight, _, slot = name.partition(":")
    return {"": f"{weight}:average", "average": weight}.get(slot, name)


@contextmanager
def averaged(engine: Engine) -> Iterator[None]:
    def swapped() -> Iterator[tuple[str, Array]]:
        for name in engine.network.trained:
            yield from [(exchanged(each), engine.dump(each).copy()) for each in (name, exchanged(name))]

    engine.load(swapped())
    try:
        yield
    finally:
        engine.load(swapped())
