"""The one planner. `plan`, `train`, `find-lr` and a cluster's workers all call `plan_run`, so they cannot disagree."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from homespun.backends.costs import costs_for
from homespun.backends.engine import ExecutionConfig
from homespun.backends.workload import Workload
from homespun.errors import InputError
from homespun.hardware.devices import Device
from homespun.hardware.known_devices import rated_roofline
from homespun.offload.config import NO_OFFLOAD, Offload
from homespun.planning.execution import choose_execution, fits, supports_precision
from homespun.planning.memory import requires_blockwise
from homespun.planning.plan import Plan, make_plan
from homespun.runs.state import TrainState
from homespun.settings.run_config import RunConfig
from homespun.settings.schema import PLACEMENT_SETTINGS, Settings


class World(NamedTuple):
    """All the processes of a run, on this machine and on others."""

    size: int = 1
    uses_ring: bool = False  # whether they exchange over MLX's ring, and not over torch.distributed
    sharded: bool | None = None  # None leaves it to the planner. Workers are told what their supervisors agreed on
    was_cluster: bool = False  # with a size of 1: the others have left, and `sync_every` still holds


@dataclass(frozen=True)
class DevicePlan:
    device: Device
    workload: Workload  # as one of the run's processes sees it
    execution: ExecutionConfig
    placement: dict[str, Any]  # what `execution` was chosen for
    summary: Plan  # with speeds from the maker's ratings, so that no choice depends on a timing

    def with_execution(self, execution: ExecutionConfig) -> "DevicePlan":
        summary = make_plan(self.workload, self.device, execution, rated_roofline(self.device, execution.precision))
        return replace(self, execution=execution, summary=summary)


@dataclass(frozen=True)
class RunPlan:
    devices: list[DevicePlan]
    world: World  # with `sharded` decided

    @property
    def fits(self) -> bool:
        return all(plan.summary.fits for plan in self.devices)

    @property
    def offloads(self) -> bool:
        return any(plan.execution.offload for plan in self.devices)

    @property
    def tightest(self) -> DevicePlan:
        """A plan that does not fit, or else one that offloads: that which uses the most of its device's budget."""

        def tightness(plan: DevicePlan) -> tuple[bool, bool, float]:
            return not plan.summary.fits, bool(plan.execution.offload), plan.summary.peak_bytes / plan.device.budget

        return max(self.devices, key=tightness)


SINGLE_PROCESS = World()


def plan_run(
    workload: Workload,
    config: RunConfig,
    devices: Sequence[Device],
    world: World = SINGLE_PROCESS,
    resumed: TrainState | None = None,
) -> RunPlan:
    """How each of `devices` computes its part. Settings that cannot work together on them are refused."""

    def plan(sharded: bool) -> RunPlan:
        part = workload.for_cluster(world.size, sharded, config.sync_every)
        if world.was_cluster:
            part = replace(part, local_steps=config.sync_every > 1)
        # Equal devices get equal plans, and a cluster may have hundreds.
        plans = {device: _plan_device(part, config, device, resumed) for device in dict.fromkeys(devices)}
        return RunPlan([plans[device] for device in devices], world._replace(sharded=sharded))

    if world.size == 1:
        return plan(sharded=False)

    _check_cluster_settings(config)
    obstacle = sharding_obstacle(workload, config, world)
    if config.shard or world.sharded:
        if obstacle:
            raise InputError(f"The model cannot be sharded (--shard): {obstacle}.")
        return plan(sharded=True)

    replicated = plan(sharded=False)
    if not any(_concessions(replicated)) or config.force or obstacle or world.sharded is not None:
        return replicated
    sharded = plan(sharded=True)
    if not (replicated.fits or sharded.fits):  # the refusal then names the least that would do
        return min(sharded, replicated, key=lambda run_plan: run_plan.tightest.summary.peak_bytes)
    return min(replicated, sharded, key=_concessions)


def _concessions(run_plan: RunPlan) -> tuple[bool, bool, bool]:
    """From the worst: that it does not fit, that it offloads, and that it tiles the MLP."""
    return not run_plan.fits, run_plan.offloads, any(plan.execution.mlp_tile for plan in run_plan.devices)


def sharding_obstacle(workload: Workload, config: RunConfig, world: World) -> str | None:
    """Why this run cannot divide its layers among the devices with FSDP, if it cannot."""
    if config.offload == "on":
        return "offload is on, and FSDP and offloading do not combine"
    if world.uses_ring:
        return (
            "FSDP needs PyTorch on every device and one operating system on every machine, "
            "and cannot go through the tunnel of --machines or HOMESPUN_CODE"
        )
    if not workload.model_spec.config.is_native_text_model:
        return "only text models that Homespun's own decoder computes can be"
    if config.optimizer == "shampoo":
        return "shampoo needs whole matrices on each device. Use --optimizer muon or adamw"
    if config.sync_every > 1:
        return "--sync-every needs a whole model on each device"
    if workload.objective.samples:
        return "sampling answers needs a whole model on each device"
    if config.sample_prompts:
        return "--sample-prompts needs a whole model on each device"
    return None


def _check_cluster_settings(config: RunConfig) -> None:
    if config.sync_every > 1 and config.weight_storage != "float32":
        raise InputError("sync_every needs weight_storage float32, because the outer update works on exact weights.")
    if config.lr_sweep:
        raise InputError("lr_sweep runs on one device. Run `homespun find-lr` there, and pass its result as --lr.")


