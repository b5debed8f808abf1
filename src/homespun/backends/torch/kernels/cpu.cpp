// Kernels for CPUs. Attention and cross entropy are otherwise half of a small model's step.
//
// All sums are float32, and no sum is shared between threads, so a result is the same every time.
// Softmax works in base 2, where the exponential is cheapest: scores are multiplied by LOG2E first.
// cpu.py calls the functions that are marked extern "C".

#include <numeric>

#include "cpu_tiles.h"

// ---- Attention

// Stores two rows of a tile, `j` and the next, as the operand of a product that sums over the rows.
template <typename T>
INLINE void store_rows(float* tile, int j, int i, Floats first, Floats second) {
    if constexpr (PER_WORD<T> == 2) {
        vector_at(tile + j / 2 * QUERIES + i) = paired(first, second);
    } else {
        vector_at(tile + j * QUERIES + i) = first;
        vector_at(tile + (j + 1) * QUERIES + i) = second;
    }
}

// One step of FlashAttention's online softmax, for a tile of scores [count][QUERIES] and their values [count][dim].
// Each query has a running maximum, a running sum, and a column of `out` [dim][QUERIES] that is not yet divided by the
// sum. The scores are replaced by 2^(gain * (score - maximum)). They and the values are then words of type T.
template <typename T>
static inline void online_softmax(float* scores, float gain, int count, const float* values, int dim, float* maxima,
                                  float* sums, float* out) {
    for (int i = 0; i < QUERIES; i += LANES) {
        Floats maximum = vector_at(maxima + i);
        for (int j = 0; j < count; j++) maximum = vector_max(maximum, vector_at(scores + j * QUERIES + i));
        auto power = [&](Floats score) { return power_of_two((score - maximum) * gain); };
        Floats sum = {};
        for (int j = 0; j < count; j += 2) {
            Floats first = power(vector_at(scores + j * QUERIES + i));
            Floats second = power(vector_at(scores + (j + 1) * QUERIES + i));
            store_rows<T>(scores, j, i, first, second);
            sum += first + second;
        }
        Floats rescale = power(vector_at(maxima + i));
        vector_at(maxima + i) = maximum;
        vector_at(sums + i) = vector_at(sums + i) * rescale + sum;
        for (int d = 0; d < dim; d++) vector_at(out + d * QUERIES + i) *= rescale;
    }
    matmul<true, T>(out, values, 1, dim, scores, dim, QUERIES, count / PER_WORD<T>);
}

struct Problem {
    void *q, *k, *v, *out, *grad_out, *grad_q, *grad_k, *grad_v;  // (tokens, heads, dim); k and v have kv_heads
    float* log_sums;                                              // (heads, tokens), in base 2
    const int32_t* starts;                                        // of each sequence, then the end of the last
    // Both are null unless prefixes are shared. All tensors but grad_k and grad_v then have only the distinct tokens.
    const int32_t* skip;  // for each sequence, how many of its first queries another one computes
    const int64_t* rows;  // for each token, its row in those tensors
    int32_t together;     // how many query heads one thread takes: 1, or all that share their keys
    int32_t sequences, heads, kv_heads, dim, window, bfloat, threads;
};

// `p.together` heads of one sequence. Scores are held as [key][query], so that softmax needs no sum across a vector.
// Operands are packed as cpu_tiles.h describes. In their shapes, a star marks the axis that is counted in words.
template <typename T>
struct Heads {
    static constexpr int PAIR = PER_WORD<T>;
    const Problem& p;
    int start, length, first_query, first_head, kv_head;
    int head;                   // the one whose queries are being computed
    int dim;                    // p.dim, padded with zeros
    int row_words, row_stride;  // the words that hold p.dim numbers, and those that hold `dim`
    float scale;
    Buffer keys;           // [length][dim*]
    Buffer query_columns;  // [dim*][QUERIES]
    Buffer rows;           // [QUERIES][dim], on their way out
    alignas(64) float scores[KEYS * QUERIES];

    Heads(const Problem& p, int sequence, int first_head)
        : p(p),
          start(p.starts[sequence]),
          length(p.starts[sequence + 1] - start),
          first_query(p.skip ? p.skip[sequence] : 0),
          first_head(first_head),
          kv_head(first_head / (p.heads / p.kv_heads)),
          dim(round_up(p.dim, std::max(LANES, 8))),
          row_words(round_up(p.dim, PAIR) / PAIR),
          row_stride(round_up(dim / PAIR, LANES)),
          scale(1 / std::sqrt(float(p.dim))),
          keys(packed_kv<ALONG_ROWS>(p.k)),
          query_columns(dim * QUERIES),
          rows(QUERIES * dim) {}

