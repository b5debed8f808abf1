"""Peak memory by part. The terms count the tensors that each back end holds; `benchmarks/memory.py` checks them."""

from homespun.backends.engine import Tactics
from homespun.machine.devices import Device
from homespun.planning.work import Work


def memory_parts(work: Work, device: Device, tactics: Tactics) -> dict[str, int]:
    s = work.network.shape
    c = 4 if tactics.precision == "float32" else 2
    tokens = tactics.micro_batch * work.seq_len
    kept = max(s.layers - tactics.recompute, 1)
    layer = 8 * s.width + c * (2 * s.width + 2 * (s.heads + s.kv_heads) * s.head_dim + 3 * s.mlp_width)
    return {
        "weights": work.weight_bytes,
        "gradients": 4 * work.trained,
        "optimizer": work.state_bytes,
        "activations": tokens * layer * (kept + 1),
        "loss": tactics.loss_chunk * s.vocab_size * 8,
        "runtime": 300_000_000,
    }
