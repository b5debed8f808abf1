// Kernels for CPUs. Attention and cross entropy are otherwise half of a small model's step.
//
// All sums are float32, and no sum is shared between threads, so results do not depend on the thread count.
// Softmax works in base 2, where the exponential is cheapest: scores are multiplied by LOG2E first.
// cpu.py calls the functions that are marked extern "C".

#include "cpu_vectors.h"

// ---- Attention

// One step of FlashAttention's online softmax, for a tile of scores [count][QUERIES] and their values [count][dim].
// Each query has a running maximum, a running sum, and a column of `out` [dim][QUERIES] that is not yet divided by the
// sum. The scores are replaced by 2^(score - maximum).
static inline void online_softmax(float* scores, int count, const float* values, int dim, float* maxima, float* sums,
                                  float* out) {
    for (int i = 0; i < QUERIES; i += LANES) {
        Floats maximum = vector_at(maxima + i);
        for (int j = 0; j < count; j++) maximum = vector_max(maximum, vector_at(scores + j * QUERIES + i));
        Floats sum = {};
        for (int j = 0; j < count; j++) {
            Floats& score = vector_at(scores + j * QUERIES + i);
            score = power_of_two(score - maximum);
            sum += score;
        }
        Floats rescale = power_of_two(vector_at(maxima + i) - maximum);
        vector_at(maxima + i) = maximum;
        vector_at(sums + i) = vector_at(sums + i) * rescale + sum;
        for (int d = 0; d < dim; d++) vector_at(out + d * QUERIES + i) *= rescale;
    }
    matmul<true>(out, values, 1, dim, scores, dim, QUERIES, count);
}

struct Problem {
    void *q, *k, *v, *out, *grad_out, *grad_q, *grad_k, *grad_v;  // (tokens, heads, dim); k and v have kv_heads
    float* log_sums;                                              // (heads, tokens), in base 2
    const int32_t* starts;                                        // of each sequence, then the end of the last
    // Both are null unless prefixes are shared. All tensors but grad_k and grad_v then have only the distinct tokens.
    const int32_t* skip;  // for each sequence, how many of its first queries another one computes
    const int64_t* rows;  // for each token, its row in those tensors
    int32_t sequences, heads, kv_heads, dim, window, bfloat, threads;
};

// One head of one sequence. Scores are held as [key][query], so that softmax needs no sum across a vector.
template <typename T>
struct Head {
    const Problem& p;
    int start, length, first_query, head, kv_head;
    int dim;  // p.dim, padded with zeros
    float scale;
    Buffer keys, values;   // [length][dim]
    Buffer query_columns;  // [dim][QUERIES]
    alignas(64) float scores[KEYS * QUERIES];

    Head(const Problem& p, int sequence, int head)
        : p(p),
          start(p.starts[sequence]),
          length(p.starts[sequence + 1] - start),
          first_query(p.skip ? p.skip[sequence] : 0),
          head(head),
          kv_head(head / (p.heads / p.kv_heads)),
          dim(round_up(p.dim, std::max(LANES, 8))),
          scale(1 / std::sqrt(float(p.dim))),
          keys(round_up(length, 8) * dim),
          values(keys.size()),
          query_columns(dim * QUERIES) {
        for (int t = 0; t < length; t++) {
            T* k = kv_row(p.k, t);
            T* v = kv_row(p.v, t);
            for (int d = 0; d < p.dim; d++) {
                keys[t * dim + d] = to_float(k[d]);
                values[t * dim + d] = to_float(v[d]);
            }
        }
    }

    int64_t row_index(int t) { return p.rows ? p.rows[start + t] : start + t; }

    T* row(void* tensor, int t) { return static_cast<T*>(tensor) + (row_index(t) * p.heads + head) * p.dim; }

    T* kv_row(void* tensor, int t) { return static_cast<T*>(tensor) + (row_index(t) * p.kv_heads + kv_head) * p.dim; }

    T* kv_grad_row(void* tensor, int t) {
        return static_cast<T*>(tensor) + (int64_t(start + t) * p.heads + head) * p.dim;
    }

