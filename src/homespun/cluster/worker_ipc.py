"""A worker process, as its supervisor sees it (`WorkerProcess`) and from within (`WorkerChannel`).

They talk in lines of JSON over the worker's standard input and output:

    to the worker     {"assignment": ..., "payload": ...} first, and perhaps {"stop": signal number} later
    from the worker   {"wait_seconds": ...} as a heartbeat, {"log": ..., "level": ...}, {"result": ...}, {"error": ...},
                      and {"connecting": ...} before and after it connects to the others
"""

import contextlib
import json
import logging
import math
import os
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from typing import Any, NoReturn

from homespun.cluster.addresses import Address
from homespun.cluster.code import CODE_VARIABLE
from homespun.cluster.collectives import SLOW_TIMEOUTS, PeerLost, ProcessGroup, init_process_group
from homespun.cluster.topology import Transport
from homespun.errors import HomespunError, Stopped
from homespun.hardware.devices import Device, configure_allocator
from homespun.hardware.metal_faults import metal_fault

Message = dict[str, Any]

EXIT_GPU_FAULT = 69  # EX_UNAVAILABLE of sysexits.h. The supervisor restarts the workers, as after any crash.
EXIT_PEER_LOST = 75  # EX_TEMPFAIL of sysexits.h: the worker's peer went away, and trying again may succeed.
EXITS_AFTER_SIGNAL = range(129, 160)  # 128 + n: the worker saved and stopped, as signal n asked.

HEARTBEAT_SECONDS = 0.5
PROGRESS_SECONDS = 5.0  # Progress is reported for this long, so that every host hears of it.
IMPORT_SECONDS = 20.0  # Allowed for imports before the first heartbeat, on top of the time-out.

# It waits, without reading, for the other end of its standard input to close, and then kills its parent.
GUARD = """
import os, select, signal, sys
parent = int(sys.argv[1])
poll = select.poll()
poll.register(0, select.POLLHUP)
while os.getppid() == parent:
    if poll.poll(500) and os.getppid() == parent:
        os.kill(parent, signal.SIGKILL)
"""


@dataclass(frozen=True)
class Assignment:
    """A worker's part in the run."""

    rank: int
    local_rank: int  # Among the workers of its host.
    transport: Transport
    addresses: list[Address]  # Of every worker, by rank.
    labels: list[str]  # What messages call every worker, by rank.
    device: Device

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Assignment":
        return cls(
            rank=fields["rank"],
            local_rank=fields["local_rank"],
            transport=fields["transport"],
            addresses=[Address(ip, port) for ip, port in fields["addresses"]],
            labels=fields["labels"],
            device=Device(**fields["device"]),
        )


class WorkerProcess:
    """The supervisor's end. It starts `python -m module`, and puts the worker's log lines and results in `inbox`."""

    def __init__(self, module: str, assignment: Assignment, payload: Message, inbox: "Inbox") -> None:
        self.label = assignment.labels[assignment.rank]
        self.last_heard = time.monotonic() + IMPORT_SECONDS
        self._wait_seconds: float | None = 0.0
        self._connecting_since: float | None = None
        self.error: str | None = None
        self._stderr = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115 (closed in `end`)
        threads = str(assignment.device.threads)
        # A worker may run a user's Python files, and has no use for the code.
        env = {name: value for name, value in os.environ.items() if name != CODE_VARIABLE}
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", module],  # -P keeps the user's folder off the import path.
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._stderr,
            env=env | {"OMP_NUM_THREADS": threads, "OPENBLAS_NUM_THREADS": threads},
            text=True,
            # These two, for POSIX and for Windows, make Ctrl-C reach the supervisor alone.
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )
        self._send({"assignment": asdict(assignment), "payload": payload})
        self._reader = threading.Thread(target=self._read_messages, args=(inbox,), daemon=True)
        self._reader.start()

    @property
    def exit_status(self) -> int | None:
        """None until the process has ended and all of its messages have been read."""
        if self._reader.is_alive():
            return None
        return self.process.wait()

    @property
    def is_connecting(self) -> bool:
        """MLX holds the GIL while its ring connects, so meanwhile the worker sends no heartbeat."""
        return self._connecting_since is not None

    @property
    def wait_seconds(self) -> float | None:
        """As in `MachineStatus`. Connecting includes imports on every machine, so it counts as a slow collective."""
        since = self._connecting_since  # Read once, since another thread sets it.
        return self._wait_seconds if since is None else (time.monotonic() - since) / SLOW_TIMEOUTS

    def request_stop(self, signal_number: int) -> None:
        """Ask the worker to save and exit."""
        self._send({"stop": signal_number})

    def crash_reason(self) -> str:
        """What the worker's standard error says about its death, or an empty string."""
        self._stderr.seek(0)
        lines = self._stderr.read().strip().splitlines()
        if fault := metal_fault(self.error or ""):
            return f"{fault.cause}. {fault.advice}"
        return lines[-1][:200] if lines else ""

    def end(self) -> None:
        self.process.kill()
        self.process.wait()
        self._reader.join()
        for stream in (self.process.stdin, self.process.stdout, self._stderr):
            assert stream is not None
            with contextlib.suppress(OSError):
                stream.close()

    def _send(self, message: Message) -> None:
        assert self.process.stdin is not None
        with contextlib.suppress(OSError):  # If the worker has died, the watchdog reports it.
            self.process.stdin.write(json.dumps(message) + "\n")
            self.process.stdin.flush()

    def _read_messages(self, inbox: "Inbox") -> None:
        assert self.process.stdout is not None
        for line in self.process.stdout:
            self.last_heard = time.monotonic()
            try:
                message = json.loads(line)
            except ValueError:  # A kill can cut a line short.
                continue
            if "wait_seconds" in message:
                self._wait_seconds = message["wait_seconds"]
            elif "connecting" in message:
                self._connecting_since = time.monotonic() if message["connecting"] else None
            elif "error" in message:
                self.error = message["error"]
            else:
                inbox.put((self, message))


