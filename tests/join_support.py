"""Machines that run the real commands, each with a folder, a cache and, where it can be made, a network namespace.

Without namespaces, as on a Mac or without root, they share loopback.
"""

import contextlib
import os
import re
import runpy
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
from link_support import closed_port, wait_until
from support import checkpoint, column, flags

from homespun.cluster.addresses import DEFAULT_PORT
from homespun.cluster.code import CODE_VARIABLE
from homespun.runs.checkpoints import WEIGHTS
from homespun.runs.metrics import read_metrics
from homespun.storage.files import cache_folder

NETWORK = runpy.run_path(str(Path(__file__).parents[1] / "benchmarks/network.py"))
WAIT_SECONDS = 240  # For any one thing to happen, on a busy machine.

# Python runs this in each process as it starts. A tiny run would be over before anything could happen to it, so while a
# file exists, each step is slower than the last. As in the tests that train in their own process, no picture is drawn.
SITECUSTOMIZE = """
import os, sys, time

if "homespun.training.worker" in sys.orig_argv:
    from homespun.training.trainer import Trainer

    train_step = Trainer.train_step

    def slow_step(trainer, *arguments):
        if os.path.exists(os.environ["SLOW_STEPS"]):
            time.sleep(0.3 + trainer.state.step / 10)
        return train_step(trainer, *arguments)

    Trainer.train_step = slow_step
elif "homespun" in sys.orig_argv:
    import homespun.selftest.verdicts, homespun.training.launch

    homespun.training.launch.draw_runs = lambda folders, path: None
    if "SKIP_SELFTEST" in os.environ:
        homespun.selftest.verdicts._run_once = lambda device, trial: []
"""


class Cluster(contextlib.ExitStack):
    """It lives in the current folder. When it closes, it kills what is still running."""

    def __init__(self):
        super().__init__()
        self.folder = Path.cwd()
        self.commands = []
        self.network = self.enter_context(NETWORK["Network"]()) if NETWORK["is_available"]() else None
        self.slow_steps = self.folder / "slow-steps"
        self.slow_steps.touch()
        (self.folder / "site").mkdir()
        (self.folder / "site/sitecustomize.py").write_text(SITECUSTOMIZE)

    @property
    def can_capture(self):
        return bool(self.network and shutil.which("tcpdump"))

    def capture(self, path):
        return self.network.capture(path) if self.can_capture else contextlib.nullcontext()

    def hurry(self):
        """Let the run go at its own speed from now on."""
        self.slow_steps.unlink()

    def transcript(self):
        return "\n".join(f"--- {command.log_path.name}\n{command.log}" for command in self.commands)


class Machine:
    """A `brand_new` one has nothing in its cache, and runs its self-test. Others skip that, and borrow the kernels."""

    def __init__(self, cluster, name, device="mlx:cpu", brand_new=False):
        self.cluster = cluster
        self.name = name
        self.device = device
        self.host = cluster.network.add_host() if cluster.network else None
        self.address = f"{self.host.ip}:{DEFAULT_PORT}" if self.host else str(closed_port())
        self.home = cluster.folder / "machines" / name
        self.folder = self.home / "work"
        self.run = self.folder / "runs/run"
        self.folder.mkdir(parents=True)
        (self.home / "tmp").mkdir()
        self.environment = os.environ | {
            "HOMESPUN_CACHE": str(self.home / "cache"),
            "HF_HOME": str(self.home / "hub"),
            "HF_HUB_OFFLINE": "1",
            "TMPDIR": str(self.home / "tmp"),
            "PYTHONPATH": os.pathsep.join(filter(None, [str(cluster.folder / "site"), os.environ.get("PYTHONPATH")])),
            "SLOW_STEPS": str(cluster.slow_steps),
        }
        self.environment.pop(CODE_VARIABLE, None)
        if not brand_new:
            self.environment["SKIP_SELFTEST"] = "1"
            (self.home / "cache").mkdir()
            (cache_folder() / "kernels").mkdir(parents=True, exist_ok=True)
            (self.home / "cache/kernels").symlink_to(cache_folder() / "kernels")

    def python(self, *arguments):
        """The command line that runs Python on this machine. In a namespace, the other machines' files are hidden."""
        command = [sys.executable, *map(str, arguments)]
        if not self.host:
            return command
        hide = [f"mount -t tmpfs none '{home}'" for home in self.home.parent.iterdir() if home != self.home]
        return self.host.command("unshare", "--mount", "sh", "-ec", "\n".join([*hide, 'exec "$@"']), "sh", *command)

    def train(self, code=None, **settings):
        if "machines" in settings and not self.host:  # The default would be this machine's real address.
            settings["listen"] = self.address
        return Command(self, ["train", *flags(**settings | {"name": "run", "device": self.device})], code)

    def join(self, line, code=None, **settings):
        return Command(self, [*line.split()[1:], *flags(device=self.device, **settings)], code)

    def files(self):
        return {path: path.read_bytes() for path in self.home.rglob("*") if path.is_file()}

    def events(self):
        """What has happened in its run, including the steps that were lost."""
        return list(read_metrics(self.run / "health.jsonl"))


