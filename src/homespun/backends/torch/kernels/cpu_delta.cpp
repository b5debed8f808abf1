// A gated delta layer between its projections, for CPUs: the convolution, the rule by chunks, and the gated norm.
//
// plain_delta.py states the rule. Here a thread takes one key head of one sequence through all of it, while that is in
// the cache. The backward pass computes the forward pass again, so nothing but the inputs is kept between the two.
// cpu_delta.py calls `gated_delta`.

#include "cpu_tiles.h"

namespace {

constexpr int CHUNK = 32;             // tokens (tuned). A multiple of 8 and of LANES
constexpr int ROWS_AHEAD = 4;         // of a prefetch
constexpr float L2_EPS = 1e-6f;       // in the norm of queries and keys
constexpr float NEGLIGIBLE = 1e-18f;  // a smaller decay becomes 0, as subnormal numbers would slow every later product

// The tensors have the shapes of DeltaInputs. Only qkv, gate, out and their gradients may be bfloat16.
struct DeltaProblem {
    void *qkv, *gate;
    float *log_decay, *beta, *conv_weight, *norm_weight;
    void *grad_qkv, *grad_gate;
    float *grad_log_decay, *grad_beta;
    float* grad_conv_weight;  // (sequences, qkv_width, taps)
    float* grad_norm_weight;  // (sequences, value_heads, value_dim)
    void *out, *grad_out;
    const int32_t* starts;  // of each sequence, then the end of the last
    int32_t sequences, key_heads, value_heads, key_dim, value_dim, taps, bfloat, threads;
    float norm_eps;
};

// ---- Rows, whose length is a multiple of LANES

inline int padded(int dim) { return round_up(dim, std::max(LANES, 8)); }

inline Floats silu_slope(Floats x, Floats sigmoid) { return sigmoid * (1.f + x * (1.f - sigmoid)); }

inline float dot(float* a, float* b, int count) {
    Floats sums = {};
    for (int d = 0; d < count; d += LANES) sums += vector_at(a + d) * vector_at(b + d);
    float sum = 0;
    for (int i = 0; i < LANES; i++) sum += sums[i];
    return sum;
}

inline void scale(float* to, float factor, float* from, int count) {
    for (int d = 0; d < count; d += LANES) vector_at(to + d) = factor * vector_at(from + d);
}

inline void add_scaled(float* to, float factor, float* from, int count) {
    for (int d = 0; d < count; d += LANES) vector_at(to + d) += factor * vector_at(from + d);
}

// For multiples of 4 rows and columns, by blocks of 4 x 4 in registers.
void transpose(float* to, const float* from, int rows, int columns) {
    typedef float Four __attribute__((vector_size(16), aligned(4), may_alias));
    for (int band = 0; band < rows; band += 16)  // so that each cache line of `to` is written whole
        for (int j = 0; j < columns; j += 4)
            for (int i = band; i < std::min(band + 16, rows); i += 4) {
                Four x[4];
                for (int n = 0; n < 4; n++) x[n] = *reinterpret_cast<const Four*>(from + (i + n) * columns + j);
                for (int n = 0; n < 4; n++)
                    *reinterpret_cast<Four*>(to + (j + n) * rows + i) = Four{x[0][n], x[1][n], x[2][n], x[3][n]};
            }
}

// A head's rows lie too far apart in its tensor for the processor to see them coming.
template <typename T>
inline void prefetch(const T* row, int count) {
    for (int d = 0; d < count; d += 64 / sizeof(T)) __builtin_prefetch(row + d);
}

// ---- The convolution

// One head's queries, keys or values in one sequence. Rows and columns beyond the real ones are zeros.
template <typename T>
struct Convolved {
    const DeltaProblem& p;
    int sequence, length, channel, real_dim, dim, qkv_width;
    Buffer weights;  // [taps][dim]
    Buffer inputs;   // [taps - 1 + length][dim]
    Buffer rows;     // [length][dim], after the SiLU
    Buffer grad;     // by `rows`
    std::vector<float> inverse_norms;

