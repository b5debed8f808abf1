"""The terms of the memory estimate that are the same on every back end. Each back end's costs.py puts them together.

Every function returns bytes. A term counts the tensors that an engine holds, and `benchmarks/memory.py` checks the sum
against real runs. `itemsize` is the size of the type that matmuls use. The residual stream is always float32.
"""

from collections.abc import Callable
from functools import partial

from homespun.backends import layer_values
from homespun.backends.engine import ExecutionConfig
from homespun.backends.layer_shape import LayerShape, largest, total
from homespun.backends.workload import FLOAT32, HALF, Workload, itemsize_of
from homespun.hardware.devices import Device
from homespun.model.spec import ModelSpec

MB = 10**6
# These three are round figures, tuned so that the estimate matches real processes.
MODEL_LIBRARY = 150 * MB  # transformers or mlx-lm, once imported
TOKENIZER_BYTES_PER_TOKEN = 1000
TRANSPORT = 40 * MB  # the library that connects processes, and its buffers

GPU_SLACK = 1.1  # an allowance for the gaps that a GPU's allocator leaves between short-lived tensors
IMAGES_IN_MEMORY = 6  # the four that ImageLoader prepares ahead, and two for the one in use and its copy


def host_runtime(framework: int, model_spec: ModelSpec, device: Device) -> int:
    """What the process holds besides its tensors, on a device whose budget is the machine's own memory."""
    library = 0 if model_spec.config.is_native_text_model else MODEL_LIBRARY
    tokenizer = TOKENIZER_BYTES_PER_TOKEN * model_spec.config.vocab_size
    # A calling program that holds more than this has probably imported the same libraries.
    return max(framework + library, device.held) + tokenizer


def host_exchange_buffers(workload: Workload) -> int:
    """For summing gradients across processes in the machine's own memory."""
    largest_gradient = FLOAT32 * max(spec.size for spec in workload.model_spec.trained.values())
    # A tensor that is being summed exists as it is sent, as it is received, and as the result.
    buffers = 3 * largest_gradient + TRANSPORT
    if workload.local_steps:  # DiLoCo's outer weights and their momentum
        buffers += 2 * FLOAT32 * workload.trained_parameters
    return buffers


def largest_tensor(workload: Workload, execution: ExecutionConfig) -> int:
    """One more copy of the embedding or the head, which it takes to load either, and to dequantize the head.

    Streamed tables are never whole, and then it is a copy of a layer's largest matrix.
    """
    return FLOAT32 * (workload.largest_matrix if execution.offload.tables else workload.head_weights)


# Activations.


def micro_batch_tokens(workload: Workload, execution: ExecutionConfig) -> int:
    return execution.micro_batch * workload.seq_len


def tile_tokens(workload: Workload, execution: ExecutionConfig) -> int:
    """How many a layer's MLP takes at once."""
    tokens = micro_batch_tokens(workload, execution)
    return min(execution.mlp_tile or tokens, tokens)


def held_at_peak(workload: Workload, execution: ExecutionConfig, kept: Callable[[LayerShape], float]) -> int:
    """The sum of `kept` over the layers that hold their activations at once.

    By the time that a checkpointed layer is recomputed, the layers after it have been freed. So it is alone.
    """
    checkpointed = workload.backward_layers[: execution.recompute]
    others = workload.backward_layers[execution.recompute :]
    return int(max(total(others, kept), largest(checkpointed, kept)))


def residual_stream(workload: Workload, execution: ExecutionConfig) -> int:
    """One tensor of (tokens, width), such as a layer's input."""
    return micro_batch_tokens(workload, execution) * workload.model_spec.config.width * FLOAT32


def across_layers(workload: Workload, execution: ExecutionConfig) -> int:
    """What layers get beside the residual stream, which is held whether or not they are checkpointed."""
    config = workload.model_spec.config
    itemsize = itemsize_of(execution.precision)
    sources = {attention.kv_source for attention in config.attentions if attention.kv_source is not None}
    per_token = sum(4 * itemsize * workload.layers[index].kv_width for index in sources)  # with their gradients
    if config.per_layer_embedding:
        per_value = FLOAT32 + itemsize  # the table's rows, and the finished inputs
        if workload.model_spec.lora is None:  # their projection, and the gradient as the layers give it
            per_value += 2 * itemsize
        per_token += per_value * config.num_layers * config.per_layer_embedding.width
    return micro_batch_tokens(workload, execution) * per_token


