"""For testing supervisors in one process."""

from concurrent.futures import ThreadPoolExecutor

from homespun.hardware.devices import Device

CPU = Device(name="cpu", label="a CPU", backend="torch", kind="cpu", budget=0)


class Clock:
    def __init__(self):
        self.now = 0.0

    def __call__(self):
        return self.now


def poll_quickly(monkeypatch):
    for module in ("supervisor", "host_supervisor", "member_supervisor"):
        monkeypatch.setattr(f"homespun.cluster.{module}.POLL_SECONDS", 0.005)
    for module in ("status", "rendezvous", "host_supervisor", "member_calls"):
        monkeypatch.setattr(f"homespun.cluster.{module}.POST_SECONDS", 0.02)


def in_threads(function, count):
    """Call `function(index)` on `count` threads at once. Return what each returned or raised."""
    with ThreadPoolExecutor(count) as pool:
        futures = [pool.submit(function, index) for index in range(count)]
    return [future.exception() or future.result() for future in futures]
