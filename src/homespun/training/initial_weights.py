"""Computing with the weights that a run began with, in the engine that trains it. So no second model is held."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property

import numpy as np

from homespun.backends.engine import Engine
from homespun.runs.checkpoints import OPTIMIZER, WEIGHTS
from homespun.storage.direct_io import DiskError
from homespun.storage.files import cache_folder
from homespun.storage.safetensors_io import Array
from homespun.training.ema import ema_name
from homespun.training.job import Job

Tensors = Iterator[tuple[str, Array]]


class InitialWeights:
    """Only trained weights are swapped. Their gradients and the optimizer's state stay as they are."""

    def __init__(self, job: Job, engine: Engine, check_in: Callable[[], None]) -> None:
        """`check_in` is called between tensors, and may raise."""
        self.job = job
        self.engine = engine
        self.check_in = check_in

    @contextmanager
    def loaded(self) -> Iterator[None]:
        """With sharded weights, every process must enter this together."""
        is_small = self.engine.model_spec.lora is not None
        with self._kept_in_memory() if is_small else self._kept_on_disk():
            self.engine.load_tensors(self._adapters.items() if is_small else self._read())
            yield

    @cached_property
    def _adapters(self) -> dict[str, Array]:
        """Where B is zero, as in a new adapter, A makes no difference and is left out."""
        tensors = dict(self._read())
        for name, values in list(tensors.items()):
            if name.endswith("lora_B.weight") and not values.any():
                del tensors[name.removesuffix("lora_B.weight") + "lora_A.weight"]
        return tensors

    def _read(self) -> Tensors:
        job, trained = self.job, self.engine.model_spec.trained
        tensors: Tensors
        if job.parent:
            saved = job.parent.checkpoint.tensors(WEIGHTS, OPTIMIZER)
            tensors = ((name, saved[ema_name(name, job.workload)].reshape(trained[name].dims)) for name in trained)
        else:
            tensors = job.initial_tensors({}, leave_out=self.engine.model_spec.tensors.keys() - trained.keys())
        for name, values in tensors:
            self.check_in()
            if name in trained:
                yield name, values
            del values  # before the next one is read

    @contextmanager
    def _kept_in_memory(self) -> Iterator[None]:
        current = {name: self.engine.get_tensor(name).copy() for name in self._adapters}
        try:
            yield
        finally:
            self.engine.load_tensors(current.items())

    @contextmanager
    def _kept_on_disk(self) -> Iterator[None]:
        """A whole model would not fit the plan. Where RAM is free, the system keeps so brief a file there anyway."""
        folder = cache_folder()
        layouts = {}
        with tempfile.TemporaryFile(dir=folder) as file:
            try:
                for name in self.engine.model_spec.trained:
                    self.check_in()
                    values = self.engine.get_tensor(name)
                    layouts[name] = values.shape, values.dtype
                    file.write(np.ascontiguousarray(values).reshape(-1).view(np.uint8).data)
                    del values
                file.seek(0)
            except OSError as error:
                raise DiskError(
                    f"Cannot set the trained weights aside in {folder}, to compute the reference: {error}. "
                    "Once that is fixed, the same command resumes."
                ) from error

            def read_back() -> Tensors:
                for name, (shape, dtype) in layouts.items():
                    values = np.empty(shape, dtype)
                    file.readinto(values.reshape(-1).view(np.uint8).data)
                    yield name, values

            try:
                yield
            finally:
                self.engine.load_tensors(read_back())