    int64_t row_index(int t) { return p.rows ? p.rows[start + t] : start + t; }

    T* row(void* tensor, int t) { return static_cast<T*>(tensor) + (row_index(t) * p.heads + head) * p.dim; }

    T* kv_row(void* tensor, int t) { return static_cast<T*>(tensor) + (row_index(t) * p.kv_heads + kv_head) * p.dim; }

    T* kv_grad_row(void* tensor, int t) {
        return static_cast<T*>(tensor) + (int64_t(start + t) * p.heads + first_head) / p.together * p.dim;
    }

    float& log_sum(int t) { return p.log_sums[int64_t(head) * p.starts[p.sequences] + start + t]; }

    // The keys or the values, as [length][dim*] or as [length*][dim].
    template <Pairs PAIRS>
    Buffer packed_kv(void* tensor) {
        int stride = PAIRS == ALONG_ROWS ? row_stride : dim;
        Buffer packed(round_up(length, 16 * PAIR) / (PAIRS == ALONG_ROWS ? 1 : PAIR) * stride);
        pack<T, PAIRS, STRAIGHT>(packed.data(), stride, [&](int t) { return kv_row(tensor, t); }, length, p.dim);
        return packed;
    }

    // Up to QUERIES rows from `first` on, as [dim*][QUERIES] or as [QUERIES*][dim].
    template <Pairs PAIRS>
    void gather(Buffer& to, void* tensor, int first) {
        int count = std::min(QUERIES, length - first);
        if (count < QUERIES) std::fill(to.begin(), to.end(), 0.f);
        auto from = [&](int i) { return row(tensor, first + i); };
        if (PAIRS == ALONG_ROWS)
            pack<T, ALONG_ROWS, TRANSPOSED>(to.data(), QUERIES, from, count, p.dim);
        else
            pack<T, ACROSS_ROWS, STRAIGHT>(to.data(), dim, from, count, p.dim);
    }

    void store_row(T* to, const float* from, float gain) {
        for (int d = 0; d < p.dim; d += LANES) store(to + d, widened(from + d) * gain, p.dim - d);
    }

    // Stores `columns`, [dim][QUERIES], in the rows from `first` on. Row i is multiplied by gain(i).
    template <typename Gain>
    void scatter(void* tensor, int first, const Buffer& columns, Gain gain) {
        int count = std::min(QUERIES, length - first);
        auto from = [&](int d) { return &columns[d * QUERIES]; };
        pack<float, ALONG_ROWS, TRANSPOSED>(rows.data(), dim, from, dim, round_up(count, LANES));
        for (int i = 0; i < count; i++) store_row(row(tensor, first + i), &rows[i * dim], gain(i));
    }

    // Call visit(first) with `head` set, for each tile of queries.
    template <typename Visit>
    void for_each_query_tile(Visit visit) {
        for (int first = first_query; first < length; first += QUERIES)
            for (head = first_head; head < first_head + p.together; head++) visit(first);
    }

    // Call visit(key, count) with `scores` filled, for each tile of keys that the queries from `first` on can see.
    template <typename Visit>
    void for_each_key_tile(int first, Visit visit) {
        gather<ALONG_ROWS>(query_columns, p.q, first);
        int begin = std::max(0, first - p.window + 1) / 8 * 8;
        int end = round_up(std::min(first + QUERIES, length), 8);
        for (int key = begin; key < end; key += KEYS) {
            int count = std::min(KEYS, end - key);
            multiply_rows(scores, keys, key, count, query_columns);
            bool crosses_diagonal = key + count > first;
            bool crosses_window = first + QUERIES - key > p.window;
            if (crosses_diagonal || crosses_window)
                for (int j = 0; j < count; j++)
                    for (int i = 0; i < QUERIES; i += LANES) {
                        // As an unsigned number, the distance to a later key is huge, so one comparison does for both.
                        Words distances = lane_numbers(EachLane{}) + unsigned(first + i - key - j);
                        Floats& score = vector_at(scores + j * QUERIES + i);
                        score = distances < unsigned(p.window) ? score : Floats{} + MASKED;
                    }
            visit(key, count);
        }
    }

    // A tile [count][QUERIES], from the keys or the values from `key` on.
    void multiply_rows(float* tile, const Buffer& kv, int key, int count, Buffer& columns) {
        matmul<false, T>(tile, &kv[key * row_stride], row_stride, 1, columns.data(), count, QUERIES, row_words);
    }

