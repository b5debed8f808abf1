"""Our own kernels for GPUs. gpu.py launches them.

Each takes the tensors that it reads, those that it writes, its scalars, and then its constants. All compute in float32.
Row numbers are 64-bit, since a tensor may hold more than 2**31 elements. No kernel uses atomics, so results repeat.
"""

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)

# Quantized matrices. Eight codes fill BITS bytes, which are loaded as one word.


@triton.jit
def _weights(codes, scales, biases, row, word, mask, COLUMNS: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr):
    """The (rows, words, 8) weights at `row` (rows, 1, 1) and `word` (1, words, 1), or 0 where `mask` is false."""
    index = row * (COLUMNS // 8) + word
    if BITS == 2:
        packed = tl.load(codes.to(tl.pointer_type(tl.int16)) + index, mask, other=0).to(tl.int32)
    elif BITS == 4:
        packed = tl.load(codes.to(tl.pointer_type(tl.int32)) + index, mask, other=0)
    elif BITS == 8:
        packed = tl.load(codes.to(tl.pointer_type(tl.int64)) + index, mask, other=0)
    else:
        packed = tl.zeros(index.shape, tl.int64)
        for byte in tl.static_range(BITS):
            packed |= tl.load(codes + index * BITS + byte, mask, other=0).to(tl.int64) << (8 * byte)
    levels = (packed >> (BITS * tl.arange(0, 8)[None, None, :])).to(tl.int32) & ((1 << BITS) - 1)
    # Converting an integer is slow on a GPU. With the exponent of 2**23 above it, it reads as the float 2**23 + level.
    levels = (levels | 0x4B000000).to(tl.float32, bitcast=True) - 8388608.0

    group = row * (COLUMNS // GROUP) + word // (GROUP // 8)
    scale = tl.load(scales + group, mask, other=0).to(tl.float32)
    bias = tl.load(biases + group, mask, other=0).to(tl.float32)
    return levels * scale + bias


@triton.jit(do_not_specialize=["rows"])
def dequantize(
    codes, scales, biases, out, rows, out_stride,
    COLUMNS: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr, ROWS: tl.constexpr, WORDS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None, None]
    word = tl.program_id(1) * WORDS + tl.arange(0, WORDS)[None, :, None]
    mask = (row < rows) & (word < COLUMNS // 8)
    weights = _weights(codes, scales, biases, row, word, mask, COLUMNS, BITS, GROUP)
    column = 8 * word + tl.arange(0, 8)[None, None, :]
    tl.store(out + row * out_stride + column, weights, mask)


@triton.jit
def quantized_matvec(
    x, codes, scales, biases, out, rows,
    COLUMNS: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr, ROWS: tl.constexpr, WORDS: tl.constexpr,
):  # fmt: skip
    """One token times ROWS rows of the matrix."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None, None]
    sums = tl.zeros((ROWS, WORDS, 1), tl.float32)
    for start in range(0, COLUMNS // 8, WORDS):
        word = start + tl.arange(0, WORDS)[None, :, None]
        in_row = word < COLUMNS // 8
        weights = _weights(codes, scales, biases, row, word, (row < rows) & in_row, COLUMNS, BITS, GROUP)
        inputs = tl.load(x + 8 * word + tl.arange(0, 8)[None, None, :], in_row, other=0).to(tl.float32)
        sums += tl.sum(weights * inputs, 2, keep_dims=True)
    tl.store(out + row, tl.sum(sums, 1, keep_dims=True), row < rows)


@triton.jit(do_not_specialize=["tokens"])
def quantized_matmul(
    x, codes, scales, biases, out, rows, tokens,
    COLUMNS: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr, ROWS: tl.constexpr, WORDS: tl.constexpr,
    TOKENS: tl.constexpr,
):  # fmt: skip
    """At most TOKENS tokens times ROWS rows of the matrix, on tensor cores."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    token = tl.arange(0, TOKENS)[None, :]
    sums = tl.zeros((ROWS, TOKENS), tl.float32)
    for start in range(0, COLUMNS // 8, WORDS):
        word = start + tl.arange(0, WORDS)[None, :, None]
        mask = (row[:, :, None] < rows) & (word < COLUMNS // 8)
        weights = _weights(codes, scales, biases, row[:, :, None], word, mask, COLUMNS, BITS, GROUP)
        column = 8 * start + tl.arange(0, 8 * WORDS)[:, None]
        inputs = tl.load(x + token * COLUMNS + column, (token < tokens) & (column < COLUMNS), other=0)
        if INTERPRETED:  # where `dot` takes bfloat16 for integers
            inputs = inputs.to(tl.float32)
        weights = tl.reshape(weights.to(inputs.dtype), (ROWS, 8 * WORDS))
        sums = tl.dot(weights, inputs, sums, input_precision="ieee")  # float32 is not cut down to TF32
    tl.store(out + token.to(tl.int64) * rows + row, sums, (row < rows) & (token < tokens))


# The loss.


@triton.jit
def _soft_capped(logits, CAP: tl.constexpr):
    logits = logits.to(tl.float32)
    if CAP > 0:
        logits = CAP * (2 * tl.sigmoid(logits * (2 / CAP)) - 1)  # tanh(x) = 2 sigmoid(2x) - 1
    return logits


@triton.jit
def cross_entropy(logits, targets, grad, losses, VOCAB: tl.constexpr, CAP: tl.constexpr, BLOCK: tl.constexpr):
    """One position, in two passes over its logits. `grad` may be `logits` itself."""
    row = tl.program_id(0).to(tl.int64)
    logits += row * VOCAB
    grad += row * VOCAB
    target = tl.load(targets + row)
    target_logit = _soft_capped(tl.load(logits + target, (target >= 0) & (target < VOCAB), other=float("nan")), CAP)

    largest = tl.full((), -3e38, tl.float32)  # finite, so that a block of -inf does not give NaN
    total = tl.zeros((), tl.float32)  # of exp(logit - largest)
    for start in range(0, VOCAB, BLOCK):
        column = start + tl.arange(0, BLOCK)
        block = _soft_capped(tl.load(logits + column, column < VOCAB, other=0), CAP)
        block = tl.where(column < VOCAB, block, float("-inf"))
        new_largest = tl.maximum(largest, tl.max(block, 0))
        total = total * tl.exp(largest - new_largest) + tl.sum(tl.exp(block - new_largest), 0)
        largest = new_largest
    tl.store(losses + row, largest - target_logit + tl.log(total))

    tl.debug_barrier()  # every thread has read the target's logit before one overwrites it
    inverse_total = 1 / total
    for start in range(0, VOCAB, BLOCK):
        column = start + tl.arange(0, BLOCK)
        block = _soft_capped(tl.load(logits + column, column < VOCAB, other=float("-inf")), CAP)
        slope = tl.exp(block - largest) * inverse_total - (column == target).to(tl.float32)
        if CAP > 0:
            tanh = block * (1 / CAP)
            slope *= 1 - tanh * tanh
        tl.store(grad + column, slope, column < VOCAB)


# The operations of a layer, for runs without torch.compile. Their outputs are contiguous unless they take a stride.


@triton.jit
def _row_starts(row, token_stride, head_stride, HEADS: tl.constexpr):
    """Where the rows of a (tokens, HEADS, width) tensor begin."""
    return row // HEADS * token_stride + row % HEADS * head_stride


@triton.jit(do_not_specialize=["rows"])
def rms_norm(
    x, weight, out, rows, token_stride, head_stride, eps,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, BLOCK)[None, :]
    mask = (row < rows) & (column < WIDTH)
    inputs = tl.load(x + _row_starts(row, token_stride, head_stride, HEADS) + column, mask, other=0).to(tl.float32)
    gains = tl.load(weight + column, column < WIDTH, other=0).to(tl.float32)
    inverse_rms = tl.rsqrt(tl.sum(inputs * inputs, 1, keep_dims=True) / WIDTH + eps)
    tl.store(out + row * WIDTH + column, inputs * inverse_rms * gains, mask)


@triton.jit(do_not_specialize=["rows"])
def rms_norm_backward(
    x, weight, grad, grad_x, weight_sums, rows, token_stride, head_stride, eps,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
    STEPS: tl.constexpr, WEIGHT_LEARNS: tl.constexpr,
):  # fmt: skip
    """A program takes STEPS tiles, and writes their share of the weight's gradient to its row of `weight_sums`."""
    program = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, BLOCK)[None, :]
    gains = tl.load(weight + column, column < WIDTH, other=0).to(tl.float32)
    sums = tl.zeros((ROWS, BLOCK), tl.float32)
    for step in range(STEPS):
        row = (program * STEPS + step) * ROWS + tl.arange(0, ROWS)[:, None]
        mask = (row < rows) & (column < WIDTH)
        inputs = tl.load(x + _row_starts(row, token_stride, head_stride, HEADS) + column, mask, other=0).to(tl.float32)
        slopes = tl.load(grad + row * WIDTH + column, mask, other=0).to(tl.float32)
        inverse_rms = tl.rsqrt(tl.sum(inputs * inputs, 1, keep_dims=True) / WIDTH + eps)
        normed = inputs * inverse_rms
        if WEIGHT_LEARNS:
            sums += tl.where(mask, slopes * normed, 0)
        # Scaling x does not change the output, so the gradient loses its component along x.
        slopes *= gains
        along_x = tl.sum(slopes * normed, 1, keep_dims=True) / WIDTH
        tl.store(grad_x + row * WIDTH + column, (slopes - normed * along_x) * inverse_rms, mask)
    if WEIGHT_LEARNS:
        tl.store(weight_sums + program * WIDTH + column, tl.sum(sums, 0, keep_dims=True), column < WIDTH)


@triton.jit(do_not_specialize=["rows"])
def rope(
    x, cos, sin, out, rows, token_stride, head_stride,
    HEADS: tl.constexpr, HALF: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, BACKWARD: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, BLOCK)[None, :]
    mask = (row < rows) & (column < HALF)
    first, second = _halves(x + _row_starts(row, token_stride, head_stride, HEADS) + column, mask, HALF)
    in_table = row // HEADS * 2 * HALF + column
    first_cos, second_cos = _halves(cos + in_table, mask, HALF)
    first_sin, second_sin = _halves(sin + in_table, mask, HALF)
    if BACKWARD:  # the transposed rotation
        first_sin, second_sin = second_sin, first_sin
    out += row * 2 * HALF + column
    tl.store(out, first * first_cos + second * first_sin, mask)
    tl.store(out + HALF, second * second_cos + first * second_sin, mask)


@triton.jit
def _halves(pointers, mask, HALF: tl.constexpr):
    return tl.load(pointers, mask).to(tl.float32), tl.load(pointers + HALF, mask).to(tl.float32)


@triton.jit
def _sigmoid_of(gates, GELU: tl.constexpr):
    """SiLU and GELU's tanh approximation are both `gates * sigmoid(z)`. This gives that sigmoid, and the slope of z."""
    if GELU:
        linear = 1.5957691216057308  # 2 * sqrt(2 / pi)
        cubic = linear * 0.044715 * gates * gates
        sigmoid = tl.sigmoid(gates * (linear + cubic))
        slope = linear + 3 * cubic
    else:
        sigmoid = tl.sigmoid(gates)
        slope = tl.full(gates.shape, 1, tl.float32)
    return sigmoid, slope


@triton.jit
def swiglu(gate, up, out, gate_stride, up_stride, WIDTH: tl.constexpr, BLOCK: tl.constexpr, GELU: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask = column < WIDTH
    gates = tl.load(gate + row * gate_stride + column, mask).to(tl.float32)
    ups = tl.load(up + row * up_stride + column, mask).to(tl.float32)
    sigmoid, _ = _sigmoid_of(gates, GELU)
    tl.store(out + row * WIDTH + column, gates * sigmoid * ups, mask)


@triton.jit
def swiglu_backward(
    gate, up, grad, grad_gate, grad_up, gate_stride, up_stride, out_stride,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, GELU: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask = column < WIDTH
    gates = tl.load(gate + row * gate_stride + column, mask).to(tl.float32)
    ups = tl.load(up + row * up_stride + column, mask).to(tl.float32)
    slopes = tl.load(grad + row * WIDTH + column, mask).to(tl.float32)
    sigmoid, inner_slope = _sigmoid_of(gates, GELU)
    activated = gates * sigmoid
    activation_slope = sigmoid + activated * (1 - sigmoid) * inner_slope
    tl.store(grad_gate + row * out_stride + column, slopes * ups * activation_slope, mask)
    tl.store(grad_up + row * out_stride + column, slopes * activated, mask)


# Experts. The rows are sorted by expert, and `ends` holds the row after each expert's last.


@triton.jit
def _dot(a, b, sums):
    if INTERPRETED:  # where `dot` takes bfloat16 for integers
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, sums, input_precision="ieee")


@triton.jit
def _row_tile(ends, tile, EXPERTS: tl.constexpr, PADDED_EXPERTS: tl.constexpr, ROWS: tl.constexpr):
    """Each expert's rows are cut into tiles. This gives a tile's expert, its first row, and that expert's end."""
    expert = tl.arange(0, PADDED_EXPERTS)
    end = tl.load(ends + expert, expert < EXPERTS, other=0)
    start = tl.load(ends + expert - 1, (expert > 0) & (expert < EXPERTS), other=0)
    tiles = tl.cdiv(end - start, ROWS)
    within = tile - (tl.cumsum(tiles, 0) - tiles)
    owns = (within >= 0) & (within < tiles)  # of none if the tile is spare, and then all three are 0
    first_row = start + within * ROWS
    return tl.sum(tl.where(owns, expert, 0)), tl.sum(tl.where(owns, first_row, 0)), tl.sum(tl.where(owns, end, 0))


@triton.jit
def _block(
    stack, scales, biases, expert, first_output, first_input,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """A (HEIGHT, WIDTH) block of one expert's matrix, with 0 beyond its edges. BITS is 0 if it is not quantized."""
    output = first_output + tl.arange(0, HEIGHT)[:, None]
    row = expert.to(tl.int64) * OUTPUTS + output
    if BITS == 0:
        column = first_input + tl.arange(0, WIDTH)[None, :]
        block = tl.load(stack + row * INPUTS + column, (output < OUTPUTS) & (column < INPUTS), other=0)
    else:
        word = first_input // 8 + tl.arange(0, WIDTH // 8)[None, :, None]
        mask = (output[:, :, None] < OUTPUTS) & (word < INPUTS // 8)
        by_word = _weights(stack, scales, biases, row[:, :, None], word, mask, INPUTS, BITS, GROUP)
        block = tl.reshape(by_word, (HEIGHT, WIDTH))
    return block


@triton.jit
def expert_matmul(
    x, stack, scales, biases, ends, out,
    DEPTH: tl.constexpr, WIDTH: tl.constexpr, TRANSPOSE: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr,
    EXPERTS: tl.constexpr, PADDED_EXPERTS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """A (ROWS, COLUMNS) tile of (rows, DEPTH) times (DEPTH, WIDTH), which is the expert's matrix or its transpose."""
    expert, first_row, end = _row_tile(ends, tl.program_id(1), EXPERTS, PADDED_EXPERTS, ROWS)
    if end == 0:
        return
    row = first_row.to(tl.int64) + tl.arange(0, ROWS)[:, None]
    first = tl.program_id(0) * COLUMNS
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, DEPTH, STEP):
        depth = start + tl.arange(0, STEP)[None, :]
        inputs = tl.load(x + row * DEPTH + depth, (row < end) & (depth < DEPTH), other=0)
        if TRANSPOSE:
            block = _block(stack, scales, biases, expert, first, start, WIDTH, DEPTH, BITS, GROUP, COLUMNS, STEP)
            sums = _dot(inputs, tl.trans(block.to(inputs.dtype)), sums)
        else:
            block = _block(stack, scales, biases, expert, start, first, DEPTH, WIDTH, BITS, GROUP, STEP, COLUMNS)
            sums = _dot(inputs, block.to(inputs.dtype), sums)
    column = first + tl.arange(0, COLUMNS)[None, :]
    tl.store(out + row * WIDTH + column, sums, (row < end) & (column < WIDTH))


@triton.jit
def expert_weight_grad(
    grad, x, ends, total,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """Adds `grad.T @ x`, over one expert's rows, to a (HEIGHT, WIDTH) block of its matrix in `total`."""
    expert = tl.program_id(2)
    start = tl.load(ends + expert - 1, expert > 0, other=0)
    end = tl.load(ends + expert)
    if start == end:
        return
    output = tl.program_id(1) * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    column = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)[None, :]
    sums = tl.zeros((HEIGHT, WIDTH), tl.float32)
    for first_row in range(start, end, STEP):
        row = (first_row + tl.arange(0, STEP)).to(tl.int64)
        grads = tl.load(grad + row[None, :] * OUTPUTS + output, (row[None, :] < end) & (output < OUTPUTS), other=0)
        inputs = tl.load(x + row[:, None] * INPUTS + column, (row[:, None] < end) & (column < INPUTS), other=0)
        sums = _dot(grads, inputs, sums)
    block = total + (expert.to(tl.int64) * OUTPUTS + output) * INPUTS + column
    mask = (output < OUTPUTS) & (column < INPUTS)
    tl.store(block, tl.load(block, mask).to(tl.float32) + sums, mask)


# Attention over a KV cache.


@triton.jit(do_not_specialize=["capacity"])
def decode_attention(
    q, keys, values, slots, counts, out, capacity,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, CAP: tl.constexpr,
    BLOCK: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """One head of one sequence's token. The heads that share keys are neighbours, and find them in the L2 cache.

    Each of the tile's KEYS rows has an online softmax of its own, so the warps need not meet until the end.
    """
    head = tl.program_id(0)
    sequence = head // HEADS
    count = tl.load(counts + sequence)
    row = (tl.load(slots + sequence) * KV_HEADS + head % HEADS // (HEADS // KV_HEADS)) * capacity
    feature = tl.arange(0, BLOCK)[None, :]
    query = tl.load(q + head * DIM + feature, feature < DIM, other=0).to(tl.float32) * DIM**-0.5

    maxima = tl.full((KEYS, 1), -1e30, tl.float32)  # finite, so that a row that sees no key gives no NaN
    totals = tl.zeros((KEYS, 1), tl.float32)
    sums = tl.zeros((KEYS, BLOCK), tl.float32)
    start = 0
    while start < count:
        key = start + tl.arange(0, KEYS)[:, None]
        offsets = (row + key) * DIM + feature
        mask = (key < count) & (feature < DIM)
        k = tl.load(keys + offsets, mask, other=0).to(tl.float32)
        v = tl.load(values + offsets, mask, other=0).to(tl.float32)
        scores = tl.sum(query * k, 1, keep_dims=True)
        if CAP > 0:
            scores = CAP * (2 * tl.sigmoid(scores * (2 / CAP)) - 1)
        scores = tl.where(key < count, scores, -float("inf"))
        new_maxima = tl.maximum(maxima, scores)
        decay = tl.exp(maxima - new_maxima)
        powers = tl.exp(scores - new_maxima)
        maxima = new_maxima
        totals = totals * decay + powers
        sums = sums * decay + powers * v
        start += KEYS

    shares = tl.exp(maxima - tl.max(maxima))
    result = tl.sum(sums * shares, 0, keep_dims=True) / tl.sum(totals * shares)
    tl.store(out + head * DIM + feature, result, feature < DIM)
