"""How long a step takes: its arithmetic at the matmul rate, plus its other traffic at the memory's rate."""

from homespun.backends.engine import Tactics
from homespun.machine.devices import Device
from homespun.machine.table import Ceiling
from homespun.planning.work import Work

MATMUL_SHARE = 0.85  # of the ceiling, for the shapes of a real model
LAUNCH = 1.2e-3  # seconds of Python and dispatch for one layer in one pass


def step_seconds(work: Work, device: Device, tactics: Tactics, ceiling: Ceiling) -> float:
    s, tokens = work.network.shape, work.step_tokens
    size = 4 if tactics.precision == "float32" else 2
    passes = -(-work.batch_size // tactics.micro_batch)
    again = 1 + tactics.recompute / s.layers / 3  # a forward pass is a third of the work
    body, head = s.layers * sum(work.matrices), s.vocab_size * s.width

    scores = tokens * s.layers * s.heads * work.seq_len
    if device.backend == "mlx" and device.kind == "cpu":  # computes the masked half too, one operation at a time
        attention_flops, attention_bytes, exponentials = 12 * scores * s.head_dim, 70 * scores, scores
    else:
        slower = 2.0 if device.kind != "cpu" else 2.6 * 4 / size
        attention_flops, attention_bytes, exponentials = 7 * scores * s.head_dim * slower, 0, 0
    exponentials += tokens * s.layers * s.mlp_width

    flops = (6 * tokens * body + attention_flops) * again + 6 * tokens * head
    if work.optimizer.name == "muon":
        sides = (sorted(spec.dims) for spec in work.network.trained.values() if spec.role == "matrix")
        flops += sum(5 * (4 * short * short * long + 2 * short**3) for short, long in sides)

    per_token = s.layers * (size * (12 * s.mlp_width + 16 * s.heads * s.head_dim) + 120 * s.width)
    traffic = tokens * per_token * again * (0.5 if tactics.compile else 1) + attention_bytes * again
    traffic += tokens * s.vocab_size * size * 5
    traffic += 16 * (passes * body + -(-tokens // tactics.loss_chunk) * head * 0.5) + 40 * work.trained
    busy = flops / (ceiling.flops * MATMUL_SHARE) + traffic / ceiling.bandwidth
    busy += (exponentials * (3 * again - 2) + tokens * s.vocab_size) / ceiling.exponentials
    launching = passes * s.layers * LAUNCH * again
    # A GPU works while Python queues the next kernel.
    return busy + launching if device.kind == "cpu" else max(busy, launching) + 0.1 * launching