    void forward() {
        Buffer values = packed_kv<ACROSS_ROWS>(p.v);
        Buffer out(dim * QUERIES);
        float gain = scale * LOG2E;
        for_each_query_tile([&](int first) {
            float maxima[QUERIES], sums[QUERIES] = {};
            std::fill_n(maxima, QUERIES, MASKED / 2);  // far above MASKED, so that a masked score weighs 0
            std::fill(out.begin(), out.end(), 0.f);
            for_each_key_tile(first, [&](int key, int count) {
                online_softmax<T>(scores, gain, count, &values[key / PAIR * dim], dim, maxima, sums, out.data());
            });
            scatter(p.out, first, out, [&](int i) { return 1 / sums[i]; });
            for (int i = 0; i < std::min(QUERIES, length - first); i++)
                log_sum(first + i) = maxima[i] * gain + std::log2(sums[i]);
        });
    }

    // Softmax's gradient needs this for each query: the product of its output and that one's gradient.
    float delta(int t) {
        const T *out = row(p.out, t), *grad = row(p.grad_out, t);
        Floats sum = {};
        for (int d = 0; d < p.dim; d += LANES) sum += widened(out + d, p.dim - d) * widened(grad + d, p.dim - d);
        return lane_sum(sum);
    }

    // grad_k and grad_v have a row for each `p.together` query heads. The caller sums those that share their keys.
    void backward() {
        Buffer values = packed_kv<ALONG_ROWS>(p.v);
        Buffer paired_keys = PAIR == 2 ? packed_kv<ACROSS_ROWS>(p.k) : Buffer();
        const Buffer& key_rows = PAIR == 2 ? paired_keys : keys;  // [length*][dim]
        Buffer grad_keys(round_up(length, 8) * dim), grad_values(grad_keys.size());
        Buffer queries(QUERIES * dim), grad_rows(QUERIES * dim);  // [QUERIES*][dim]
        Buffer grad_columns(dim * QUERIES);                       // [dim*][QUERIES]
        Buffer grad_queries(dim * QUERIES);                       // [dim][QUERIES]
        alignas(64) float grad_scores[KEYS * QUERIES];
        // The weights and the scores' gradients as [KEYS][QUERIES*]. Without pairs, they replace what they come from.
        alignas(64) T narrowed[2][PAIR == 2 ? KEYS * QUERIES : 1];
        using Number = std::conditional_t<PAIR == 2, BFloat, float>;
        Number* weights = PAIR == 2 ? (Number*)narrowed[0] : (Number*)scores;
        Number* grads = PAIR == 2 ? (Number*)narrowed[1] : (Number*)grad_scores;
        float gain = scale * LOG2E;

        for_each_query_tile([&](int first) {
            int query_count = std::min(QUERIES, length - first);
            gather<ACROSS_ROWS>(queries, p.q, first);
            gather<ACROSS_ROWS>(grad_rows, p.grad_out, first);
            gather<ALONG_ROWS>(grad_columns, p.grad_out, first);
            float log_sums[QUERIES] = {}, deltas[QUERIES] = {};
            for (int i = 0; i < query_count; i++) {
                log_sums[i] = log_sum(first + i);
                deltas[i] = delta(first + i);
            }
            std::fill(grad_queries.begin(), grad_queries.end(), 0.f);

            for_each_key_tile(first, [&](int key, int count) {
                multiply_rows(grad_scores, values, key, count, grad_columns);
                auto grad_of_score = [&](int j, int i) {
                    int at = j * QUERIES + i;
                    // With huge scores, as in a run that diverges, the rounding of log_sums alone could overflow this.
                    Floats exponent = vector_at(scores + at) * gain - vector_at(log_sums + i);
                    Floats weight = power_of_two(exponent > 0 ? Floats{} : exponent);
                    Floats grad = weight * (vector_at(grad_scores + at) - vector_at(deltas + i));
                    store(weights + at, weight);
                    store(grads + at, grad);
                    return grad;
                };
                for (int j = 0; j < count; j += 2)
                    for (int i = 0; i < QUERIES; i += LANES)
                        store_rows<T>(grad_scores, j, i, grad_of_score(j, i), grad_of_score(j + 1, i));

                auto add_to_keys = [&](Buffer& sum, Number* tile, Buffer& by_query) {
                    int depth = round_up(query_count, PAIR) / PAIR;
                    matmul<true, T>(&sum[key * dim], (float*)tile, QUERIES / PAIR, 1, &by_query[0], count, dim, depth);
                };
                add_to_keys(grad_values, weights, grad_rows);
                add_to_keys(grad_keys, grads, queries);
                const float* tile_keys = &key_rows[key / PAIR * dim];
                matmul<true, T>(grad_queries.data(), tile_keys, 1, dim, grad_scores, dim, QUERIES, count / PAIR);
            });
            scatter(p.grad_q, first, grad_queries, [&](int) { return scale; });
        });
        for (int t = 0; t < length; t++) {
            store_row(kv_grad_row(p.grad_k, t), &grad_keys[t * dim], scale);
            store_row(kv_grad_row(p.grad_v, t), &grad_values[t * dim], 1);
        }
    }
};