    Convolved(const DeltaProblem& p, int sequence, int channel, int real_dim)
        : p(p),
          sequence(sequence),
          length(p.starts[sequence + 1] - p.starts[sequence]),
          channel(channel),
          real_dim(real_dim),
          dim(padded(real_dim)),
          qkv_width(2 * p.key_heads * p.key_dim + p.value_heads * p.value_dim),
          weights(p.taps * dim),
          inputs((p.taps - 1 + length) * dim),
          rows(round_up(length, CHUNK) * dim),
          grad(p.grad_out ? rows.size() : 0) {
        for (int tap = 0; tap < p.taps; tap++)
            for (int d = 0; d < real_dim; d++) weights[tap * dim + d] = p.conv_weight[(channel + d) * p.taps + tap];
        for (int t = 0; t < length; t++) {
            prefetch(row(p.qkv, std::min(t + ROWS_AHEAD, length - 1)), real_dim);
            T* from = row(p.qkv, t);
            float* to = &inputs[(p.taps - 1 + t) * dim];
            for (int d = 0; d < real_dim; d++) to[d] = to_float(from[d]);
            for (int d = 0; d < dim; d += LANES) {
                Floats x = before_silu(t, d);
                vector_at(&rows[t * dim + d]) = x * sigmoid(x);
            }
        }
    }

    T* row(void* tensor, int t) {
        return static_cast<T*>(tensor) + int64_t(p.starts[sequence] + t) * qkv_width + channel;
    }

    Floats before_silu(int t, int d) {
        Floats sum = {};
        for (int tap = 0; tap < p.taps; tap++)
            sum += vector_at(&weights[tap * dim + d]) * vector_at(&inputs[(t + tap) * dim + d]);
        return sum;
    }

    // Give each row this L2 norm.
    void normalize(float norm) {
        for (int t = 0; t < length; t++) {
            float* x = &rows[t * dim];
            inverse_norms.push_back(1 / std::sqrt(dot(x, x, dim) + L2_EPS));
            scale(x, norm * inverse_norms[t], x, dim);
        }
    }

    // Scaling a row does not change the result, so its gradient loses the component along it.
    void normalize_backward(float norm) {
        for (int t = 0; t < length; t++) {
            float *x = &rows[t * dim], *g = &grad[t * dim];
            add_scaled(g, -dot(g, x, dim) / (norm * norm), x, dim);
            scale(g, norm * inverse_norms[t], g, dim);
        }
    }

    void backward() {
        Buffer grad_weights(weights.size()), grad_input(dim);
        for (int t = length - 1; t >= 0; t--) {
            prefetch(row(p.grad_qkv, std::max(t - ROWS_AHEAD, 0)), real_dim);
            for (int d = 0; d < dim; d += LANES) {
                Floats x = before_silu(t, d);
                Floats g = vector_at(&grad[t * dim + d]) *= silu_slope(x, sigmoid(x));
                for (int tap = 0; tap < p.taps; tap++)
                    vector_at(&grad_weights[tap * dim + d]) += g * vector_at(&inputs[(t + tap) * dim + d]);
                Floats sum = {};
                for (int later = t, tap = p.taps - 1; later < length && tap >= 0; later++, tap--)
                    sum += vector_at(&weights[tap * dim + d]) * vector_at(&grad[later * dim + d]);
                vector_at(&grad_input[d]) = sum;
            }
            T* to = row(p.grad_qkv, t);
            for (int d = 0; d < real_dim; d++) store(to[d], grad_input[d]);
        }
        float* to = p.grad_conv_weight + (int64_t(sequence) * qkv_width + channel) * p.taps;
        for (int d = 0; d < real_dim; d++)
            for (int tap = 0; tap < p.taps; tap++) to[d * p.taps + tap] = grad_weights[tap * dim + d];
    }
};

// ---- The rule

// What the forward pass finds in one chunk. With S the state at its start, and i and j its tokens:
//
//   errors[i]  = v[i] - from_start[i] * k[i] @ S - sum over j < i of key_scores[i][j] * written[j]
//   written[i] = beta[i] * errors[i]
//   out[i]     = from_start[i] * q[i] @ S + sum over j <= i of scores[i][j] * written[j]
//   next S     = from_start[last] * S + sum over j of to_end[j] * outer(k[j], written[j])
struct Chunk {
    int first = 0, count = 0;
    int rows = 0;  // `count`, rounded up for the matrix products
    float beta[CHUNK], from_start[CHUNK];
    alignas(64) float decay[CHUNK][CHUNK];       // what is left at token i of token j's write
    alignas(64) float scores[CHUNK][CHUNK];      // q[i] . k[j] * decay[i][j]
    alignas(64) float key_scores[CHUNK][CHUNK];  // k[i] . k[j] * decay[i][j]
    Buffer state;                                // S, as [key_dim][value_dim]
    Buffer errors, written, out;                 // [CHUNK][value_dim]

