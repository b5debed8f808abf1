"""`homespun plan`."""

from __future__ import annotations

from collections import Counter
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Parameter

import homespun
from homespun.cli.flags import Json, with_settings
from homespun.display.terminal import print_json, print_result
from homespun.units import counted, duration, number, size

if TYPE_CHECKING:
    from homespun.commands.plan_table import Table
    from homespun.planning.cluster import ClusterPlan
    from homespun.planning.plan import Comparison, OffloadCost, Plan

COMMON_SETTINGS = (
    "model",
    "data",
    "method",
    "epochs",
    "tokens",
    "seq_len",
    "batch_size",
    "micro_batch",
    "recompute",
    "offload",
    "device",
    "memory_limit",
)
METHOD_TITLES = {"full": "Full", "lora": "LoRA", "qlora": "QLoRA"}
CELL_WIDTH = 22

Switch = Annotated[bool, Parameter(negative=(), show_default=False)]


@with_settings(COMMON_SETTINGS)
def plan(
    *,
    hardware: str | None = None,
    link: str | None = None,
    ram: str | None = None,
    table: Switch = False,
    json: Json = False,
    **settings: Any,
) -> None:
    """Estimate whether a run fits in memory and how long it will take, without loading any weights.

    Args:
        hardware: Plan for hardware that you lack: m1-16gb, rtx4060ti-16gb, h100, a GPU's memory such as 12gb,
            or a cluster such as m1-16gb,2xrtx4090.
        link: The speed of the network between devices, such as 10Gbit. The default between machines is 1Gbit.
        ram: The RAM beside each NVIDIA GPU that --hardware names, such as 64GB. Offloading uses it.
        table: Show what the machine can fine-tune: typical models from 1B to 70B, by method, with memory and speed.
    """
    if table:
        plans = homespun.plan(table=True, hardware=hardware, link=link, ram=ram, **settings)
        if json:
            print_json(plans)
        else:
            _print_table(plans)
        return

    result = homespun.plan(hardware=hardware, link=link, ram=ram, **settings)
    if json:
        print_json(result)
        return
    _print_memory(result)
    _print_execution(result)
    if result.offload_cost:
        _print_offloading(result, result.offload_cost, from_ratings=bool(hardware))
    _print_disk(result)
    _print_speed(result, from_ratings=bool(hardware))
    if result.cluster:
        _print_cluster(result.cluster)
    if result.comparisons:
        _print_comparisons(result.comparisons)
    elif result.alternatives:
        print_result("\nAdding any one of these lines to the command makes it fit:")
        for flags in result.alternatives:
            print_result(f"  {flags}")


def _print_table(table: Table) -> None:
    first = table.rows[0].plan
    each = f" on each of {len(first.cluster.devices)} devices" if first.cluster else ""
    print_result(f"Fine-tuning on {table.hardware}, with {size(first.budget_bytes)} to use{each}")
    print_result(f"Steps of {first.batch_size} rows of {first.seq_len:,} tokens, in {first.precision}\n")

    methods = dict.fromkeys(row.method for row in table.rows)
    lines = {"Model": "".join(f"{METHOD_TITLES[method]:<{CELL_WIDTH}}" for method in methods)}
    for row in table.rows:
        lines[row.model] = lines.get(row.model, "") + f"{_cell(row.plan):<{CELL_WIDTH}}"
    for model, cells in lines.items():
        print_result(f"{model:<14}{cells}".rstrip())

    source = "the maker's ratings" if table.speeds_from == "ratings" else "a timed matrix product on this machine"
    print_result(f"\nSpeeds are in tokens a second, and are estimates from {source}.")
    if any(row.plan.fits and row.plan.offload for row in table.rows):
        print_result("A * marks a run that is offloaded. `homespun plan --model` says what it needs of RAM and disk.")
    if not all(row.plan.fits for row in table.rows):
        print_result("Where a model does not fit, `homespun plan --model` lists flags that can make it fit.")


def _cell(plan: Plan) -> str:
    memory = f"{plan.peak_bytes / 1e9:.1f} GB"
    if not plan.fits:
        lacks_ram = plan.offload_cost and plan.peak_bytes <= plan.budget_bytes
        return "no, needs more RAM" if lacks_ram else f"no, needs {memory}"
    speed = float(f"{plan.tokens_per_second:.2g}")  # an estimate has no more digits than this
    return f"{memory}, {speed:,.10g}/s{' *' if plan.offload else ''}"


def _print_memory(plan: Plan) -> None:
    verdict = "Fits" if plan.fits else "Does not fit"
    memory = f"peak memory {size(plan.peak_bytes)} of {size(plan.budget_bytes)}"
    line = f"{verdict}: {memory} on {plan.device} ({plan.hardware})"
    cost = plan.offload_cost
    if cost and cost.ram_budget_bytes is not None:
        line += f", and {size(cost.ram_bytes)} of {size(cost.ram_budget_bytes)} of RAM"
    print_result(f"{line}, with offloading\n" if cost else f"{line}\n")
    for part, byte_count in plan.parts.items():
        print_result(f"  {part:<12}{size(byte_count):>10}")
    print_result()


