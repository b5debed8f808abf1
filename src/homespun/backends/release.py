"""Giving a model's memory back once a Python function is done with it, so that a notebook's next cell fits."""

import functools
import gc
import os
import sys
import weakref
from collections.abc import Callable
from contextlib import ExitStack, suppress
from contextvars import ContextVar
from typing import ParamSpec, TypeVar

from homespun.hardware.devices import Device, import_mlx
from homespun.hardware.memory import release_heap
from homespun.storage.cache_use import using_cache

P = ParamSpec("P")
R = TypeVar("R")
Engine = TypeVar("Engine")

# What is to be done when the innermost function with `frees_memory` ends. Callbacks run in reverse order.
_cleanup: ContextVar[ExitStack | None] = ContextVar("cleanup", default=None)


def frees_memory(function: Callable[P, R]) -> Callable[P, R]:
    """For a function that loads a model, and returns something that does not hold it or the cache."""

    @functools.wraps(function)
    def call(*arguments: P.args, **keywords: P.kwargs) -> R:
        callers_error = sys.exception()
        with using_cache(), ExitStack() as cleanup:
            cleanup.callback(_cleanup.reset, _cleanup.set(cleanup))
            try:
                return function(*arguments, **keywords)
            except BaseException as error:
                _forget_variables(error, callers_error)
                raise

    return call


def release_after_call(engine: Engine, device: Device) -> Engine:
    """An engine's limits hold for the whole process, and its framework keeps the memory that it frees."""
    cleanup = _cleanup.get()
    if cleanup is None:
        return engine
    cleanup.callback(release_heap)
    if device.backend == "mlx":
        cleanup.callback(_mlx_restorer(device))
    elif device.kind != "cpu":
        cleanup.callback(_torch_restorer(device))
    cleanup.callback(_collect, weakref.ref(engine))
    return engine


def empty_caches(device: Device) -> None:
    """Give the system the memory that the device's framework has freed, and keeps for its next tensors."""
    if device.backend == "mlx":
        import_mlx().clear_cache()
    elif device.kind != "cpu":
        import torch

        (torch.cuda if device.kind == "cuda" else torch.mps).empty_cache()
    release_heap()


def _collect(engine: weakref.ref[object]) -> None:
    if engine() is not None:  # it is in a cycle
        gc.collect()


def _torch_restorer(device: Device) -> Callable[[], None]:
    import torch

    if device.kind == "cuda":
        fraction = torch.cuda.get_per_process_memory_fraction(device.name)
        allow_tf32 = torch.backends.cudnn.allow_tf32
    else:  # MPS does not tell its limit, which begins as this variable's
        fraction = float(os.environ.get("PYTORCH_MPS_HIGH_WATERMARK_RATIO", 1.0))

    def restore() -> None:
        with suppress(RuntimeError):  # after a fault every call to the GPU fails, and the first error says more
            if device.kind == "cuda":
                torch.cuda.empty_cache()
                torch.cuda.set_per_process_memory_fraction(fraction, device.name)
                torch.backends.cudnn.allow_tf32 = allow_tf32
            else:
                torch.mps.empty_cache()
                torch.mps.set_per_process_memory_fraction(fraction)

    return restore


def _mlx_restorer(device: Device) -> Callable[[], None]:
    mx = import_mlx()
    setters = [mx.set_cache_limit]
    if device.kind != "cpu":
        setters += [mx.set_memory_limit, mx.set_wired_limit]
    limits = [set_limit(0) for set_limit in setters]  # the only way to read a limit is to set another

    def restore() -> None:
        mx.clear_cache()
        for set_limit, limit in zip(setters, limits, strict=True):
            set_limit(limit)

    restore()
    return restore


def _forget_variables(error: BaseException | None, callers_error: BaseException | None) -> None:
    """A notebook keeps the last error, and through the frames of its traceback, the weights."""
    while error is not None and error is not callers_error:
        traceback = error.__traceback__
        while traceback:
            frame = traceback.tb_frame
            if frame.f_globals.get("__name__") != "__main__":  # users may want to debug their own function
                with suppress(RuntimeError):  # it is still running
                    frame.clear()
            traceback = traceback.tb_next
        if isinstance(error, KeyboardInterrupt):  # where it came is of no interest
            error.__traceback__ = None
        error = error.__context__
