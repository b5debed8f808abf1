"""The models that are in memory, and their answers: making room for one more, and taking a step for each in turn."""

import gc
import logging
import time
from collections.abc import Callable, Hashable, Sequence
from functools import partial

from homespun.backends.release import empty_caches
from homespun.errors import HomespunError
from homespun.hardware.devices import Device
from homespun.loading.pretrained import Pretrained
from homespun.planning.claims import serving_models
from homespun.planning.kv_cache import MAX_SLOTS
from homespun.serving.answers import Answer
from homespun.serving.batching import Batches, choose_batches
from homespun.serving.memory import Memory, weight_bytes
from homespun.serving.opened_models import ModelId
from homespun.serving.refusals import NoMemory
from homespun.serving.served_model import ServedModel
from homespun.storage.leases import Lease

log = logging.getLogger(__name__)

IDLE_SECONDS = 600  # after which a model is unloaded


class LoadedModels:
    """Only the worker's thread uses it."""

    def __init__(self, memory: Memory) -> None:
        self.by_id: dict[ModelId, ServedModel] = {}
        self.answers: dict[Answer, ServedModel] = {}  # the oldest first
        self._memory = memory
        self._loading: ServedModel | None = None
        self._newest: dict[str, Hashable] = {}  # the version that was last loaded under each name
        self._unsettled: dict[str, Device] = {}  # the memories that may hold freed tensors
        self._lease: Lease | None = None
        self._too_long: list[Answer] = []  # these can go on only once other models have been unloaded

    # Loading.

    def make_room(self, model: ServedModel, prompt_tokens: int) -> bool:
        """Unload idle models until this one fits with such a prompt. False if it must wait for busy ones."""
        if any(answer.is_wanted for answer in self._too_long):
            return False
        is_loaded = model.id in self.by_id
        if not is_loaded and (owner := self._owner_for(model)):
            model.count_as_shared(owner)
        while True:
            others = [other for other in self._in_memory(model.device) if other is not model]
            needed = model.bytes_for(prompt_tokens)
            if not is_loaded:  # a step can take slots away, but loading must fit beside the answers as they are
                needed += sum(other.cache_bytes(other.reserved) for other in others)
                accepted = (other.bytes_for(answer.length) for answer, other in self.answers.items() if other in others)
                needed = max([needed, *accepted])
            if needed <= self._memory.cache_budget([*others, model]):
                return True
            if not self._unload_one(model.device, "to make room", for_model=model):
                return False

    def load(self, model: ServedModel, pretrained: Pretrained, pause: Callable[[], None]) -> None:
        """`pause` is called before the first tensor and after each. It may take steps, and may raise."""
        owner = self._owner_for(model)
        self._newest[model.id.name] = model.id.version
        self._unload_superseded(sparing=owner)
        other_bytes = weight_bytes(self._in_memory(model.device))
        self.by_id[model.id] = self._loading = model
        self._unsettled[model.device.serial] = model.device
        # The lease comes before the claims are read, so a run that starts now is either seen, or sees the lease.
        self._lease = self._lease or serving_models()
        try:
            self._memory.refresh()
            pause()
            model.load(pretrained, owner if owner and owner.id in self.by_id else None, other_bytes, pause)
        except BaseException:
            self._unload(model)
            raise
        finally:
            self._loading = None
        sharing = f", sharing the base weights of {owner.id.name}" if owner else ""
        log.info("Loaded %s on %s%s", model.id.name, model.device.name, sharing)
        self._unload_superseded()

    def _owner_for(self, model: ServedModel) -> ServedModel | None:
        """The loaded model that has the most of this one's tensors."""
        owners = [other for other in self.by_id.values() if model.shared_with(other)]
        return max(owners, key=lambda owner: len(model.shared_with(owner)), default=None)

    # Generating.

    def step(self) -> None:
        """One forward pass for each model that has answers."""
        self._drop_unwanted()
        self._too_long = []
        for device in {model.device.serial: model.device for model in self.answers.values()}.values():
            self._unsettled[device.serial] = device
            batches = self._batches(device)
            if batches.by_model:
                self._too_long += batches.too_long
            else:  # no model would ever get idle, so the newest answer gives way
                batches.too_long[-1].end(NoMemory("The memory that this answer needs is no longer free."))
            for model in self._in_memory(device):
                model.keep_only([] if model in batches.restarts else batches.by_model.get(model, []))
            for model, answers in batches.by_model.items():
                model.step(answers, self._memory.threads(device), partial(self._has_room, model))
        self._drop_unwanted()

    def _drop_unwanted(self) -> None:
        unwanted = [answer for answer in self.answers if not answer.is_wanted]
        for model in {self.answers.pop(answer) for answer in unwanted}:
            model.keep_only(self.answers)
        for answer in unwanted:
            answer.end()

    def _batches(self, device: Device) -> Batches:
        answers = {answer: model for answer, model in self.answers.items() if model.device.serial == device.serial}
        while True:
            batches = choose_batches(answers, self._cache_budget(device))
            if not (batches.left_out and self._unload_one(device, "to make room")):
                return batches

    def _has_room(self, model: ServedModel, tokens: int) -> bool:
        """Whether a sequence can grow to this length, if its model has the memory to itself."""
        return model.bytes_for(tokens) <= max(self._memory.cache_budget([model]), model.cache_bytes(model.reserved))

    def _cache_budget(self, device: Device) -> int:
        """When memory gets short, the answers under way keep what they have."""
        models = self._in_memory(device)
        return max(self._memory.cache_budget(models), sum(model.cache_bytes(model.reserved) for model in models))

    # Unloading.

    def review(self) -> None:
        """Call this a few times a second. It reads the memory again, and unloads what should no longer hold any."""
        self._memory.refresh()
        self._unload_superseded()
        for model in self._idle():
            model.max_slots = MAX_SLOTS
            if run := self._memory.starting_run:
                self._unload(model, f"as the run {run} is starting")
            elif model.made_way and not self._memory.has_live_runs:
                self._unload(model, "as it can be placed better now that no run is live")
            elif time.monotonic() - model.last_used > IDLE_SECONDS:
                self._unload(model, "as it was idle")
        for model in sorted(self._idle(), key=lambda model: model.last_used):
            if self._memory.cache_budget(self._in_memory(model.device)) < model.bytes_for(1):
                self._unload(model, "as memory is short")
        for device in list(self._unsettled.values()):
            if set(self._in_memory(device)) <= set(self._idle()):
                self._memory.settle(self._unsettled.pop(device.serial), self._in_memory(device))

    def unload_all(self, error: HomespunError) -> None:
        """The answers under way end with `error`."""
        for answer in self.answers:
            answer.end(error)
        self.answers = {}
        for model in list(self.by_id.values()):
            self._unload(model)

    def _unload_one(self, device: Device, reason: str, for_model: ServedModel | None = None) -> bool:
        """The idle model that was used least recently, but last those whose weights `for_model` would share."""

        def worth(model: ServedModel) -> tuple[bool, float]:
            return bool(for_model and for_model.shared_with(model)), model.last_used

        idle = [model for model in self._idle() if model.device.serial == device.serial and model is not for_model]
        if idle:
            self._unload(min(idle, key=worth), reason)
        return bool(idle)

    def _unload_superseded(self, sparing: ServedModel | None = None) -> None:
        for model in self._idle():
            if model.id.version != self._newest[model.id.name] and model is not sparing and not self._loading:
                self._unload(model, "as there is a newer checkpoint")

    def _unload(self, model: ServedModel, reason: str = "") -> None:
        del self.by_id[model.id]
        model.unload()
        gc.collect()  # an engine may be in a cycle
        empty_caches(model.device)
        self._unsettled[model.device.serial] = model.device
        self._memory.refresh()
        if self._lease and not self.by_id:
            self._lease.release()
            self._lease = None
        if reason:
            log.info("Unloaded %s, %s", model.id.name, reason)

    def _idle(self) -> Sequence[ServedModel]:
        busy = {self._loading, *self.answers.values()}
        return [model for model in self.by_id.values() if model not in busy]

    def _in_memory(self, device: Device) -> list[ServedModel]:
        return [model for model in self.by_id.values() if model.device.serial == device.serial]
