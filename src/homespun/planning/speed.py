"""How long a step takes: its arithmetic at the matmul rate, plus its other traffic at the memory's rate."""

from typing import NamedTuple

import numpy as np

from homespun.backends.engine import Tactics, packs
from homespun.machine.devices import Device
from homespun.machine.table import Ceiling
from homespun.planning.memory import goes_by_blocks
from homespun.planning.work import Work

MATMUL_SHARE = {"cpu": 0.6, "cuda": 0.85, "metal": 0.85}  # of the ceiling, sustained, at the shapes of a real model
LAUNCH = 4e-4  # seconds of Python and dispatch for one layer's forward pass


class Cost(NamedTuple):
    flops: float
    traffic: float  # bytes
    exponentials: float
    launching: float  # seconds


def step_seconds(work: Work, device: Device, tactics: Tactics, ceiling: Ceiling) -> float:
    flops, traffic, exponentials, launching = np.sum(list(step_costs(work, device, tactics).values()), 0).tolist()
    if device.name != "mlx:cpu":  # a fused attention kernel gets about half the matmul rate; the CPU's is float32
        flops += _attention_flops(work, tactics.recompute) * (
            3 if device.kind == "cpu" and tactics.precision != "float32" else 1
        )
    busy = (
        flops / (ceiling.flops * MATMUL_SHARE[device.kind])
        + traffic / ceiling.bandwidth
        + exponentials / ceiling.exponentials
    )
    # A GPU works while Python queues the next kernel.
    return busy + launching if device.kind == "cpu" else max(busy, launching) + 0.1 * launching


def useful_flops(work: Work) -> float:
    """Of a step. Recomputation and the optimizer's own arithmetic do not count."""
    return _matmul_flops(work, 0) + _attention_flops(work, 0)


def step_costs(work: Work, device: Device, tactics: Tactics) -> dict[str, Cost]:
    s, network, tokens = work.network.shape, work.network, work.step_tokens
    size = 4 if tactics.precision == "float32" else 2
    passes = work.batch_size if work.lengths and not packs(device, s) else -(-work.step_rows // tactics.micro_batch)
    forward, backward = s.layers + tactics.recompute, work.active_layers  # layers computed for each token
    scored = tokens * work.trained_share

    flops = _matmul_flops(work, tactics.recompute) + _attention_flops(work, tactics.recompute)
    elementwise = size * (4 * s.mlp_width + 5 * s.heads * s.head_dim + 3 * sum(work.adapted.values())) + 40 * s.width
    traffic = tokens * elementwise * (forward + 2 * backward) * (0.5 if tactics.compile else 1.0)
    traffic += scored * s.vocab_size * size * 5
    # Each pass reads every weight and adds to every gradient; so does each chunk of the loss, for the head.
    visits = (
        passes * sum(work.matrices) * (forward + backward) + -(-scored // tactics.loss_chunk) * s.vocab_size * s.width
    )
    traffic += visits * ((2 * size if network.packed else size) if network.lora else 8)
    exponentials = tokens * s.mlp_width * (forward + backward) + scored * s.vocab_size
    launching = passes * (forward + 2 * backward) * LAUNCH * (2 if network.lora else 1)
    if goes_by_blocks(work, device, tactics) and device.kind != "cuda":  # the backward pass computes scores again
        flops += _attention_flops(work, 0) / 3
        traffic += 12 * tokens * s.heads * work.attended * (forward + 3 * backward)
        launching += passes * work.seq_len / tactics.attention_block * (forward + 3 * backward) * LAUNCH / 2
    per_weight = 250 if work.optimizer.eight_bit and not (tactics.compile and device.kind != "cpu") else 40
    update = Cost(work.update_flops, per_weight * work.trained, 0, LAUNCH)

    if device.name == "mlx:cpu":
        # It computes the masked half of attention too. Its norms, rotations and updates go a value at a time,
        # about as slowly as exponentials.
        scores = tokens * s.heads * work.attended
        flops += _attention_flops(work, tactics.recompute)
        traffic += 24 * scores * (forward + 2 * backward)
        exponentials += (scores + 10 * tokens * s.width) * (forward + backward)
        update = update._replace(exponentials=1.5 * work.trained)
    return {"passes": Cost(flops, traffic, exponentials, launching), "update": update}


def _matmul_flops(work: Work, recompute: int) -> float:
    s = work.network.shape
    gradients = 1 if work.network.lora else 2  # matmuls in the backward pass: a frozen weight needs none of its own
    layers = sum(work.matrices) * (s.layers + recompute + gradients * work.active_layers)
    decoder = 2.0 * work.step_tokens * (layers + work.trained_share * s.vocab_size * s.width * (1 + gradients))
    return decoder + _tower_flops(work, gradients)


def _tower_flops(work: Work, gradients: int) -> float:
    """As in the first epoch: later ones reuse a frozen tower's outputs."""
    if not (work.patches and (sizing := work.network.shape.sizing)):
        return 0.0
    width, _, depth = work.tower_sides
    attended = sizing.unit_patches if sizing.tiled else work.patches[1]
    vision = work.network.shape.tower.facts["vision"] if work.network.shape.tower else {}
    whole = len(vision.get("fullatt_block_indexes") or range(depth))  # the other layers attend in small windows
    forward = 2 * sum(spec.size for spec in work.network.tower.values()) + 4 * whole * width * attended
    return work.batch_size * work.patches[1] * forward * (2.0 + gradients if work.network.tower_learns else 1.0)


def _attention_flops(work: Work, recompute: int) -> float:
    s = work.network.shape
    return (
        2.0 * work.step_tokens * s.heads * s.head_dim * work.attended * (s.layers + recompute + 2 * work.active_layers)
    )
