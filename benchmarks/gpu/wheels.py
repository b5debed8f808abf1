"""Downloads the wheels that the CUDA tests and benchmarks need, for an x86-64 Linux machine that has no network.

That machine must have PyTorch, pytest and the usual scientific packages. Run this where `make setup` has run, and copy
the source tree with its .wheels folder. `python benchmarks/gpu` unpacks the wheels, and prefers them to what is there.
"""

import argparse
import importlib.metadata
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PACKAGES = [
    # Homespun's own dependencies, and theirs.
    *("cyclopts", "attrs", "docstring-parser", "rich-rst", "rich"),
    *("pydantic", "pydantic-core", "annotated-types", "typing-inspection", "typing-extensions"),
    *("wakepy", "jeepney", "filelock", "fsspec", "gguf", "nvidia-ml-py", "tokenizers"),
    *("jsonschema", "jsonschema-specifications", "referencing", "rpds-py", "cryptography", "cffi", "pycparser"),
    *("starlette", "uvicorn", "anyio", "click", "plotly", "huggingface_hub", "httpx2", "httpcore2", "truststore"),
    # What the tests and the benchmarks compare with. Homespun supports only one minor version of transformers.
    *("transformers", "kernels", "tomlkit", "typer", "peft", "accelerate", "trl", "datasets", "dill", "multiprocess"),
    *("openai", "jiter", "sniffio", "fla-core"),
]
PLATFORMS = ("manylinux_2_28_x86_64", "manylinux_2_24_x86_64", "manylinux_2_17_x86_64", "manylinux2014_x86_64")


def folder_for(python_version):
    return ROOT / ".wheels" / f"python{python_version}"


def unpack(target):
    """The wheels for this Python, if there are any."""
    for path in folder_for("{}.{}".format(*sys.version_info)).glob("*.whl"):
        with zipfile.ZipFile(path) as wheel:
            wheel.extractall(target)


def at_installed_version(package):
    try:
        return f"{package}=={importlib.metadata.version(package)}"
    except importlib.metadata.PackageNotFoundError:
        return package


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("more", nargs="*", help="other packages that the machine lacks, such as bitsandbytes")
    parser.add_argument("--python", default="3.12", help="that machine's version")
    args = parser.parse_args()
    folder = folder_for(args.python)
    shutil.rmtree(folder, ignore_errors=True)
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--only-binary=:all:"]
    command += [f"--dest={folder}", f"--python-version={args.python}", *(f"--platform={name}" for name in PLATFORMS)]
    subprocess.run([*command, *map(at_installed_version, PACKAGES + args.more)], check=True)
    print(f"{folder} holds {sum(path.stat().st_size for path in folder.iterdir()) / 1e6:.0f} MB.")
