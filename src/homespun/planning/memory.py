"""Peak memory by part. The terms count the tensors that each back end holds; `benchmarks/memory.py` checks them."""

from homespun.backends.engine import METAL_CACHE, Tactics
from homespun.machine.devices import Device
from homespun.model.network import Network
from homespun.planning.work import Work, frozen_bytes

MB = 10**6
# The interpreter, the libraries and their buffers; on CUDA only what goes through PyTorch's allocator.
RUNTIME = {
    ("torch", "cpu"): 310 * MB,
    ("mlx", "cpu"): 150 * MB,
    ("torch", "metal"): 600 * MB,
    ("mlx", "metal"): 250 * MB,
    ("torch", "cuda"): 100 * MB,
}
COMPILER = 160 * MB  # PyTorch's, in the process
LIBRARY = 150 * MB  # transformers or mlx-lm
FSDP = 300 * MB  # its imports, and on a CPU the gaps that its buffers leave in the heap
# For the allocator's gaps between short-lived tensors. PyTorch on a CPU has glibc's, which leaves the widest.
SLACK = {"cpu": 1.25, "mlx:cpu": 1.0}
GPU_SLACK = 1.1
UNEVEN_SLACK = 0.15  # more, when passes differ in size
FUSED_ON_METAL = (64, 72, 80, 96, 128, 192, 256)  # head sizes for which MLX has a blocked backward pass