    float& log_sum(int t) { return p.log_sums[int64_t(head) * p.starts[p.sequences] + start + t]; }

    // Copy QUERIES rows from `first` on to to[query * by_query + feature * by_feature]. Those past the end are zero.
    void gather(float* to, int by_query, int by_feature, void* tensor, int first, float gain) {
        for (int i = 0; i < QUERIES; i++) {
            T* from = row(tensor, std::min(first + i, length - 1));
            float factor = first + i < length ? gain : 0;
            for (int d = 0; d < p.dim; d++) to[i * by_query + d * by_feature] = to_float(from[d]) * factor;
        }
    }

    // Call visit(key, count) with `scores` filled, for each tile of keys that the queries from `first` on can see.
    template <typename Visit>
    void for_each_key_tile(int first, Visit visit) {
        gather(query_columns.data(), 1, QUERIES, p.q, first, scale * LOG2E);
        int begin = std::max(0, first - p.window + 1) / 8 * 8;
        int end = round_up(std::min(first + QUERIES, length), 8);
        for (int key = begin; key < end; key += KEYS) {
            int count = std::min(KEYS, end - key);
            matmul<false>(scores, &keys[key * dim], dim, 1, query_columns.data(), count, QUERIES, dim);
            bool crosses_diagonal = key + count > first;
            bool crosses_window = first + QUERIES - key > p.window;
            if (crosses_diagonal || crosses_window)
                for (int j = 0; j < count; j++)
                    for (int i = 0; i < QUERIES; i++) {
                        // As an unsigned number, the distance to a later key is huge, so one comparison does for both.
                        bool visible = unsigned(first + i - key - j) < unsigned(p.window);
                        scores[j * QUERIES + i] = visible ? scores[j * QUERIES + i] : MASKED;
                    }
            visit(key, count);
        }
    }

    void forward() {
        Buffer out(dim * QUERIES);
        for (int first = first_query; first < length; first += QUERIES) {
            float maxima[QUERIES], sums[QUERIES] = {};
            std::fill_n(maxima, QUERIES, MASKED / 2);  // far above MASKED, so that a masked score weighs 0
            std::fill(out.begin(), out.end(), 0.f);
            for_each_key_tile(first, [&](int key, int count) {
                online_softmax(scores, count, &values[key * dim], dim, maxima, sums, out.data());
            });
            for (int i = 0; i < std::min(QUERIES, length - first); i++) {
                T* to = row(p.out, first + i);
                float inverse_sum = 1 / sums[i];
                for (int d = 0; d < p.dim; d++) store(to[d], out[d * QUERIES + i] * inverse_sum);
                log_sum(first + i) = maxima[i] + std::log2(sums[i]);
            }
        }
    }

