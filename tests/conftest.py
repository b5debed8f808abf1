import contextlib
import functools
import gc
import os
import subprocess
import sys

# Tiny models gain nothing from threads, and the test processes share the cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import pytest
from support import write_corpus

from homespun.cli.app import execute
from homespun.errors import InputError
from homespun.hardware.devices import find_device, import_mlx, installed
from homespun.planning import claims

if installed("mlx"):
    import_mlx()  # before a reference library imports it without OpenBLAS


def pytest_collection_finish():
    """Each run ends with a garbage collection, which would otherwise walk all of PyTorch and transformers."""
    gc.freeze()


@pytest.fixture(scope="module", autouse=True)
def frozen_imports():
    """Likewise for all that the tests of a file import later, such as the compiler and transformers' models."""
    yield
    gc.collect()
    gc.freeze()


@functools.cache
def mps_can_multiply():
    """Virtual Macs, such as GitHub's, report MPS as available and then fail. A failure can end the process."""
    code = "import torch; x = torch.ones(64, 64, device='mps'); assert (x @ x).sum().item() == 64**3"
    return (
        sys.platform == "darwin" and subprocess.run([sys.executable, "-c", code], capture_output=True).returncode == 0
    )


def pytest_runtest_setup(item):
    """Skip what needs hardware or a framework that this machine lacks."""
    parameters = getattr(getattr(item, "callspec", None), "params", {})
    if (item.get_closest_marker("mlx") or "mlx" in str(list(parameters.values()))) and not installed("mlx"):
        pytest.skip("needs MLX, which Windows lacks")
    if "mps" in parameters.values():
        if not mps_can_multiply():
            pytest.skip("needs a working MPS device")
        return
    for marker, device in (("cuda", "cuda:0"), ("metal", "mlx")):
        if item.get_closest_marker(marker):
            try:
                find_device(device)
            except InputError as error:
                pytest.skip(str(error))


@pytest.fixture(scope="session", autouse=True)
def cache(tmp_path_factory, pytestconfig):
    """Homespun's cache starts empty, and all test processes share it."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "cache"
    folder.mkdir(exist_ok=True)
    os.environ["HOMESPUN_CACHE"] = str(folder)
    claims.MACHINE = f"test process {os.getpid()}"  # so that a server here makes no way for the runs of the others
    # Only the compiled CPU kernels, which are keyed by their source, are kept from one test run to the next.
    with contextlib.suppress(OSError):  # another process was first, or Windows allows no links
        (folder / "kernels").symlink_to(pytestconfig.cache.mkdir("kernels"), target_is_directory=True)


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    """Each test runs in an empty folder that holds corpus.jsonl."""
    monkeypatch.chdir(tmp_path)
    write_corpus(tmp_path / "corpus.jsonl")


@pytest.fixture(autouse=True)
def no_fsync(monkeypatch):
    """Waiting for the disk takes half of a tiny run, and only a power cut could show the difference."""
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


@pytest.fixture(autouse=True)
def no_pictures(request, monkeypatch):
    """Drawing loss.png takes longer than a tiny run does."""
    if not request.node.get_closest_marker("pictures"):
        monkeypatch.setattr("homespun.training.launch.draw_runs", lambda folders, path: None)


@pytest.fixture(autouse=True)
def no_selftest(request, monkeypatch):
    """It starts a process for each kind of model, and has tests of its own."""
    if not any(request.node.get_closest_marker(name) for name in ("selftest", "cuda", "metal")):
        monkeypatch.setattr("homespun.selftest.verdicts._run_once", lambda device, trial: [])


@pytest.fixture
def cli(capsys):
    """Run a command in this process. Returns its status, standard output and standard error."""

    def run(*arguments):
        capsys.readouterr()
        status = execute([str(argument) for argument in arguments])
        return status, *capsys.readouterr()

    return run