def memory_parts(work: Work, device: Device, tactics: Tactics) -> dict[str, int]:
    s = work.network.shape
    tokens = tactics.micro_batch * work.seq_len
    # By the time that a layer is recomputed, the layers after it have been freed.
    kept = max(work.active_layers - tactics.recompute, 1)
    per_token, per_layer = _kept_by_a_layer(work, device, tactics)
    inputs = tactics.recompute * (2 if device.name == "cpu" else 1)  # each pins a gap in glibc's heap too
    activations = kept * (tokens * per_token + per_layer) + tokens * 4 * s.width * (inputs + 3)
    attention = _attention(work, device, tactics, kept)
    loss = _loss(work, device, tactics)
    # The loss is over before a layer's backward pass begins, so they share their room.
    activations += max(_backward_scratch(work, device, tactics) - loss, 0)
    passing = {"activations": activations, "attention": attention, "loss": loss}
    slack = SLACK.get(device.name, GPU_SLACK) + (UNEVEN_SLACK if work.lengths and device.name == "cpu" else 0)
    passing = {name: int(count * slack) for name, count in passing.items()}
    if device.backend == "mlx" and tactics.micro_batch >= work.step_rows and not (work.lengths or work.network.lora):
        # In a step of one pass, a layer's gradient appears only as its activations go.
        passing["activations"] -= min(passing["activations"], 4 * kept * sum(work.matrices))
    parts = {
        "weights": work.trained_bytes + work.frozen_bytes[_size(tactics)],
        "gradients": work.trained_bytes,
        "optimizer": work.state_bytes + max(_update_scratch(work, device) - sum(passing.values()), 0),
        **passing,
    }
    if s.tower:
        weights = frozen_bytes(
            (spec for name, spec in work.network.tensors.items() if name in work.network.tower and not spec.trained),
            _size(tactics),
        )
        parts |= {"weights": parts["weights"] - weights, "vision": weights + int(slack * _tower(work, tactics))}
    if work.processes > 1:
        parts = _spread(parts, work, device)
    runtime = _runtime(work.network, device) + (COMPILER if tactics.compile and device.name in ("cpu", "mps") else 0)
    if device.name == "mlx":
        runtime += min(sum(parts.values()) // 9, METAL_CACHE)
    return parts | {"runtime": runtime}


def inference_bytes(network: Network, device: Device, precision: str) -> int:
    size = 4 if precision == "float32" else 2
    head = network.shape.vocab_size * network.shape.width
    return frozen_bytes(network.tensors.values(), size) + 4 * head + _runtime(network, device)


def holds_scores(work: Work, device: Device) -> bool:
    """Whether the framework's own attention keeps the whole score matrix for the backward pass."""
    return device.name in ("mlx:cpu", "mps") or (
        device.name == "mlx" and work.network.shape.head_dim not in FUSED_ON_METAL
    )


def goes_by_blocks(work: Work, device: Device, tactics: Tactics) -> bool:
    s = work.network.shape
    return bool(s.pattern or tactics.blockwise or (s.window and work.seq_len > s.window and device.name != "cpu"))


def _spread(parts: dict[str, int], work: Work, device: Device) -> dict[str, int]:
    network = work.network
    layers = network.shape.layers * sum(work.matrices) / network.parameters  # their share of the model
    if work.shards > 1:
        held = {
            "weights": layers,
            "gradients": 1.0 if network.lora else layers,
            "optimizer": 1.0 if network.lora else layers,
        }
        # The layer being computed and the next are whole, each twice over while it is gathered.
        gathered = int((4 * parts["weights"] + 2 * parts["gradients"]) * layers / network.shape.layers)
        sliced = {name: int(parts[name] * (1 - share + share / work.shards)) for name, share in held.items()}
        return parts | sliced | {"exchange": gathered + (0 if device.kind == "cuda" else FSDP)}
    largest = 4 * max(spec.size for spec in network.trained.values())
    on_host = 3 * largest + 40 * MB + (8 * work.trained if work.local_steps else 0)  # the outer weights and momentum
    return parts | {"exchange": 0 if device.kind == "cuda" else on_host}


def _tower(work: Work, tactics: Tactics) -> int:
    """One group of images in the tower, and those that are read ahead."""
    if not (work.patches and (sizing := work.network.shape.sizing)):
        return 0
    width, inner, depth = work.tower_sides
    patches = max(sizing.unit_patches if sizing.tiled else work.patches[0], tactics.image_patches)
    block = _size(tactics) * (3 * inner + 8 * width) + 24 * width
    kept = (
        (2 * block + 4 * width * depth if tactics.recompute else block * (depth + 1))
        if work.network.tower_learns
        else block
    )
    return patches * kept + 6 * work.patches[0] * 12 * sizing.side**2 // sizing.unit_patches


def _size(tactics: Tactics) -> int:
    return 4 if tactics.precision == "float32" else 2


def _runtime(network: Network, device: Device) -> int:
    tokenizer = 0 if device.kind == "cuda" else 1000 * network.shape.vocab_size
    library = 0 if network.shape.plain_decoder or device.kind == "cuda" else LIBRARY
    return max(RUNTIME[device.backend, device.kind] + library, device.held) + tokenizer


def _kept_by_a_layer(work: Work, device: Device, tactics: Tactics) -> tuple[int, int]:
    """Bytes kept for the backward pass: for each token, and once."""
    s, lora, size = work.network.shape, work.network.lora, _size(tactics)
    queries, keys = s.heads * s.head_dim, s.kv_heads * s.head_dim
    # The two norms' inputs; then queries, keys, values and attention's output; then the gate and what it gates.
    values = 2 * (queries + keys) + 2 * s.mlp_width + (queries + keys if s.qk_norm else 0)
    # A linear map keeps its input only if something in it is trained.
    inputs = {("q_proj", "k_proj", "v_proj"): s.width, ("gate_proj", "up_proj"): s.width, ("down_proj",): s.mlp_width}
    values += sum(width for names, width in inputs.items() if not lora or work.adapted.keys() & names)
    if s.foreign:  # written with plain operations, each of which keeps its input
        values = (
            sum(inputs + (3 * outputs) // 2 for outputs, inputs, _ in work.network.projections.values())
            + 8 * s.width // size
        )
    if device.backend == "mlx":  # it differentiates SwiGLU as three operations
        values += 2 * s.mlp_width
    dropped = (size + 1) * sum(work.adapted.values()) if lora and lora.dropout else 0
    low_rank = size * lora.rank * len(work.adapted) if lora else 0
    cast = size == 2 and not lora and not (work.optimizer.compensated and tactics.precision == "bfloat16")
    return 8 * s.width + size * values + dropped + low_rank, 2 * sum(work.matrices) if cast else 0


def _backward_scratch(work: Work, device: Device, tactics: Tactics) -> int:
    s, size = work.network.shape, _size(tactics)
    per_token = 3 * size * s.mlp_width + 16 * s.width
    matrix = max(work.matrices) * (8 if not work.network.lora else 6 + size if work.network.packed else 0)
    return tactics.micro_batch * work.seq_len * per_token + matrix


def _attention(work: Work, device: Device, tactics: Tactics, kept: int) -> int:
    s, length = work.network.shape, work.seq_len
    scores = tactics.micro_batch * s.heads * length * length * _size(tactics)
    if goes_by_blocks(work, device, tactics) and device.kind != "cuda":
        tile = (
            tactics.micro_batch
            * s.heads
            * min(tactics.attention_block, length)
            * min(length, (s.window or length) + 2 * tactics.attention_block)
            * 4
        )
        return tile * (6 if s.attention.score else 4) + 16 * tactics.micro_batch * length * s.heads * s.head_dim
    if s.foreign and s.foreign.facts["eager"]:
        return 2 * scores * (kept + 2)
    if device.name == "mlx" and s.head_dim in FUSED_ON_METAL:
        return 3 * scores * min(length, 1024) // length  # one block of keys at a time
    if holds_scores(work, device):
        return scores * (kept + 2) + length * length  # every layer keeps its scores
    return tactics.micro_batch * s.heads * length * 4 * kept  # a fused kernel keeps one sum for each row


def _loss(work: Work, device: Device, tactics: Tactics) -> int:
    s, network, size = work.network.shape, work.network, _size(tactics)
    logits = min(tactics.loss_chunk, tactics.micro_batch * work.seq_len) * s.vocab_size
    head = s.vocab_size * s.width
    copy = size * head if network.head in network.packed or (size == 2 and not network.lora) else 0
    if s.foreign and not network.lora:  # its embedding's gradient is made whole before it is added
        copy += 4 * head
    if device.backend == "mlx":
        return logits * (size + 4) + copy + (0 if network.lora else (4 + size) * head)
    return logits * (size + 4 + (0 if device.kind == "cpu" or tactics.compile else size)) + copy


def _update_scratch(work: Work, device: Device) -> int:
    """Temporaries of the update, or of loading one tensor. No activations exist at either time."""
    largest = work.network.shape.vocab_size * work.network.shape.width
    if device.backend == "mlx":
        return 4 * largest * (1 if work.network.lora else 4)
    whole = {"muon": 28, "shampoo": 80}.get(work.optimizer.name, 0) * max(work.matrices)
    return max(whole, 0 if device.kind == "cuda" else 4 * largest)