    // grad_k and grad_v have a row for each query head. The caller sums each group of them.
    void backward() {
        Buffer grad_keys(keys.size()), grad_values(keys.size());
        Buffer queries(QUERIES * dim), grad_rows(QUERIES * dim);          // [QUERIES][dim]
        Buffer grad_columns(dim * QUERIES), grad_queries(dim * QUERIES);  // [dim][QUERIES]
        alignas(64) float grad_scores[KEYS * QUERIES];
        for (int first = first_query; first < length; first += QUERIES) {
            int rows = std::min(QUERIES, length - first);
            gather(queries.data(), dim, 1, p.q, first, scale);
            gather(grad_rows.data(), dim, 1, p.grad_out, first, 1);
            gather(grad_columns.data(), 1, QUERIES, p.grad_out, first, 1);
            float log_sums[QUERIES] = {};
            for (int i = 0; i < rows; i++) log_sums[i] = log_sum(first + i);

            // Softmax's gradient needs delta = out . grad_out for each query. `out` borrows grad_queries meanwhile.
            gather(grad_queries.data(), 1, QUERIES, p.out, first, 1);
            float delta[QUERIES] = {};
            for (int d = 0; d < p.dim; d++)
                for (int i = 0; i < QUERIES; i++)
                    delta[i] += grad_queries[d * QUERIES + i] * grad_columns[d * QUERIES + i];
            std::fill(grad_queries.begin(), grad_queries.end(), 0.f);

            for_each_key_tile(first, [&](int key, int count) {
                matmul<false>(grad_scores, &values[key * dim], dim, 1, grad_columns.data(), count, QUERIES, dim);
                for (int j = 0; j < count; j++)
                    for (int i = 0; i < QUERIES; i += LANES) {
                        Floats& score = vector_at(scores + j * QUERIES + i);
                        Floats& grad = vector_at(grad_scores + j * QUERIES + i);
                        score = power_of_two(score - vector_at(log_sums + i));
                        grad = score * (grad - vector_at(delta + i));
                    }
                matmul<true>(&grad_values[key * dim], scores, QUERIES, 1, grad_rows.data(), count, dim, rows);
                matmul<true>(&grad_keys[key * dim], grad_scores, QUERIES, 1, queries.data(), count, dim, rows);
                matmul<true>(grad_queries.data(), &keys[key * dim], 1, dim, grad_scores, dim, QUERIES, count);
            });
            for (int i = 0; i < rows; i++) {
                T* to = row(p.grad_q, first + i);
                for (int d = 0; d < p.dim; d++) store(to[d], grad_queries[d * QUERIES + i] * scale);
            }
        }
        for (int t = 0; t < length; t++) {
            T* k = kv_grad_row(p.grad_k, t);
            T* v = kv_grad_row(p.grad_v, t);
            for (int d = 0; d < p.dim; d++) {
                store(k[d], grad_keys[t * dim + d]);
                store(v[d], grad_values[t * dim + d]);
            }
        }
    }
};

template <typename T>
static void attention_heads(const Problem& p) {
#pragma omp parallel for schedule(dynamic) num_threads(p.threads)
    for (int item = 0; item < p.sequences * p.heads; item++) {
        Head<T> head(p, item / p.heads, item % p.heads);
        if (p.grad_out)
            head.backward();
        else
            head.forward();
    }
}

// The forward pass, or with grad_out the backward pass.
extern "C" void attention(const Problem* p) {
    if (p->bfloat)
        attention_heads<BFloat>(*p);
    else
        attention_heads<float>(*p);
}

// ---- GeGLU

// Up to LANES values as float32, followed by zeros.
template <typename T>
static inline Floats load_some(const T* from, int count) {
    Floats x = {};
    for (int i = 0; i < count; i++) x[i] = to_float(from[i]);
    return x;
}

template <typename T>
static inline void store_some(T* to, Floats x, int count) {
    for (int i = 0; i < count; i++) store(to[i], x[i]);
}

// GELU's tanh approximation is x * sigmoid(x * (GELU_LINEAR + GELU_CUBIC * x^2)).
constexpr float GELU_LINEAR = 1.59576912161f, GELU_CUBIC = GELU_LINEAR * 0.044715f;

template <typename T>
static void geglu_rows(const T* gate, const T* up, const T* grad, T* out, T* grad_gate, int rows, int width,
                       int gate_stride, int up_stride, int threads) {
#pragma omp parallel for num_threads(threads)
    for (int64_t r = 0; r < rows; r++) {
        auto compute = [&](int column, int count) __attribute__((always_inline)) {
            int64_t at = r * width + column;
            Floats x = load_some(gate + r * gate_stride + column, count);
            Floats factor = load_some(up + r * up_stride + column, count);
            Floats s = sigmoid(x * (GELU_LINEAR + GELU_CUBIC * x * x));
            if (!grad) return store_some(out + at, x * s * factor, count);
            Floats g = load_some(grad + at, count);
            Floats slope = s + x * s * (1.f - s) * (GELU_LINEAR + 3 * GELU_CUBIC * x * x);
            store_some(out + at, g * x * s, count);
            store_some(grad_gate + at, g * factor * slope, count);
        };
        int column = 0;
        for (; column + LANES <= width; column += LANES) compute(column, LANES);
        if (column < width) compute(column, width - column);
    }
}