    Chunk(int key_dim, int value_dim)
        : state(key_dim * value_dim), errors(CHUNK * value_dim), written(errors.size()), out(errors.size()) {}

    float* to_end() { return decay[count - 1]; }
};

// One value head of one sequence.
template <typename T>
struct ValueHead {
    const DeltaProblem& p;
    Convolved<T>&q, &k;
    Convolved<T> v;
    int sequence, head, key_dim, value_dim;
    Buffer norm_weight, gate;  // [value_dim]
    Buffer key_rows;           // scratch, as large as a chunk's keys

    ValueHead(const DeltaProblem& p, int sequence, int head, Convolved<T>& q, Convolved<T>& k)
        : p(p),
          q(q),
          k(k),
          v(p, sequence, 2 * p.key_heads * p.key_dim + head * p.value_dim, p.value_dim),
          sequence(sequence),
          head(head),
          key_dim(k.dim),
          value_dim(v.dim),
          norm_weight(value_dim),
          gate(value_dim),
          key_rows(CHUNK * key_dim) {
        std::copy_n(p.norm_weight, p.value_dim, norm_weight.data());
    }

    // Token t's place in a tensor of (tokens, value_heads), and its row in one of (tokens, value_heads, value_dim).
    int64_t index(int t) { return int64_t(p.starts[sequence] + t) * p.value_heads + head; }
    T* row(void* tensor, int t) { return static_cast<T*>(tensor) + index(t) * p.value_dim; }

    void load(float* to, void* tensor, int t) {
        prefetch(row(tensor, std::min(t + ROWS_AHEAD, v.length - 1)), p.value_dim);
        T* from = row(tensor, t);
        for (int d = 0; d < p.value_dim; d++) to[d] = to_float(from[d]);
    }

    void save(void* tensor, int t, float* from) {
        prefetch(row(tensor, std::min(t + ROWS_AHEAD, v.length - 1)), p.value_dim);
        T* to = row(tensor, t);
        for (int d = 0; d < p.value_dim; d++) store(to[d], from[d]);
    }

    float inverse_rms(float* x) { return 1 / std::sqrt(dot(x, x, value_dim) / p.value_dim + p.norm_eps); }

    // Fill `key_rows` with a chunk's queries or keys, each times its factor.
    float* scaled_rows(float* rows, const float* factors, int count, float sign = 1) {
        for (int i = 0; i < count; i++) scale(&key_rows[i * key_dim], sign * factors[i], rows + i * key_dim, key_dim);
        return key_rows.data();
    }

    // The decays are products, and never quotients or differences of logarithms, which strong decay would spoil.
    void begin_chunk(Chunk& c, int first) {
        c.first = first;
        c.count = std::min(CHUNK, v.length - first);
        c.rows = round_up(c.count, 8);
        std::memset(c.decay, 0, sizeof c.decay);
        auto flushed = [](float x) { return x < NEGLIGIBLE ? 0.f : x; };
        for (int i = 0; i < c.count; i++) {
            float step = flushed(std::exp(p.log_decay[index(first + i)]));
            c.beta[i] = p.beta[index(first + i)];
            c.from_start[i] = flushed(i ? c.from_start[i - 1] * step : step);
            if (i)
                for (int j = 0; j < CHUNK; j++) c.decay[i][j] = flushed(c.decay[i - 1][j] * step);
            c.decay[i][i] = 1;
        }
    }