template <typename T>
static void attention_heads(const Problem& p) {
    // The longest sequences come first, so that the threads end together.
    auto length = [&](int sequence) { return p.starts[sequence + 1] - p.starts[sequence]; };
    std::vector<int> order(p.sequences);
    std::iota(order.begin(), order.end(), 0);
    std::sort(order.begin(), order.end(), [&](int a, int b) { return length(a) > length(b); });
#pragma omp parallel for schedule(dynamic) num_threads(p.threads)
    for (int item = 0; item < p.sequences * p.heads; item += p.together) {
        Heads<T> heads(p, order[item / p.heads], item % p.heads);
        if (p.grad_out)
            heads.backward();
        else
            heads.forward();
    }
}

// The forward pass, or with grad_out the backward pass.
extern "C" void attention(const Problem* p) {
    if (p->bfloat)
        attention_heads<BFloat>(*p);
    else
        attention_heads<float>(*p);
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
static void cross_entropy_rows(T* logits, const int64_t* targets, float* losses, float* hits, int rows, int vocab,
                               float cap, int threads) {
#pragma omp parallel num_threads(threads)
    {
        Buffer scratch(round_up(vocab, LANES)), cap_slopes(cap ? scratch.size() : 0);
        float* p = scratch.data();
#pragma omp for
        for (int r = 0; r < rows; r++) {
            T* row = logits + int64_t(r) * vocab;
            for (int i = 0; i < vocab; i += LANES) vector_at(p + i) = widened(row + i, vocab - i);
            if (cap) soft_cap(p, cap_slopes.data(), vocab, cap);
            std::fill(p + vocab, p + scratch.size(), MASKED);

            float target_logit = std::exchange(p[targets[r]], MASKED);
            Floats maxima = vector_at(p);
            for (int i = 0; i < vocab; i += LANES) maxima = vector_max(maxima, vector_at(p + i));
            float best_other = maxima[0];
            for (int i = 0; i < LANES; i++) best_other = std::max(best_other, maxima[i]);
            float maximum = std::max(best_other, target_logit);
            p[targets[r]] = target_logit;

            Floats sums = {};
            for (int i = 0; i < vocab; i += LANES) {
                __builtin_prefetch(row + vocab + i);  // the next row
                Floats power = power_of_two((vector_at(p + i) - maximum) * LOG2E);
                vector_at(p + i) = power;
                sums += power;
            }
            float sum = lane_sum(sums);
            losses[r] = maximum - target_logit + std::log(sum);
            if (hits) {
                hits[r] = target_logit > best_other && !std::isnan(sum);
                continue;
            }

            p[targets[r]] -= sum;  // the gradient is the probabilities, less 1 at the target
            if (cap)
                for (int i = 0; i < vocab; i++) p[i] *= cap_slopes[i];
            float inverse_sum = 1 / sum;
            for (int i = 0; i < vocab; i += LANES) store(row + i, vector_at(p + i) * inverse_sum, vocab - i);
        }
    }
}

// Each row's loss, under a soft cap unless that is 0. Its logits are replaced by their gradient.
// With `hits` they stay, and that gets a 1 for each row whose target alone has the highest logit.
extern "C" void cross_entropy(void* logits, const int64_t* targets, float* losses, float* hits, int rows, int vocab,
                              float cap, int bfloat, int threads) {
    if (bfloat)
        cross_entropy_rows(static_cast<BFloat*>(logits), targets, losses, hits, rows, vocab, cap, threads);
    else
        cross_entropy_rows(static_cast<float*>(logits), targets, losses, hits, rows, vocab, cap, threads);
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
                online_softmax<float>(tile, 1, KEYS, head + key * dim, dim, maxima, sums, out.data());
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