// out = gelu(gate) * up. With `grad`, `out` is instead the gradient by `up`, and `grad_gate` that by `gate`.
extern "C" void geglu(void* gate, void* up, void* grad, void* out, void* grad_gate, int rows, int width,
                      int gate_stride, int up_stride, int bfloat, int threads) {
    auto run = [&](auto zero) {
        using T = decltype(zero);
        geglu_rows<T>((T*)gate, (T*)up, (T*)grad, (T*)out, (T*)grad_gate, rows, width, gate_stride, up_stride, threads);
    };
    bfloat ? run(BFloat{}) : run(float{});
}

// ---- Cross entropy

// Replaces each logit by cap * tanh(logit / cap), and writes the derivative of that to `slopes`.
static void soft_cap(float* logits, float* slopes, int count, float cap) {
    for (int i = 0; i < count; i += LANES) {
        Floats tanh = 2.f * sigmoid(vector_at(logits + i) * (2 / cap)) - 1.f;
        vector_at(logits + i) = tanh * cap;
        vector_at(slopes + i) = 1.f - tanh * tanh;
    }
}

template <typename T>
static void cross_entropy_rows(T* logits, const int64_t* targets, float* losses, int rows, int vocab, float cap,
                               int threads) {
#pragma omp parallel num_threads(threads)
    {
        Buffer scratch(round_up(vocab, LANES)), cap_slopes(cap ? scratch.size() : 0);
        float* p = scratch.data();
#pragma omp for
        for (int r = 0; r < rows; r++) {
            T* row = logits + int64_t(r) * vocab;
            for (int i = 0; i < vocab; i++) p[i] = to_float(row[i]);
            if (cap) soft_cap(p, cap_slopes.data(), vocab, cap);
            std::fill(p + vocab, p + scratch.size(), MASKED);
            float target_logit = p[targets[r]];

            Floats maxima = vector_at(p);
            for (int i = 0; i < vocab; i += LANES) maxima = vector_max(maxima, vector_at(p + i));
            float maximum = maxima[0];
            for (int i = 0; i < LANES; i++) maximum = std::max(maximum, maxima[i]);

            Floats sums = {};
            for (int i = 0; i < vocab; i += LANES) {
                Floats power = power_of_two((vector_at(p + i) - maximum) * LOG2E);
                vector_at(p + i) = power;
                sums += power;
            }
            float sum = 0;
            for (int i = 0; i < LANES; i++) sum += sums[i];
            losses[r] = maximum - target_logit + std::log(sum);

            p[targets[r]] -= sum;  // the gradient is the probabilities, less 1 at the target
            if (cap)
                for (int i = 0; i < vocab; i++) p[i] *= cap_slopes[i];
            float inverse_sum = 1 / sum;
            for (int i = 0; i < vocab; i++) store(row[i], p[i] * inverse_sum);
        }
    }
}

// Each row's loss, under a soft cap unless that is 0. Its logits are replaced by their gradient.
extern "C" void cross_entropy(void* logits, const int64_t* targets, float* losses, int rows, int vocab, float cap,
                              int bfloat, int threads) {
    if (bfloat)
        cross_entropy_rows(static_cast<BFloat*>(logits), targets, losses, rows, vocab, cap, threads);
    else
        cross_entropy_rows(static_cast<float*>(logits), targets, losses, rows, vocab, cap, threads);
}