class Command:
    """A running `homespun`. What it prints is kept outside its machine's folders."""

    def __init__(self, machine, arguments, code):
        self.machine = machine
        cluster = machine.cluster
        self.log_path = cluster.folder / f"{len(cluster.commands)}-{machine.name}.log"
        self.was_ended = False  # By `kill` or `interrupt`.
        self._position = 0
        self._frozen = []
        with self.log_path.open("w") as log:
            self.process = psutil.Popen(
                machine.python("-m", "homespun", *arguments),
                cwd=machine.folder,
                env=machine.environment | ({CODE_VARIABLE: code} if code else {}),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        cluster.commands.append(self)
        cluster.callback(self.kill)

    @property
    def log(self):
        return self.log_path.read_text()

    def wait_until(self, condition, what):
        """It fails, with what every command has printed, if this one ends first."""
        deadline = time.monotonic() + WAIT_SECONDS
        while True:
            is_running = self.process.poll() is None
            if result := condition():
                return result
            if not is_running or time.monotonic() > deadline:
                raise AssertionError(f"{self.log_path.name} did not {what}.\n{self.machine.cluster.transcript()}")
            time.sleep(0.1)

    def expect(self, pattern):
        """Wait until it prints this, after what was expected last, and return the text."""
        match = self.wait_until(lambda: re.compile(pattern).search(self.log, self._position), f"say {pattern!r}")
        self._position = match.end()
        return match[0]

    def join_line(self):
        return self.expect(r"(?m)^homespun join .*\n").strip()

    def expect_training(self, machines):
        """Wait until it has begun an attempt on this many machines, saved in it, and taken a step beyond that."""
        self.expect(rf"Cluster: \d+ process(es)? on {machines} machines?\.")
        earlier = len(self.machine.events())

        def has_trained():
            kinds = [event["kind"] for event in self.machine.events()[earlier:]]
            return "save" in kinds and "step" in kinds[kinds.index("save") :]

        self.wait_until(has_trained, "train")

    def finish(self, status=0):
        """Wait for it to end with this status, and return all that it printed."""
        self.wait_until(lambda: self.process.poll() is not None, "end")
        assert self.process.returncode == status, self.machine.cluster.transcript()
        assert "Traceback" not in self.log, self.log
        return self.log

    def kill(self):
        """Only the command itself is killed. Its workers and its tunnel must end by themselves."""
        self.was_ended = True
        if self.process.poll() is not None:
            return
        children = self.process.children(recursive=True)
        self.process.kill()
        self.process.wait()
        self._thaw()
        wait_until(lambda: not any(map(is_alive, children)))

    def interrupt(self):
        """Press Ctrl-C, and wait for it to end."""
        self.was_ended = True
        self.process.send_signal(signal.SIGINT)
        self.wait_until(lambda: self.process.poll() is not None, "stop")

    def cut(self):
        """Lose all of its machine's packets. Loopback cannot be cut, so there the processes are frozen instead."""
        if self.machine.host:
            self.machine.host.cut()
        else:
            self._freeze()

    def sleep(self):
        """As when a laptop's lid is closed."""
        self._freeze()
        if self.machine.host:
            self.machine.host.unplug()

    def come_back(self):
        if self.machine.host:
            self.machine.host.reconnect()
        self._thaw()

    def _freeze(self):
        self.process.suspend()
        self._frozen = [self.process, *self.process.children(recursive=True)]
        for process in self._frozen:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.suspend()

    def _thaw(self):
        while self._frozen:
            with contextlib.suppress(psutil.NoSuchProcess):
                self._frozen.pop().resume()


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def assert_same_result(machines, reference):
    """Each machine has the reference's whole history and its weights, up to rounding. Their own weights are equal."""
    weights = dict(checkpoint(machines[0].run).tensors(WEIGHTS))
    for name, expected in checkpoint(reference).tensors(WEIGHTS).items():
        np.testing.assert_allclose(weights[name], expected, atol=1e-3, rtol=0, err_msg=name)
    for machine in machines:
        assert column(machine.run, "step") == column(reference, "step"), machine.name
        for key in ("loss", "val_loss"):
            np.testing.assert_allclose(column(machine.run, key), column(reference, key), atol=1e-3, rtol=0)
        norms = column(machine.run, "grad_norm")
        np.testing.assert_allclose(norms, column(reference, "grad_norm"), atol=1e-3, rtol=1e-3)
        np.testing.assert_equal(dict(checkpoint(machine.run).tensors(WEIGHTS)), weights)
