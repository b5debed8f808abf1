"""Safetensors files, and the digests by which run folders know their inputs."""

import hashlib
import os
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from support import posix

import homespun
from homespun.data.readers.files import content_key
from homespun.storage import digests
from homespun.storage.safetensors_io import TensorFiles, write_tensors


def test_tensors_keep_their_shapes_and_values():
    tensors = {
        "scalar": np.array(2.5, np.float32),
        "one": np.array([3], np.int16),
        "transposed": np.arange(6, dtype=np.float16).reshape(2, 3).T,
    }
    path = Path("a.safetensors")
    write_tensors(path, list(tensors), tensors.get)
    for stored in (load_file(path), TensorFiles([path])):
        for name, tensor in tensors.items():
            np.testing.assert_array_equal(stored[name], tensor, strict=True)


def test_a_scalar_that_was_stored_as_a_vector_loads_as_a_scalar():
    path = Path("a.safetensors")
    save_file({"scalar": np.array([2.5], np.float32), "pair": np.zeros(2, np.float32)}, path)
    stored = TensorFiles([path])
    stored.require({"scalar": ()}, path)
    np.testing.assert_array_equal(stored["scalar"], np.array(2.5, np.float32), strict=True)
    with pytest.raises(homespun.InputError, match=r"pair should have the shape \(\), but it has \(2,\)"):
        stored.require({"pair": ()}, path)


def test_the_content_key_is_the_one_that_run_folders_store():
    Path("a.txt").write_bytes(b"wool")
    stored = f'[[["text", "{hashlib.sha256(b"wool").hexdigest()}"]]]'
    assert content_key([Path("a.txt")]) == hashlib.sha256(stored.encode()).hexdigest()[:24]


@pytest.fixture
def hashed(monkeypatch):
    """It lists each file that is hashed."""
    paths = []
    sha256 = digests._sha256

    def record(path):
        paths.append(path)
        return sha256(path)

    monkeypatch.setattr(digests, "_sha256", record)
    return paths


@posix
@pytest.mark.parametrize("large_file_bytes", [1, 100])
def test_an_old_file_is_hashed_once_until_it_changes(large_file_bytes, hashed, monkeypatch):
    monkeypatch.setattr(digests, "LARGE_FILE_BYTES", large_file_bytes)
    monkeypatch.setattr(digests, "time", SimpleNamespace(time=lambda: time.time() + 60))
    path = Path("a.txt")
    path.write_text("wool")
    key = content_key([path])
    assert content_key([path]) == key
    assert hashed == [path]

    before = path.stat()
    while path.stat().st_ctime_ns == before.st_ctime_ns:  # Only ctime shows this change, once its clock has ticked.
        path.write_text("flax")
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert content_key([path]) != key


@pytest.mark.parametrize("large_file_bytes", [1, 100])
def test_a_rewrite_within_one_tick_of_the_clock_is_noticed(large_file_bytes, monkeypatch):
    monkeypatch.setattr(digests, "LARGE_FILE_BYTES", large_file_bytes)
    path = Path("a.txt")
    path.write_text("wool")
    frozen = path.stat()
    stat = Path.stat
    monkeypatch.setattr(Path, "stat", lambda self, **options: frozen if self == path else stat(self, **options))
    monkeypatch.setattr(digests, "time", SimpleNamespace(time=lambda: frozen.st_mtime + 1.9))
    key = content_key([path])
    path.write_text("flax")
    assert content_key([path]) != key
