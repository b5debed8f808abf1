"""How long a step takes: its arithmetic at the matmul rate, plus its other traffic at the memory's rate."""

from homespun.backends.engine import Tactics
from homespun.machine.devices import Device
from homespun.machine.table import Ceiling
from homespun.planning.work import Work

MATMUL_SHARE = 0.85  # of the ceiling, for the shapes of a real model
LAUNCH = 4e-4  # seconds of Python and dispatch for one layer's forward pass


def step_seconds(work: Work, device: Device, tactics: Tactics, ceiling: Ceiling) -> float:
    s, network, tokens = work.network.shape, work.network, work.step_tokens
    size = 4 if tactics.precision == "float32" else 2
    passes = work.batch_size if work.lengths and not device.packs else -(-work.step_rows // tactics.micro_batch)
    forward, backward = s.layers + tactics.recompute, work.active_layers  # layers computed for each token
    scored, head = tokens * work.trained_share, s.vocab_size * s.width
    gradients = 1 if network.lora else 2  # matmuls in the backward pass: a frozen weight needs none of its own

    flops = 2.0 * tokens * sum(work.matrices) * (forward + gradients * backward) + work.muon_flops
    flops += 2 * scored * head * (1 + gradients)
    elementwise = size * (4 * s.mlp_width + 5 * s.heads * s.head_dim) + 40 * s.width
    elementwise += 3 * size * sum(work.adapted.values())
    traffic = tokens * elementwise * (forward + 2 * backward) * (0.5 if tactics.compile else 1.0)
    traffic += scored * s.vocab_size * size * 5 + 40 * work.trained
    # Each pass reads every weight, and adds to every gradient; so does each chunk of the loss for the head.
    weight_traffic = (2 * size if network.packed else size) if network.lora else 8
    traffic += weight_traffic * (
        passes * sum(work.matrices) * (forward + backward) + -(-scored // tactics.loss_chunk) * head
    )
    exponentials = tokens * s.mlp_width * (forward + backward) + scored * s.vocab_size

    scores = tokens * s.heads * work.attended
    if device.name == "mlx:cpu":  # computes the masked half too, one operation at a time
        flops += 4 * scores * s.head_dim * (forward + 2 * backward)
        traffic += 24 * scores * (forward + 2 * backward)
        exponentials += scores * forward
    else:  # a fused kernel gets about half the matmul rate; the CPU's computes in float32
        slower = 2.0 if device.kind != "cpu" else 8 / size
        flops += 2 * scores * s.head_dim * (forward + 2.5 * backward) * slower

    busy = flops / (ceiling.flops * MATMUL_SHARE) + traffic / ceiling.bandwidth + exponentials / ceiling.exponentials
    launching = passes * (forward + 2 * backward) * LAUNCH * (2 if network.lora else 1)
    # A GPU works while Python queues the next kernel.
    return busy + launching if device.kind == "cpu" else max(busy, launching) + 0.1 * launching
