"""A running average of the weights. It is the model that is validated, and that a checkpoint offers for use."""

from collections.abc import Iterator
from contextlib import contextmanager

from homespun.backends.engine import Engine
from homespun.planning.work import Work
from homespun.tensors import Array


def exchanged(name: str, work: Work) -> str:
    """Between an engine's names and a checkpoint's, either way. On disk the weight's own name holds the average."""
    weight, _, slot = name.partition(":")
    if not work.optimizer.average or weight not in work.network.trained:
        return name
    return {"": f"{weight}:average", "average": weight}.get(slot, name)


@contextmanager
def averaged(engine: Engine, work: Work) -> Iterator[None]:
    def swapped() -> Iterator[tuple[str, Array]]:
        for name in engine.network.trained:
            yield from [(exchanged(each, work), engine.dump(each).copy()) for each in (name, exchanged(name, work))]

    engine.load(swapped())
    try:
        yield
    finally:
        engine.load(swapped())
