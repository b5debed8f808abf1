"""Loading a model to score or generate with."""

from homespun.backends.engine import Engine, Tactics, open_engine, usable_device
from homespun.errors import InputError
from homespun.machine.devices import find_device
from homespun.planning.memory import inference_bytes
from homespun.planning.tactics import choose_precision
from homespun.runs.models import Model
from homespun.settings.reading import read_settings
from homespun.units import size


def load_engine(model: Model, device: str = "auto", precision: str = "auto", seq_len: int = 1024) -> Engine:
    settings = read_settings({"device": device, "precision": precision})
    found, network = find_device(usable_device(settings.device, model.network.shape)), model.network
    chosen = choose_precision(settings.precision, found, network.shape.width)
    # Scoring and sampling are short, so on a CPU they keep float32's accuracy where it fits.
    if precision == "auto" and found.kind == "cpu":
        chosen = "float32" if inference_bytes(network, found, "float32") <= found.budget else "bfloat16"
    if (need := inference_bytes(network, found, chosen)) > found.budget:
        raise InputError(
            f"{model.name} needs {size(need)}, and {found.name} holds {size(found.budget)} without swapping."
        )
    engine = open_engine(found, network, Tactics(chosen, max(1, 1024 // seq_len), image_cache=10**9))
    engine.load(model.tensors())
    return engine