Inbox = queue.Queue[tuple[WorkerProcess, Message]]


class WorkerChannel(logging.Handler):
    """The worker's end. It carries the log, results and a heartbeat up, and a request to stop down."""

    def __init__(self) -> None:
        super().__init__()
        # Keep the pipe to ourselves, and send whatever a library prints to standard error.
        self._pipe = os.fdopen(os.dup(1), "w", encoding="utf-8")
        os.dup2(2, 1)
        self._pipe_lock = threading.RLock()
        # Likewise for the other pipe. On Windows, a thread that waits on standard input hangs the loading of some DLLs.
        self._requests = os.fdopen(os.dup(0), encoding="utf-8")
        with open(os.devnull, "rb") as nothing:
            os.dup2(nothing.fileno(), 0)

        first_message = json.loads(self._requests.readline())
        self.assignment = Assignment.from_json(first_message["assignment"])
        self.payload: Message = first_message["payload"]
        self.stop = 0  # The number of a signal that asks for a stop, whether it came here or to the supervisor.
        self._defer_signals()
        self._group: ProcessGroup | None = None
        self._last_progress = -math.inf
        threading.Thread(target=self._listen, daemon=True).start()
        threading.Thread(target=self._send_heartbeats, daemon=True).start()

    def join(self) -> ProcessGroup:
        """Connect to the other workers."""
        assignment = self.assignment
        self.send(connecting=True)
        with self._guard() if assignment.transport == "ring" else contextlib.nullcontext():
            self._group = init_process_group(
                assignment.transport, assignment.rank, assignment.addresses, assignment.device.name
            )
        self.send(connecting=False)
        return self._group

    def note_progress(self) -> None:
        """The others wait for as long as this goes on being called, as it is while a large model is packed."""
        self._last_progress = time.monotonic()

    def send(self, **message: Any) -> None:
        with self._pipe_lock, contextlib.suppress(OSError):
            self._pipe.write(json.dumps(message) + "\n")
            self._pipe.flush()

    def emit(self, record: logging.LogRecord) -> None:
        self.send(log=record.getMessage(), level=record.levelno)

    def _defer_signals(self) -> None:
        """systemd and Slurm signal every process of a job at once, and the workers must live until they have saved."""
        if sys.platform == "win32":
            return

        def stop(signal_number: int, frame: object) -> None:
            self.stop = self.stop or signal_number

        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) != signal.SIG_IGN:  # nohup ignores SIGHUP.
                signal.signal(number, stop)
                signal.siginterrupt(number, False)  # A transport would take an interrupted call for a lost peer.

    @contextlib.contextmanager
    def _guard(self) -> Iterator[None]:
        """Have another process do what `_listen` cannot while the GIL is held: end this one if its supervisor goes."""
        with subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", GUARD, str(os.getpid())], stdin=self._requests
        ) as guard:
            try:
                yield
            finally:
                guard.kill()

    def _listen(self) -> None:
        for line in self._requests:
            self.stop = json.loads(line)["stop"]
        os._exit(1)  # The pipe has closed, so the supervisor is gone, and a worker never outlives it.

    def _send_heartbeats(self) -> None:
        while True:
            wait_seconds = self._group.wait_seconds if self._group else 0.0
            is_working = not wait_seconds and time.monotonic() - self._last_progress < PROGRESS_SECONDS
            self.send(wait_seconds=None if is_working else wait_seconds)
            time.sleep(HEARTBEAT_SECONDS)


def serve(main: Callable[[WorkerChannel], Iterator[Any]]) -> NoReturn:
    """Run as a worker: send the supervisor what `main` yields, and exit with a status that says how it ended."""
    channel = WorkerChannel()
    configure_allocator(channel.assignment.device.name)
    logger = logging.getLogger("homespun")
    logger.addHandler(channel)
    logger.setLevel(logging.INFO)

    exit_status = 0
    try:
        for result in main(channel):
            channel.send(result=result)
    except Stopped as stop:
        exit_status = stop.status
    except Exception as error:
        if isinstance(error, HomespunError | OSError):
            channel.send(error=str(error))
        else:
            channel.send(error=f"{type(error).__name__}: {error}")
        exit_status = EXIT_PEER_LOST if _means_peer_lost(error) else getattr(error, "status", 1)
        if metal_fault(error):
            exit_status = EXIT_GPU_FAULT
    os._exit(exit_status)  # On a normal exit, the transport's shutdown would wait for peers that may be gone.


def _means_peer_lost(error: Exception) -> bool:
    """PyTorch also communicates outside `ProcessGroup.waiting`, and then raises errors such as `DistNetworkError`."""
    return isinstance(error, PeerLost) or "gloo" in str(error).lower() or type(error).__name__.startswith("Dist")