    // `c.state` is set already. The state after the chunk goes to `next_state`, which may be the same, or null.
    void forward_chunk(Chunk& c, int first, float* next_state) {
        begin_chunk(c, first);
        float *queries = &q.rows[first * key_dim], *keys = &k.rows[first * key_dim];
        float *state = c.state.data(), *errors = c.errors.data(), *written = c.written.data(), *out = c.out.data();

        transpose(key_rows.data(), keys, CHUNK, key_dim);
        matmul<false>(c.scores[0], queries, key_dim, 1, key_rows.data(), c.rows, CHUNK, key_dim);
        matmul<false>(c.key_scores[0], keys, key_dim, 1, key_rows.data(), c.rows, CHUNK, key_dim);
        for (int i = 0; i < c.rows; i++)
            for (int j = 0; j < CHUNK; j++) {
                c.scores[i][j] *= c.decay[i][j];
                c.key_scores[i][j] *= c.decay[i][j];
            }

        std::copy_n(&v.rows[first * value_dim], CHUNK * value_dim, errors);
        std::fill(c.out.begin(), c.out.end(), 0.f);
        if (first) {  // a sequence starts from a state of zeros
            scaled_rows(keys, c.from_start, c.count, -1);
            matmul<true>(errors, key_rows.data(), key_dim, 1, state, c.rows, value_dim, key_dim);
            scaled_rows(queries, c.from_start, c.count);
            matmul<true>(out, key_rows.data(), key_dim, 1, state, c.rows, value_dim, key_dim);
        }
        // Forward substitution, by blocks of 8 rows.
        for (int block = 0; block < c.count; block += 8) {
            float* earlier_blocks = written + block * value_dim;
            matmul<false>(earlier_blocks, c.key_scores[block], CHUNK, 1, written, 8, value_dim, block);
            for (int i = block; i < std::min(block + 8, c.count); i++)
                for (int d = 0; d < value_dim; d += LANES) {
                    Floats sum = vector_at(written + i * value_dim + d);
                    for (int j = block; j < i; j++) sum += c.key_scores[i][j] * vector_at(written + j * value_dim + d);
                    Floats error = vector_at(errors + i * value_dim + d) -= sum;
                    vector_at(written + i * value_dim + d) = c.beta[i] * error;
                }
        }
        matmul<true>(out, c.scores[0], CHUNK, 1, written, c.rows, value_dim, c.count);

        if (next_state) {
            scale(next_state, c.from_start[c.count - 1], state, key_dim * value_dim);
            scaled_rows(keys, c.to_end(), c.count);
            matmul<true>(next_state, key_rows.data(), 1, key_dim, written, key_dim, value_dim, c.count);
        }
    }

    void forward() {
        Chunk c(key_dim, value_dim);
        for (int first = 0; first < v.length; first += CHUNK) {
            forward_chunk(c, first, first + CHUNK < v.length ? c.state.data() : nullptr);
            for (int i = 0; i < c.count; i++) {
                float* x = &c.out[i * value_dim];
                float gain = inverse_rms(x);
                load(gate.data(), p.gate, first + i);
                for (int d = 0; d < value_dim; d += LANES) {
                    Floats z = vector_at(&gate[d]);
                    vector_at(x + d) *= gain * vector_at(&norm_weight[d]) * z * sigmoid(z);
                }
                save(p.out, first + i, x);
            }
        }
    }

    // The gradient by the rule's output replaces `c.out`.
    void gated_norm_backward(Chunk& c, float* grad_weight) {
        Buffer grad(value_dim);
        for (int i = 0; i < c.count; i++) {
            float* x = &c.out[i * value_dim];
            float gain = inverse_rms(x);
            load(gate.data(), p.gate, c.first + i);
            load(grad.data(), p.grad_out, c.first + i);
            for (int d = 0; d < value_dim; d += LANES) {
                Floats normed = vector_at(x + d) *= gain;
                Floats z = vector_at(&gate[d]), s = sigmoid(z), g = vector_at(&grad[d]);
                Floats weight = vector_at(&norm_weight[d]);
                vector_at(&gate[d]) = g * normed * weight * silu_slope(z, s);
                vector_at(grad_weight + d) += g * normed * z * s;
                vector_at(&grad[d]) = g * weight * z * s;
            }
            save(p.grad_gate, c.first + i, gate.data());
            float along_x = dot(grad.data(), x, value_dim) / p.value_dim;
            add_scaled(grad.data(), -along_x, x, value_dim);
            scale(x, gain, grad.data(), value_dim);
        }
    }