def _print_execution(plan: Plan) -> None:
    trained = f"{number(plan.trained_parameters)} of them trained ({plan.method})"
    print_result(f"Model    {number(plan.parameters)} parameters, {trained}")
    print_result(
        f"Batch    {plan.batch_size} rows of up to {plan.seq_len} tokens, in micro-batches of {plan.micro_batch}"
    )
    if sampling := plan.sampling:
        print_result(
            f"Sampling {sampling.answers} answers of up to {sampling.max_new_tokens} tokens in a step, "
            f"{plan.generation_slots} at a time in {size(sampling.bytes)}; about {sampling.share:.0%} of the time"
        )
    if plan.image_tokens:
        print_result(f"Images   up to {plan.image_tokens:,} tokens each; about {plan.step_tokens:,} tokens in a step")
    compiled = "compiled" if plan.compile else "not compiled"
    checkpointing = (
        f"gradient checkpointing on {plan.recompute} layers" if plan.recompute else "no gradient checkpointing"
    )
    line = f"Compute  {plan.precision}, {compiled}, {checkpointing}, loss in chunks of {plan.loss_chunk} tokens"
    if plan.row_sharing:
        line += ", common prefixes once"
    print_result(f"{line}, MLP in tiles of {plan.mlp_tile:,}" if plan.mlp_tile else line)


def _print_offloading(plan: Plan, cost: OffloadCost, from_ratings: bool) -> None:
    # Importing the planner would slow every command's start.
    from homespun.planning.offload_cost import describe, describe_slowdown, describe_wear

    assert plan.offload
    rates = cost.bandwidths
    lines = [describe(plan.offload, cost.model_layers)]
    sizes = {"weights": cost.streamed_bytes, "activations": cost.saved_bytes}
    if any(sizes.values()):
        lines.append(f"That is {' and '.join(f'{size(count)} of {name}' for name, count in sizes.items() if count)}")
    if cost.disk_read_bytes:
        line = f"A step reads {size(cost.disk_read_bytes)} from disk at {size(rates.disk_read)}/s"
        if cost.disk_written_bytes:
            line += f", and writes {size(cost.disk_written_bytes)} at {size(rates.disk_write)}/s"
        assumed = "assuming an NVMe SSD" if rates.pcie else "typical of this Mac's SSD"
        lines.append(f"{line} ({assumed})" if from_ratings else line)
    if rates.pcie:
        lines.append(f"A step copies {size(cost.pcie_bytes)} over PCIe, at {size(rates.pcie)}/s in each direction")
    if wear := describe_wear(cost, plan.steps):
        lines.append(wear)
    lines.append(describe_slowdown(plan.offload, cost))
    print_result("Offload  " + "\n         ".join(lines))


def _print_disk(plan: Plan) -> None:
    in_cache = {"the teacher's log-probabilities": plan.scoring_ahead.disk_bytes if plan.scoring_ahead else 0}
    if plan.offload and plan.offload_cost:
        in_cache["the packed base"] = plan.offload_cost.packed_bytes
        in_cache["activations"] = plan.offload_cost.saved_bytes if plan.offload.activations == "disk" else 0
    line = f"Disk     {size(plan.disk_bytes - sum(in_cache.values()))} of checkpoints"
    if any(in_cache.values()):
        line += "; in the cache, " + " and ".join(
            f"{size(count)} for {use}" for use, count in in_cache.items() if count
        )
    print_result(line)


def _print_speed(plan: Plan, from_ratings: bool) -> None:
    line = f"Speed    {_speed(plan.tokens_per_second, plan.step_tokens / plan.tokens_per_second)}"
    if plan.seconds:
        line += f"; {counted(plan.steps or 0, 'step')} in {duration(plan.seconds)}"
    if from_ratings:
        line += " (estimated from the manufacturer's specifications)"
    print_result(line)
    if plan.sampling:
        print_result("         Answers that end before their limit make it faster.")
    if ahead := plan.scoring_ahead:
        line = f"Before   the {ahead.by} scores the data once"
        line += f", in about {duration(ahead.seconds)} more" if ahead.seconds else ""
        print_result(f"{line}, with {size(ahead.peak_bytes)} of memory" if ahead.peak_bytes else line)


def _print_comparisons(comparisons: list[Comparison]) -> None:
    print_result("\nFor comparison, with one of these lines added to the command:")
    width = max(len(comparison.flags) for comparison in comparisons)
    for comparison in comparisons:
        where = "still offloaded" if comparison.offloads else "fits in memory"
        line = (
            f"  {comparison.flags:<{width}}  {where}, {_speed(comparison.tokens_per_second, comparison.step_seconds)}"
        )
        print_result(f"{line}; {duration(comparison.seconds)} in all" if comparison.seconds else line)


def _speed(tokens_per_second: float, step_seconds: float) -> str:
    step = f"{step_seconds:.3g} s" if step_seconds < 120 else duration(step_seconds)
    return f"about {tokens_per_second:,.0f} tokens/s, {step} per step"


def _print_cluster(cluster: ClusterPlan) -> None:
    # Importing the planner would slow every command's start.
    from homespun.planning.forecast import describe_remedies, describe_speedup

    sharded = ", sharded with FSDP" if cluster.sharded else ""
    print_result(f"\nA cluster of {len(cluster.devices)} devices{sharded}. Rows per step:")
    identical_devices = Counter(zip(cluster.devices, cluster.rows, strict=True))
    for (device, rows), count in identical_devices.items():
        repeats = f", on each of {count}" if count > 1 else ""
        print_result(f"  {rows:>5}  {device}{repeats}")

    bandwidth = size(cluster.link_bytes_per_second)
    route = " through the encrypted tunnel" if cluster.tunnelled else ""
    print_result(f"Communication takes {cluster.exchange_share:.0%} of a step, at {bandwidth}/s{route}.")
    if cluster.speedup:
        print_result(f"The cluster is {describe_speedup(cluster)}.")
    for line in describe_remedies(cluster):
        print_result(line)