def activations(
    workload: Workload,
    execution: ExecutionConfig,
    loss_bytes: int,
    own_scratch: Callable[[LayerShape], float] = lambda layer: 0,
) -> int:
    """What the forward pass keeps for the backward pass, and what the backward pass needs beyond `loss_bytes`.

    `own_scratch` is what a layer's backward pass needs on this back end alone.
    """
    kept = held_at_peak(workload, execution, partial(kept_by_layer, workload, execution))
    # A checkpointed layer keeps only its input. Three more are the final norm's input, its output and the gradient.
    kept += (execution.recompute + 3) * residual_stream(workload, execution)
    kept += across_layers(workload, execution)
    scratch = largest(
        workload.backward_layers, lambda layer: backward_scratch(workload, execution, layer) + own_scratch(layer)
    )
    # The loss is over before the first layer's backward pass begins, so the two use the same memory in turn.
    return kept + max(int(scratch) - loss_bytes, 0)


def kept_by_layer(workload: Workload, execution: ExecutionConfig, layer: LayerShape) -> int:
    """What a layer that is not checkpointed keeps of one micro-batch."""
    tokens = micro_batch_tokens(workload, execution)
    if not execution.mlp_tile:
        return tokens * _kept_per_token(workload, execution, layer) + _cast_weights(execution, layer)
    tiles_cast = _cast_weights(execution, layer.second_half)
    return tokens * _kept_before_tiles(execution, layer) + _cast_weights(execution, layer) - tiles_cast


def backward_scratch(workload: Workload, execution: ExecutionConfig, layer: LayerShape) -> int:
    """The temporaries of one layer's backward pass. With tiles, they include all that one tile keeps."""
    itemsize = itemsize_of(execution.precision)
    tokens = micro_batch_tokens(workload, execution)
    matrix = _matrix_scratch(workload, execution, layer)
    per_token = layer_values.scratch_per_token(layer, itemsize)
    if not execution.mlp_tile:
        return tokens * per_token + matrix
    per_token += _kept_per_token(workload, execution, layer) - _kept_before_tiles(execution, layer)
    in_tile = tile_tokens(workload, execution) * per_token + _cast_weights(execution, layer.second_half)
    gathered = tokens * itemsize * layer.mixed_width  # the gradient of the mixer's output
    return max(in_tile + gathered, tokens * layer_values.mixer_scratch_per_token(layer, itemsize)) + matrix


def _kept_before_tiles(execution: ExecutionConfig, layer: LayerShape) -> int:
    """For each token, with the input of the mixer's norm."""
    itemsize = itemsize_of(execution.precision)
    by_adapters = _kept_by_adapters(layer, itemsize) - _kept_by_adapters(layer.second_half, itemsize)
    return FLOAT32 * layer.width + layer_values.kept_before_tiles(layer, itemsize) + by_adapters


def _kept_per_token(workload: Workload, execution: ExecutionConfig, layer: LayerShape) -> int:
    itemsize = itemsize_of(execution.precision)
    kept = 2 * FLOAT32 * layer.width  # the inputs of the two norms
    if workload.model_spec.config.library:
        kept += itemsize * _library_layer_values(layer)
        kept += 2 * FLOAT32 * layer.width  # its norms also keep their input once it is normalized
    else:
        kept += layer_values.kept_per_token(layer, itemsize)
    return kept + _kept_by_adapters(layer, itemsize)


def _kept_by_adapters(layer: LayerShape, itemsize: int) -> int:
    kept = itemsize * layer.rank * len(layer.adapter_inputs)  # each adapter's low-rank product
    if layer.dropout:
        kept += (itemsize + 1) * sum(layer.adapter_inputs.values())  # its input after dropout, and a boolean mask
    return kept