def _plan_device(workload: Workload, config: RunConfig, device: Device, resumed: TrainState | None) -> DevicePlan:
    shares_prefixes = costs_for(device).shares_prefixes(workload.model_spec.config)
    workload = replace(workload, shares_prefixes=shares_prefixes, row_sharing=0.0)
    placement = {key: getattr(config, key) for key in PLACEMENT_SETTINGS} | {"on": device.name}

    def plan(execution: ExecutionConfig) -> DevicePlan:
        own = replace(workload, row_sharing=execution.row_sharing) if execution.row_sharing else workload
        summary = make_plan(own, device, execution, rated_roofline(device, execution.precision))
        return DevicePlan(device, own, execution, placement, summary)

    if stored := _stored_execution(workload, device, placement, resumed):
        as_before = plan(stored)
        if config.force or fits(as_before.workload, device, stored):
            return as_before

    # Sharing the rows' prefixes takes some memory, and some time on a GPU. So the run is planned with and without.
    config = _with_stored_precision(config, device, resumed)
    ways = [workload, workload.with_row_sharing() if workload.shares_prefixes else None]
    return min((plan(choose_execution(way, device, config)) for way in ways if way), key=_drawbacks)


def _drawbacks(plan: DevicePlan) -> tuple[int, bool, float]:
    """From the worst: how much it needs if it does not fit, that it offloads, and how slow it is."""
    summary = plan.summary
    return 0 if summary.fits else summary.peak_bytes, bool(plan.execution.offload), -summary.tokens_per_second


def _stored_execution(
    workload: Workload, device: Device, placement: dict[str, Any], resumed: TrainState | None
) -> ExecutionConfig | None:
    """A run that resumes with the placement that it had keeps its choices, since other ones would round differently."""
    if resumed is None or resumed.placement is None or resumed.execution is None:
        return None
    # A placement setting that is newer than the checkpoint had its default then.
    defaults = {key: Settings.model_fields[key].default for key in PLACEMENT_SETTINGS}
    if defaults | resumed.placement != placement:
        return None
    execution = execution_from_json(resumed.execution)
    if not supports_precision(device, execution.precision):  # an older GPU has taken the name of the one it ran on
        return None
    if not costs_for(device).options(workload).can_compile:  # the compiler may have failed its self-test since
        execution = replace(execution, compile=False)
    if not workload.shares_prefixes:  # and so may this
        execution = replace(execution, row_sharing=0.0)
    # In older checkpoints `blockwise` is set only where the path was chosen to save memory.
    if requires_blockwise(workload.model_spec.config, device, workload.seq_len):
        return replace(execution, attention="blockwise")
    return execution


def _with_stored_precision(config: RunConfig, device: Device, resumed: TrainState | None) -> RunConfig:
    """A run that resumes on its GPU keeps the precision that `auto` gave it, even if the rest is chosen anew."""
    if resumed is None or resumed.placement is None or resumed.execution is None or device.kind == "cpu":
        return config
    stored = resumed.execution["precision"]
    is_unchanged = resumed.placement.get("on") == device.name and resumed.placement.get("precision") == config.precision
    return config.replace(precision=stored) if is_unchanged and supports_precision(device, stored) else config


def execution_to_json(execution: ExecutionConfig) -> dict[str, Any]:
    """The keys are part of the stored format, and stay as they are when a field is renamed."""
    return {
        "precision": execution.precision,
        "micro_batch": execution.micro_batch,
        "loss_chunk": execution.loss_chunk,
        "recompute": execution.recompute,
        "compile": execution.compile,
        "blockwise": execution.attention == "blockwise",
        "attention_block": execution.attention_block,
        "image_patches": execution.image_patches,
        "image_cache": execution.image_cache,
        "mlp_tile": execution.mlp_tile,
        "offload": _offload_to_json(execution.offload) if execution.offload else None,
        "generation_slots": execution.generation_slots,
        "row_sharing": execution.row_sharing,
    }


def execution_from_json(record: dict[str, Any]) -> ExecutionConfig:
    return ExecutionConfig(
        precision=record["precision"],
        micro_batch=record["micro_batch"],
        loss_chunk=record["loss_chunk"],
        recompute=record["recompute"],
        compile=record["compile"],
        attention="blockwise" if record["blockwise"] else "fused",
        attention_block=record["attention_block"],
        image_patches=record["image_patches"],
        image_cache=record["image_cache"],
        # Older checkpoints lack these four.
        mlp_tile=record.get("mlp_tile", 0),
        offload=_offload_from_json(record["offload"]) if record.get("offload") else NO_OFFLOAD,
        generation_slots=record.get("generation_slots", 0),
        row_sharing=record.get("row_sharing", 0.0),
    )


def _offload_to_json(offload: Offload) -> dict[str, Any]:
    return {
        "layers": offload.layers,
        "tables": offload.tables,
        "weights_in": offload.weights_in,
        "activations": offload.activations,
        "optimizer": offload.optimizer,
    }


def _offload_from_json(record: dict[str, Any]) -> Offload:
    return Offload(
        layers=record["layers"],
        tables=record["tables"],
        weights_in=record["weights_in"],
        activations=record["activations"],
        optimizer=record["optimizer"],
    )