// A narrow head, its loss and both gradients. Logits would cost more to move than to compute, so each tile is used
// while it is in the cache: the gradient by `hidden` is attention with the head's rows as keys and as values.
// `powers` has room for the logits of `rows` rounded up to QUERIES. `vocab` is a multiple of KEYS, and `dim` of QUERIES.
extern "C" void narrow_head(const float* hidden, const float* head, const int64_t* targets, const float* scales,
                            float* powers, float* losses, float* grad_hidden, float* grad_head, int rows, int vocab,
                            int dim, int threads) {
    int padded = round_up(rows, QUERIES);
    Buffer tile_maxima(vocab / KEYS * padded);  // the running maximum that each tile of `powers` is relative to
    Buffer log_sums(padded), padded_scales(padded);
    Buffer panels(padded * dim);  // `hidden`, as [dim / QUERIES][padded][QUERIES]
#pragma omp parallel num_threads(threads)
    {
        Buffer columns(dim * QUERIES), out(dim * QUERIES), grad_logits(KEYS * padded);
        alignas(64) float tile[KEYS * QUERIES];

        // First the threads divide the rows, for the losses and the gradient by `hidden`.
#pragma omp for schedule(dynamic)
        for (int first = 0; first < rows; first += QUERIES) {
            int count = std::min(QUERIES, rows - first);
            float maxima[QUERIES], sums[QUERIES] = {};
            std::fill_n(maxima, QUERIES, MASKED / 2);
            std::fill(out.begin(), out.end(), 0.f);
            for (int i = 0; i < QUERIES; i++)
                for (int d = 0; d < dim; d++) {
                    float x = i < count ? hidden[(first + i) * dim + d] : 0;
                    columns[d * QUERIES + i] = x * LOG2E;
                    panels[d / QUERIES * QUERIES * padded + (first + i) * QUERIES + d % QUERIES] = x;
                }
            for (int64_t key = 0; key < vocab; key += KEYS) {
                matmul<false>(tile, head + key * dim, dim, 1, columns.data(), KEYS, QUERIES, dim);
                online_softmax(tile, KEYS, head + key * dim, dim, maxima, sums, out.data());
                std::copy_n(tile, KEYS * QUERIES, powers + key * padded + first * KEYS);
                std::copy_n(maxima, QUERIES, &tile_maxima[key / KEYS * padded + first]);
            }
            for (int i = 0, r = first; i < count; i++, r++) {
                const float* target_row = head + targets[r] * dim;
                float target_logit = 0;
                for (int d = 0; d < dim; d++) {
                    target_logit += hidden[r * dim + d] * target_row[d];
                    grad_hidden[r * dim + d] = (out[d * QUERIES + i] / sums[i] - target_row[d]) * scales[r];
                }
                log_sums[r] = maxima[i] + std::log2(sums[i]);
                padded_scales[r] = scales[r];
                losses[r] = log_sums[r] / LOG2E - target_logit;
            }
        }

        // Then they divide the vocabulary, for the gradient by the head.
#pragma omp for schedule(dynamic)
        for (int64_t key = 0; key < vocab; key += KEYS) {
            for (int r = 0; r < padded; r += LANES) {
                Floats maximum = vector_at(&tile_maxima[key / KEYS * padded + r]);
                Floats gain = power_of_two(maximum - vector_at(&log_sums[r])) * vector_at(&padded_scales[r]);
                int first = r / QUERIES * QUERIES;
                float* from = powers + key * padded + first * KEYS + r - first;
                for (int j = 0; j < KEYS; j++)
                    vector_at(&grad_logits[j * padded + r]) = vector_at(from + j * QUERIES) * gain;
            }
            for (int r = 0; r < rows; r++)
                if (targets[r] / KEYS == key / KEYS) grad_logits[(targets[r] - key) * padded + r] -= scales[r];
            for (int d = 0; d < dim; d += QUERIES) {
                matmul<false>(tile, grad_logits.data(), padded, 1, &panels[d * padded], KEYS, QUERIES, rows);
                for (int j = 0; j < KEYS; j++)
                    for (int i = 0; i < QUERIES; i += LANES)
                        vector_at(grad_head + (key + j) * dim + d + i) += vector_at(tile + j * QUERIES + i);
            }
        }
    }
}

// ---- Quantized matrices

template <typename T>
static void dequantize_groups(const uint8_t* __restrict codes, const float* scales, const float* biases,
                              T* __restrict out, int64_t groups, int group_size, int bits, int threads) {
#pragma omp parallel for num_threads(threads)
    for (int64_t g = 0; g < groups; g++)
        dequantize_group(codes + g * group_size * bits / 8, scales[g], biases[g], out + g * group_size, group_size,
                         bits);
}

// A matrix from its 4-bit or 8-bit codes.
extern "C" void dequantize(const uint8_t* codes, const float* scales, const float* biases, void* out, int groups,
                           int group_size, int bits, int bfloat, int threads) {
    if (bfloat)
        dequantize_groups(codes, scales, biases, static_cast<BFloat*>(out), groups, group_size, bits, threads);
    else
        dequantize_groups(codes, scales, biases, static_cast<float*>(out), groups, group_size, bits, threads);
}