    // Add `sign * factors[i] * left[i] @ transposed` to a chunk's rows of x's gradient. `transposed` is a state or a
    // state's gradient. Each row's gradient by the logarithm of its factor is added to `grad_logs`.
    void add_through_state(Chunk& c, Convolved<T>& x, float* left, float* transposed, const float* factors, float sign,
                           float* grad_logs) {
        matmul<false>(key_rows.data(), left, value_dim, 1, transposed, c.rows, key_dim, value_dim);
        for (int i = 0; i < c.count; i++) {
            int offset = (c.first + i) * key_dim;
            add_scaled(&x.grad[offset], sign * factors[i], &key_rows[i * key_dim], key_dim);
            grad_logs[i] += sign * factors[i] * dot(&x.rows[offset], &key_rows[i * key_dim], key_dim);
        }
    }

    // `grad_state` comes as the gradient by the state after the chunk, and leaves as that by the state before it.
    void backward_chunk(Chunk& c, float* grad_state, float* transposed) {
        bool is_last = c.first + CHUNK >= v.length;
        float *queries = &q.rows[c.first * key_dim], *keys = &k.rows[c.first * key_dim];
        float *grad_queries = &q.grad[c.first * key_dim], *grad_keys = &k.grad[c.first * key_dim];
        float *grad_out = c.out.data(), *written = c.written.data();
        float* grad_errors = &v.grad[c.first * value_dim];  // the values' gradient is the errors'
        float grad_from_start[CHUNK] = {}, grad_to_end[CHUNK] = {};  // by their logarithms

        // It starts as the gradient by `written`, and back substitution by blocks turns it into that by `errors`.
        matmul<false>(grad_errors, c.scores[0], 1, CHUNK, grad_out, c.rows, value_dim, c.count);
        if (!is_last) {
            scaled_rows(keys, c.to_end(), c.count);
            matmul<true>(grad_errors, key_rows.data(), key_dim, 1, grad_state, c.rows, value_dim, key_dim);
        }
        for (int block = c.rows - 8; block >= 0; block -= 8) {
            int end = std::min(block + 8, c.count);
            float* later_blocks = transposed;
            matmul<false>(later_blocks, c.key_scores[0] + end * CHUNK + block, 1, CHUNK, grad_errors + end * value_dim,
                          8, value_dim, c.count - end);
            for (int j = end - 1; j >= block; j--) {
                float* grad = grad_errors + j * value_dim;
                for (int d = 0; d < value_dim; d += LANES) {
                    Floats sum = vector_at(later_blocks + (j - block) * value_dim + d);
                    for (int i = j + 1; i < end; i++)
                        sum += c.key_scores[i][j] * vector_at(grad_errors + i * value_dim + d);
                    vector_at(grad + d) -= sum;
                }
                p.grad_beta[index(c.first + j)] = dot(grad, &c.errors[j * value_dim], value_dim);
                scale(grad, c.beta[j], grad, value_dim);
            }
        }

        // Through the scores, to the queries' and keys' products and to the logarithms of `decay`.
        alignas(64) float grad_qk[CHUNK][CHUNK], grad_kk[CHUNK][CHUNK], grad_decay[CHUNK][CHUNK];
        transpose(transposed, written, CHUNK, value_dim);
        matmul<false>(grad_qk[0], grad_out, value_dim, 1, transposed, c.rows, CHUNK, value_dim);
        matmul<false>(grad_kk[0], grad_errors, value_dim, 1, transposed, c.rows, CHUNK, value_dim);
        for (int i = 0; i < c.rows; i++) {
            grad_kk[i][i] = 0;  // a token's error does not depend on its own write
            for (int j = 0; j < CHUNK; j++) {
                grad_decay[i][j] = grad_qk[i][j] * c.scores[i][j] - grad_kk[i][j] * c.key_scores[i][j];
                grad_qk[i][j] *= c.decay[i][j];
                grad_kk[i][j] *= -c.decay[i][j];
            }
            for (int j = 0; j < i; j++) grad_kk[j][i] = grad_kk[i][j];  // both factors are keys
        }
        matmul<true>(grad_queries, grad_qk[0], CHUNK, 1, keys, c.rows, key_dim, c.count);
        matmul<true>(grad_keys, grad_qk[0], 1, CHUNK, queries, c.rows, key_dim, c.count);
        matmul<true>(grad_keys, grad_kk[0], CHUNK, 1, keys, c.rows, key_dim, c.count);

        // Through the states after the chunk and before it.
        if (!is_last) {
            transpose(transposed, grad_state, key_dim, value_dim);
            add_through_state(c, k, written, transposed, c.to_end(), 1, grad_to_end);
        }
        if (c.first) {
            transpose(transposed, c.state.data(), key_dim, value_dim);
            add_through_state(c, q, grad_out, transposed, c.from_start, 1, grad_from_start);
            add_through_state(c, k, grad_errors, transposed, c.from_start, -1, grad_from_start);
            scale(grad_state, c.from_start[c.count - 1], grad_state, key_dim * value_dim);
            grad_from_start[c.count - 1] += dot(grad_state, c.state.data(), key_dim * value_dim);
            scaled_rows(queries, c.from_start, c.count);
            matmul<true>(grad_state, key_rows.data(), 1, key_dim, grad_out, key_dim, value_dim, c.count);
            scaled_rows(keys, c.from_start, c.count, -1);
            matmul<true>(grad_state, key_rows.data(), 1, key_dim, grad_errors, key_dim, value_dim, c.count);
        }

        // Token t's decay is a factor of every span from some j < t to some i >= t. `spans[j]` sums over those i.
        float* spans = grad_to_end;
        float spans_from_start = 0;
        for (int t = c.count - 1; t >= 0; t--) {
            spans_from_start += grad_from_start[t];
            float sum = spans_from_start;
            for (int j = 0; j < t; j++) sum += spans[j] += grad_decay[t][j];
            p.grad_log_decay[index(c.first + t)] = sum;
        }
    }

