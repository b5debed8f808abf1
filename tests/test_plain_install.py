"""Installing as a user does: in a fresh environment, outside the checkout, and without constraints.txt."""

import importlib.metadata
import json
import os
import subprocess
import sys
import tomllib
import venv
from pathlib import Path

import pytest
from chat_support import write_chats, write_model
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]
# Fetches the page and its charts from an installed server, and prints a model's answer.
USE_THE_SERVER = """
import json
import urllib.request
import homespun

fetch = urllib.request.build_opener(urllib.request.ProxyHandler({})).open
with homespun.serve(port=0) as server:
    for path in ("/", "/plotly.min.js", "/api/series?run=tuned"):
        assert fetch(server.url + path).read()
    body = json.dumps({"model": "tuned", "messages": [{"role": "user", "content": "Who?"}], "max_tokens": 2})
    headers = {"Content-Type": "application/json"}
    print(fetch(urllib.request.Request(server.base_url + "/chat/completions", body.encode(), headers)).read().decode())
"""


def run(*command):
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_every_runtime_dependency_has_a_lower_and_an_upper_bound():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    declared = list(project["dependencies"])
    for extra, requirements in project["optional-dependencies"].items():
        if extra != "dev":
            declared += requirements
    for requirement in map(Requirement, declared):
        if requirement.name != "homespun":
            operators = {specifier.operator for specifier in requirement.specifier}
            assert {">=", "<"} <= operators, requirement


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    """The folder of programs in a fresh environment. The tests share it, so the dependencies are installed once."""
    folder = tmp_path_factory.mktemp("fresh")
    venv.create(folder, with_pip=True)
    return folder / ("Scripts" if sys.platform == "win32" else "bin")


def install(package, programs):
    """Returns the path of the `homespun` command."""
    pip = [programs / "python", "-m", "pip"]
    # PyTorch alone is pinned, to the build that is here already: another would be a download of several GB.
    torch = f"torch=={importlib.metadata.version('torch').partition('+')[0]}"
    run(*pip, "uninstall", "--yes", "homespun")  # otherwise pip would keep the copy that it has
    run(*pip, "install", "--quiet", "--no-compile", package, torch)
    return programs / "homespun"


def installed_files(programs):
    code = "import importlib.metadata as metadata; print(*metadata.files('homespun'), sep='\\n')"
    return {name for name in run(programs / "python", "-c", code).splitlines() if name.startswith("homespun/")}


@pytest.mark.slow
def test_an_install_runs_with_the_newest_versions_that_it_allows(programs):
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", "dist", ROOT)
    [wheel] = Path("dist").glob("*.whl")
    homespun = install(wheel, programs)
    demo = json.loads(run(homespun, "train", "--steps", 30, "--json"))
    assert demo["steps"] == 30
    assert demo["val_loss"] < 7  # an untrained model has log(2048) = 7.6

    write_model()
    tuning = ["--model", "base", "--data", write_chats(), "--json"]
    assert json.loads(run(homespun, "preview", *tuning))["kept"] == 9
    before = json.loads(run(homespun, "eval", "--run", "base", "--data", "chats.jsonl", "--json"))
    tuned = json.loads(run(homespun, "train", *tuning, "--steps", 20, "--lr", 0.01, "--name", "tuned"))
    assert tuned["val_loss"] < before["loss"] - 1
    run(homespun, "export", "--run", "tuned", "--format", "gguf", "--out-path", "exported")
    assert list(Path("exported").glob("*.gguf"))
    assert json.loads(run(programs / "python", "-c", USE_THE_SERVER))["usage"]["completion_tokens"] >= 1


@pytest.mark.slow
@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout")
def test_an_install_from_git_has_every_file_and_runs_the_demo(programs):
    """This installs the last commit, without any uncommitted changes."""
    homespun = install(f"git+{ROOT.as_uri()}", programs)
    committed = run("git", "-C", ROOT / "src", "ls-tree", "-r", "--name-only", "HEAD", "homespun")
    assert installed_files(programs) == set(committed.splitlines())
    assert json.loads(run(homespun, "train", "--steps", 1, "--val-tokens", 256, "--json"))["steps"] == 1
