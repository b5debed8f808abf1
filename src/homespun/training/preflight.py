"""Checks made before a weight is loaded."""

from homespun.machine.devices import Device, find_device
from homespun.settings.schema import Settings


def budgeted_device(settings: Settings) -> Device:
    return find_device(settings.device)


def require_room(*args) -> None:
    pass