    // The gradients by the queries and the keys are added to those of the other value heads that share them.
    void backward(std::vector<Chunk>& chunks) {
        int count = (v.length + CHUNK - 1) / CHUNK;
        while (int(chunks.size()) < count) chunks.emplace_back(key_dim, value_dim);
        for (int n = 0; n < count; n++)
            forward_chunk(chunks[n], n * CHUNK, n + 1 < count ? chunks[n + 1].state.data() : nullptr);

        Buffer grad_state(key_dim * value_dim), grad_norm_weight(value_dim);
        Buffer transposed(std::max(key_dim, CHUNK) * value_dim);
        for (int n = count - 1; n >= 0; n--) {
            gated_norm_backward(chunks[n], grad_norm_weight.data());
            backward_chunk(chunks[n], grad_state.data(), transposed.data());
        }
        float* to = p.grad_norm_weight + (int64_t(sequence) * p.value_heads + head) * p.value_dim;
        std::copy_n(grad_norm_weight.data(), p.value_dim, to);
        v.backward();
    }
};

template <typename T>
void key_head(const DeltaProblem& p, int sequence, int head, std::vector<Chunk>& chunks) {
    Convolved<T> q(p, sequence, head * p.key_dim, p.key_dim);
    Convolved<T> k(p, sequence, (p.key_heads + head) * p.key_dim, p.key_dim);
    float query_norm = 1 / std::sqrt(float(p.key_dim));
    q.normalize(query_norm);
    k.normalize(1);
    int group = p.value_heads / p.key_heads;
    for (int member = 0; member < group; member++) {
        ValueHead<T> value_head(p, sequence, head * group + member, q, k);
        if (p.grad_out)
            value_head.backward(chunks);
        else
            value_head.forward();
    }
    if (!p.grad_out) return;
    q.normalize_backward(query_norm);
    k.normalize_backward(1);
    q.backward();
    k.backward();
}

}  // namespace

// The forward pass, or with grad_out the backward pass.
extern "C" void gated_delta(const DeltaProblem* p) {
#pragma omp parallel num_threads(p->threads)
    {
        std::vector<Chunk> chunks;  // reused from head to head. The first one's state stays zero
#pragma omp for schedule(dynamic)
        for (int item = 0; item < p->sequences * p->key_heads; item++) {
            auto compute = p->bfloat ? key_head<BFloat> : key_head<float>;
            compute(*p, item / p->key_heads, item % p->key_heads, chunks);
        }
    }
}