def _library_layer_values(layer: LayerShape) -> int:
    """A library writes its layers with plain operations, each of which keeps its input.

    As an estimate, each linear map leaves its input and one and a half tensors of its output's size.
    """
    return sum(linear.inputs + 3 * linear.outputs // 2 for linear in layer.projections.values())


def _cast_weights(execution: ExecutionConfig, layer: LayerShape) -> int:
    """Trained float32 weights are cast to 16 bits for their matmuls, and one layer's backward pass needs the copies."""
    if not layer.trains_weights or execution.precision in ("float32", layer.storage):
        return 0
    return HALF * layer.weights


def _matrix_scratch(workload: Workload, execution: ExecutionConfig, layer: LayerShape) -> int:
    itemsize = itemsize_of(execution.precision)
    if layer.trains_weights:
        per_weight = 2 * FLOAT32  # a matrix's gradient before it is accumulated, with room for one copy of it
    elif workload.model_spec.quantized:
        per_weight = 2 + FLOAT32 + itemsize  # dequantizing makes two bytes of codes, the values and their cast
    else:
        per_weight = 0
    return layer.largest_matrix * per_weight


# Attention.


def score_matrix(workload: Workload, execution: ExecutionConfig, layer: LayerShape) -> int:
    """Its attention scores: (rows, heads, seq_len, seq_len)."""
    return execution.micro_batch * layer.heads * workload.seq_len**2 * itemsize_of(execution.precision)


def unfused_attention(workload: Workload, execution: ExecutionConfig) -> int:
    """Every layer keeps its scores, and the backward pass makes two more such matrices. All share a boolean mask."""
    return _score_matrices(workload, execution) + workload.seq_len**2


def eager_library_attention(workload: Workload, execution: ExecutionConfig) -> int:
    """As `unfused_attention`, but the plain operations keep the scores both before and after the softmax."""
    return 2 * _score_matrices(workload, execution)


def _score_matrices(workload: Workload, execution: ExecutionConfig) -> int:
    scores = partial(score_matrix, workload, execution)
    return held_at_peak(workload, execution, scores) + 2 * int(largest(workload.layers, scores))


def repeated_prefixes(workload: Workload, execution: ExecutionConfig) -> int:
    """Where prefixes are shared, one mixer at a time has the whole sequences' inputs, outputs and their gradients."""
    if workload.most_sharing == 1:
        return 0
    values = largest(workload.layers, lambda layer: 2 * layer.mixer_values)
    tokens = workload.most_sharing * micro_batch_tokens(workload, execution)
    return int(tokens * values * itemsize_of(execution.precision))


def blockwise_attention(workload: Workload, execution: ExecutionConfig) -> int:
    """No scores are kept, so only one block of queries has any at a time."""
    return int(largest(workload.layers, partial(_blockwise_scratch, workload, execution)))


def _blockwise_scratch(workload: Workload, execution: ExecutionConfig, layer: LayerShape) -> int:
    attention = layer.config.attention
    if attention is None:
        return 0
    pattern = workload.model_spec.config.pattern
    queries = min(execution.attention_block, workload.seq_len)
    keys = workload.seq_len
    if attention.window:  # which is rounded out to whole blocks at both ends
        keys = min(keys, attention.window + 2 * execution.attention_block)
    block_scores = execution.micro_batch * layer.heads * queries * keys * FLOAT32
    # The scores, their softmax, and the gradient of each. A score modifier adds its result and that one's gradient.
    copies = 6 if attention.soft_cap or (pattern and pattern.score) else 4
    # The output and the gradients of the queries, keys and values are gathered block by block.
    gathered = 4 * micro_batch_tokens(workload, execution) * layer.query_width * FLOAT32
    return copies * block_scores + gathered


# The loss.


def chunked_loss(workload: Workload, execution: ExecutionConfig) -> int:
    """One chunk's logits as the matmul gives them and in float32, and the copies of the head that go with them."""
    model_spec = workload.model_spec
    itemsize = itemsize_of(execution.precision)
    needed = logits_in_chunk(workload, execution) * (itemsize + FLOAT32)
    is_trained = model_spec.lora is None
    if model_spec.head in model_spec.quantized or (is_trained and itemsize == HALF):
        needed += itemsize * workload.head_weights  # the head, dequantized or cast
    if model_spec.config.library and is_trained:
        needed += FLOAT32 * workload.head_weights  # its embedding's gradient is made whole before it is accumulated
    return needed


def logits_in_chunk(workload: Workload, execution: ExecutionConfig) -> int:
    """A count of values, not of bytes."""
    positions = min(execution.loss_chunk, micro_batch_tokens(workload, execution))
    return positions * workload.model_spec.config.vocab_size


# Vision.


def vision_tower(workload: Workload, execution: ExecutionConfig) -> int:
    """The activations of one group of images in the tower, and the pixels of the images that are read ahead."""
    image_grid = workload.model_spec.config.image_grid
    if image_grid is None or workload.patches is None:
        return 0
    tower = workload.tower_sizes
    # For one patch in one layer, by a rough count: three tensors inside the MLP and eight of the tower's width, and six
    # more of that width in float32, for the norms and the rotary positions.
    layer = itemsize_of(execution.precision) * (3 * tower.mlp_width + 8 * tower.width) + 6 * FLOAT32 * tower.width
    if not workload.model_spec.tower_learns:
        per_patch = layer
    elif execution.recompute:  # each layer's input, and one layer with its gradients
        per_patch = tower.num_layers * FLOAT32 * tower.width + 2 * layer
    else:  # every layer, and the gradients of one
        per_patch = (tower.num_layers + 1) * layer
    smallest_group = image_grid.unit_patches if image_grid.tiled else workload.patches.largest_image
    patches = max(smallest_group, execution.image_patches)

    largest_pixels = workload.patches.largest_image // image_grid.unit_patches * image_grid.unit_side**2
    images = IMAGES_IN_MEMORY * largest_pixels * 3 * FLOAT32  # red, green and blue
    return patches * per_patch + images
