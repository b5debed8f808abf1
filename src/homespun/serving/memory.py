"""How much memory a server may use on each device, which is what is free less what the live runs have claimed."""

import logging
from collections.abc import Collection
from dataclasses import replace

from homespun.backends.costs import costs_for
from homespun.backends.release import empty_caches
from homespun.errors import InputError
from homespun.hardware.devices import Device, card_serial, find_device
from homespun.inference.loading import plan_engine, require_streamable
from homespun.planning.budget import single_device
from homespun.planning.claims import RAM, Claim, live_claims
from homespun.serving.opened_models import OpenedModel
from homespun.serving.refusals import MemoryClaimed, ModelUnavailable, NoMemory
from homespun.serving.served_model import ServedModel
from homespun.settings.schema import Settings
from homespun.units import size

log = logging.getLogger(__name__)

CUDA_CONTEXT = 2**30  # the most that a process takes of a card by opening it, which it never gives back


def weight_bytes(models: Collection[ServedModel]) -> int:
    """A tensor that they share counts once."""
    return sum(allocation.bytes for allocation in {each for model in models for each in model.allocations.values()})


class Memory:
    """It answers from its last readings, which `refresh` renews. Memories go by the `serial` of their devices."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._claims: list[Claim] = []
        self._devices: dict[str, Device] = {}  # as last measured
        self._unaccounted: dict[str, int] = {}  # what the process holds besides the models
        self._cards_in_use: set[str] = set()
        self._cache_budgets: dict[frozenset[ServedModel], int] = {}

    def refresh(self) -> None:
        self._claims = live_claims()
        self._devices = {}
        self._cache_budgets = {}

    def settle(self, device: Device, models: Collection[ServedModel]) -> None:
        """Give back what has been freed. `models` are all that are loaded in this memory, and none may be answering."""
        empty_caches(device)
        held = find_device(device.name, quiet=True).held
        self._unaccounted[device.serial] = max(held - weight_bytes(models), 0)
        self.refresh()

    @property
    def has_live_runs(self) -> bool:
        return bool(self._claims)

    @property
    def starting_run(self) -> str | None:
        """The name of a run that has not made its plan, and so may yet need all that is free."""
        return next((claim.name for claim in self._claims if claim.unplanned), None)

    def threads(self, device: Device) -> int:
        """The threads of a product wait for each other, so one that had to share its core would hold up the rest."""
        return max(device.threads - sum(claim.threads for claim in self._claims), 1)

    def cache_budget(self, models: Collection[ServedModel]) -> int:
        """The bytes that these models, which are all in one memory, leave for their KV caches. It may be negative."""
        key = frozenset(models)
        if key not in self._cache_budgets:
            device = self._measured(next(iter(models)).device)
            beside = max(model.scratch_bytes + costs_for(device).runtime(model.model_spec) for model in models)
            self._cache_budgets[key] = device.budget - weight_bytes(models) - beside
        return self._cache_budgets[key]

    def plan(self, opened: OpenedModel) -> ServedModel:
        """As if no other model were loaded, so that it computes as it does for `homespun generate`."""
        try:
            require_streamable(opened.pretrained, self._settings.offload)
        except InputError as error:
            raise ModelUnavailable(str(error)) from None
        try:
            model = self._plan_on(self._settings.device, opened)
            model.made_way = self.has_live_runs and model.is_streamed and self._settings.offload == "auto"
        except MemoryClaimed as error:
            if self._settings.device != "auto" or card_serial("auto") == RAM:
                raise
            log.info("%s Using the CPU.", error)
            model = self._plan_on("cpu", opened)
            model.made_way = True
        return model

    def shortage(self, name: str, device: Device) -> MemoryClaimed | None:
        """The refusal of a model that does not fit on this device, if live runs may be the reason."""
        is_limited = self._measured(device).budget == self._settings.memory_limit
        return None if is_limited else self._claimed(name, device.serial)

    def _claimed(self, name: str, serial: str) -> MemoryClaimed | None:
        claims = [claim for claim in self._claims if serial in claim.spare or claim.untaken.get(serial)]
        if not claims:
            return None
        runs = ", ".join(sorted({claim.name for claim in claims}))
        return MemoryClaimed(
            f"{name} does not fit in memory beside the live run {runs}, which may take another "
            f"{size(self._untaken(serial))}. Wait for it to end, stop it, or serve on another --device."
        )

    def _plan_on(self, device_name: str, opened: OpenedModel) -> ServedModel:
        name, model = opened.id.name, opened.pretrained
        self._require_room_for_context(device_name, name)
        try:
            device = single_device(device_name, model.model_spec, self._settings)
        except InputError as error:
            raise ModelUnavailable(str(error)) from None
        self._cards_in_use.add(device.serial)
        self._unaccounted.setdefault(device.serial, device.held)
        try:
            # It scores no long sequences, so a sliding window is no reason for the slower blockwise attention.
            return ServedModel(opened, *plan_engine(model, self._less_claims(device), self._settings, seq_len=1))
        except InputError as error:
            raise self.shortage(name, device) or NoMemory(str(error)) from None

    def _require_room_for_context(self, device_name: str, name: str) -> None:
        """Even measuring a card takes memory on it, so this goes by what the runs' plans left."""
        full = {serial for claim in self._claims for serial, spare in claim.spare.items() if spare < CUDA_CONTEXT}
        full -= {RAM, *self._cards_in_use}
        if full and (serial := card_serial(device_name)) in full and (error := self._claimed(name, serial)):
            raise error

    def _measured(self, device: Device) -> Device:
        if device.serial not in self._devices:
            self._devices[device.serial] = self._less_claims(find_device(device.name, quiet=True))
        return self._devices[device.serial]

    def _less_claims(self, device: Device) -> Device:
        """A device's budget includes what this process holds on it."""
        budget = max(device.budget - self._untaken(device.serial), 0)
        return replace(
            device,
            budget=min(budget, self._settings.memory_limit or budget),
            held=self._unaccounted[device.serial],
            ram=None if device.ram is None else max(device.ram - self._untaken(RAM), 0),
        )

    def _untaken(self, serial: str) -> int:
        return sum(claim.untaken.get(serial, 0) for claim in self._claims)
