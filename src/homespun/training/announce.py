"""What a run says about itself before its first step."""

import logging

from homespun.backends.fast_paths import COMPILERS
from homespun.backends.roofline import measured_roofline
from homespun.data.chat_template import PLAIN_TEMPLATE
from homespun.data.readers.hub import ALL_TOKENS
from homespun.loading.pretrained import Pretrained
from homespun.offload.bandwidths import measured_bandwidths
from homespun.planning.offload_cost import describe, describe_slowdown, describe_wear, offload_cost
from homespun.planning.planner import DevicePlan
from homespun.runs.checkpoints import Checkpoint
from homespun.runs.folder import RunFolder
from homespun.runs.manifest import Lineage
from homespun.settings.run_config import RunConfig
from homespun.settings.schema import Settings
from homespun.teaching.suitability import warn_of_other_template
from homespun.training.job import Job
from homespun.training.parent import continue_command
from homespun.units import counted, number, size

log = logging.getLogger(__name__)


def announce_job(job: Job) -> None:
    config, workload = job.config, job.workload
    log.info(
        f"Data: {job.train.row_stats}. {number(job.train.tokens)} tokens, and {number(job.val.tokens)} to validate on."
    )
    if config.val_data:
        log.info(f"Validation data: {job.val.row_stats}.")
    log.info(str(job.choice))
    if job.data_kind.uses_chat_template:
        log.info(
            f"Chats use {_whose_template(job)} template, and answers end with {job.tokenizer.config['eos_token']}."
        )
        if job.teacher:
            warn_of_other_template(job.teacher, job.tokenizer)

    trained = (
        f", {config.method} with {number(workload.trained_parameters)} trained" if workload.model_spec.lora else ""
    )
    log.info(f"Model: {number(workload.model_spec.parameters)} parameters{trained}.")
    log.info(f"Computed by {_implementation(job)}.")

    if job.lineage:
        _announce_lineage(job, job.lineage)
    elif job.base and (run := RunFolder.find(job.base.name)):
        log.info(
            "--model takes only that run's weights, and starts a new fine-tune on them. "
            f"To train the run itself further: {continue_command(run, data=config.data)}"
        )

    length = f"{config.minutes:g} minutes" if config.minutes else counted(workload.steps or 0, "step")
    log.info(f"Run: {length} of {job.train.describe_batch(config.batch_size)}, {config.optimizer} at {config.lr:g}.")
    if workload.steps and config.warmup > workload.steps:
        log.warning(
            f"warmup is {config.warmup:g} steps, and the whole run has {workload.steps}, so the learning rate never "
            "reaches lr. Lower --warmup, or give it as a share of the run, such as 0.05."
        )


def _announce_lineage(job: Job, lineage: Lineage) -> None:
    config = job.config
    trained = "adapter" if job.workload.model_spec.lora else "weights"
    state = "its optimizer state" if lineage.updates else "a new optimizer state"
    log.info(
        f"Continuing {lineage.name} from its step {lineage.step}, with its {trained} and {state}. "
        "This run's length and steps count from there."
    )
    if not lineage.drawn:
        return
    epochs = job.train.drawn / len(job.train)
    log.info(f"The data goes on from where that run stopped, after {epochs:.2f} epochs.")
    if config.hub_tokens and config.hub_tokens < ALL_TOKENS:
        log.info(f"It is the same {number(config.hub_tokens)} tokens of the hub dataset. --hub-tokens fetches more.")


def announce_plan(config: RunConfig, plan: DevicePlan, base: Pretrained | None = None) -> None:
    execution, summary = plan.execution, plan.summary
    choices = [execution.precision, f"micro-batch {execution.micro_batch}"]
    if execution.generation_slots:
        choices.append(f"{counted(execution.generation_slots, 'answer')} sampled at a time")
    if execution.recompute:
        choices.append(f"gradient checkpointing in {execution.recompute} layers")
    if execution.mlp_tile:
        choices.append(f"MLP in tiles of {execution.mlp_tile:,} tokens")
    if execution.compile:
        choices.append("compiled")
    if execution.attention == "blockwise":
        choices.append(f"attention in blocks of {execution.attention_block}")
    elif config.attention_block != Settings.model_fields["attention_block"].default:
        log.info("attention_block is not used: a fused kernel computes this attention.")
    compiler_failed = any(name in plan.device.disabled for name in COMPILERS)  # which has been said already
    if config.compile == "on" and not execution.compile and not compiler_failed:
        log.info("compile is not used: other libraries' models, and on MLX chats and patterns, run uncompiled.")
    log.info(
        f"Device: {summary.device} ({summary.hardware}), {', '.join(choices)}. "
        f"About {size(summary.peak_bytes)} of {size(summary.budget_bytes)} of memory."
    )
    if execution.offload:
        _announce_offloading(config, plan, base)


def _announce_offloading(config: RunConfig, plan: DevicePlan, base: Pretrained | None) -> None:
    offload = plan.execution.offload
    roofline = measured_roofline(plan.device, plan.execution.precision)
    cost = offload_cost(plan, config, base, roofline, measured_bandwidths(plan.device, base))
    line = f"Offloading: {describe(offload, cost.model_layers)}."
    if cost.ram_bytes:
        line += f" About {size(cost.ram_bytes)} of RAM."
    if cost.disk_read_bytes:
        writes = f" and writes {size(cost.disk_written_bytes)}" if cost.disk_written_bytes else ""
        line += f" A step reads {size(cost.disk_read_bytes)} from disk{writes}."
    if wear := describe_wear(cost, plan.summary.steps):
        line += f" {wear}."
    log.info(line)
    log.info(f"{describe_slowdown(offload, cost)}.")


def announce_start(folder: RunFolder, checkpoint: Checkpoint | None) -> None:
    if checkpoint:
        log.info("Resuming from step %d of %s", checkpoint.state.step, folder.path)
    else:
        log.info("Starting %s", folder.path)


def announce_finished(folder: RunFolder) -> None:
    log.info(
        f"{folder.path} is already finished. Pass --overwrite to start it over. "
        f"To train it further: {continue_command(folder)}"
    )


def _whose_template(job: Job) -> str:
    if PLAIN_TEMPLATE in str(job.tokenizer.template):
        return "a plain"
    return "your" if job.config.chat_template else "the model's"


def _implementation(job: Job) -> str:
    model_spec = job.workload.model_spec
    model_type = job.hf_config["model_type"]
    if model_spec.config.library:
        return (
            f"the {model_type} definition from transformers on PyTorch, or from mlx-lm on MLX, "
            "with length buckets in place of packing, and without the model's own dropout"
        )
    decoder = f"Homespun's own {model_type} decoder"
    if model_spec.config.tower:
        return f"{decoder}, and transformers' vision tower, {'trained' if model_spec.tower_learns else 'frozen'}"
    return decoder
