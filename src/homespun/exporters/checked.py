"""Writing an export, and letting it appear only once it has been read back and gives the trained model's output."""

import gc
import logging
from collections.abc import Iterable
from itertools import chain
from pathlib import Path

import numpy as np

from homespun.backends.engine import Tactics, open_engine
from homespun.errors import HomespunError, InputError
from homespun.exporters.adapters import write_mlx_adapter, write_peft_adapter
from homespun.exporters.folder import write_model_folder
from homespun.files import new_folder, require_vacant
from homespun.machine.devices import Device
from homespun.machine.process import release_heap
from homespun.model.network import Network
from homespun.planning.memory import inference_bytes
from homespun.runs.adapters import Adapter
from homespun.runs.models import Model, open_model
from homespun.tensors import Array
from homespun.units import size

log = logging.getLogger(__name__)

ADAPTERS = {"adapter": write_peft_adapter, "mlx-adapter": write_mlx_adapter}
FORMATS = ("hf", "mlx", *ADAPTERS)
TOLERANCE = {"float32": 2e-3, "float16": 0.05, "bfloat16": 0.2}  # of the spread of the logits
PROBE = "User: What did the weaver say about the 12 bolts of cloth, and why?\nAssistant: She said that"


def write_export(model: Model, path: Path, kind: str, dtype: str, device: Device) -> None:
    if kind not in FORMATS or dtype not in TOLERANCE:
        raise InputError(
            f"format is one of {', '.join(FORMATS)}, and dtype one of {', '.join(TOLERANCE)}; not {kind} and {dtype}."
        )
    if kind in ADAPTERS and not model.base:
        raise InputError(f"{model.name} has no adapters. Use --format hf.")
    if kind in ADAPTERS and dtype != "float32":
        raise InputError("dtype is for merged models. An adapter is always float32.")
    require_vacant(path)
    for source in filter(None, (model, model.base)):
        if path.resolve().is_relative_to(source.path.resolve()):
            raise InputError(
                f"out_path {path} is inside {source.path}, which an export never changes. Name a folder outside it."
            )
    if kind in ADAPTERS and model.base and model.network.packed != model.base.network.packed:
        log.warning(
            "These adapters were trained on a quantised copy of %s, and fit it less well. --format hf is exact.",
            model.base.name,
        )
    with new_folder(path.resolve()) as folder:
        if kind in ADAPTERS:
            ADAPTERS[kind](model, folder)
        else:
            write_model_folder(model, folder, dtype)
        _check(model, folder, kind, dtype, device)


def _check(model: Model, folder: Path, kind: str, dtype: str, device: Device) -> None:
    tensors: Iterable[tuple[str, Array]]
    if kind in ADAPTERS:
        assert model.base
        adapter = Adapter.open(folder)
        network = Network(model.network.shape, adapter.lora, model.network.packed)
        adapter.require_fit(network)
        tensors = chain(model.base.converted(network), adapter.tensors(network))
    else:
        exported = open_model(folder)
        network, tensors = exported.network, exported.tensors()
    if (need := inference_bytes(network, device, "float32")) > device.budget:
        log.warning("The export was not run against the trained model: that needs %s of memory.", size(need))
        return

    def logits(network: Network, tensors: Iterable[tuple[str, Array]]) -> Array:
        gc.collect()  # one model at a time
        release_heap()
        engine = open_engine(device, network, Tactics())
        engine.load(tensors)
        return engine.logits(model.vocabulary.opening + model.vocabulary.encode(PROBE), 0).copy()

    trained, written = logits(model.network, model.tensors()), logits(network, tensors)
    error = float(np.std(written - trained))
    if not error <= TOLERANCE[dtype] * np.std(trained):
        raise HomespunError(
            f"The export's logits differ from the trained model's by {error:.2g}, so nothing was written."
        )
    log.info("Checked: the export's logits are within %.1g of the trained model's.", np.abs(written - trained).max())
