// Kernels for generating on a CPU, where a step reads every weight and every cached key for only a few tokens.
//
// A token's sums are taken in one order however many tokens there are, so its result does not depend on the others.
// cpu_decode.py calls the functions that are marked extern "C".

#include "cpu_vectors.h"

// ---- Products of a few tokens with a matrix

constexpr int ROWS = LANES == 8 ? 2 : 4, TOKENS = 4;  // a tile, whose sums fit in the registers
constexpr int STEP = 2 * LANES;                       // the columns that are multiplied at once
constexpr int PREFETCH_AHEAD = 4096;                  // bytes (tuned)

// STEP numbers as float32. Of bfloat16, a shift widens the even ones and a mask the odd ones.
struct Wide {
    Floats first, second;
    Wide() = default;
    Wide(const float* p) : first(load_once((float*)p)), second(load_once((float*)p + LANES)) {}
    Wide(const BFloat* p) {
        Words pairs = *reinterpret_cast<const Words*>(p);
        first = (Floats)(pairs << 16);
        second = (Floats)(pairs & 0xffff0000);
    }
    Floats add_product(Floats sum, const Wide& other) const {
        sum += first * other.first;
        return sum + second * other.second;
    }
};

#ifdef __AVX512BF16__
// STEP numbers that stay in bfloat16, which this processor multiplies twice as fast.
struct Narrow {
    Floats pairs;
    Narrow() = default;
    Narrow(const BFloat* p) : pairs(load_once((float*)p)) {}
    Floats add_product(Floats sum, const Narrow& other) const {
        return _mm512_dpbf16_ps(sum, (__m512bh)pairs, (__m512bh)other.pairs);
    }
};
#endif

// The fields of `_Product` in cpu_decode.py, in its order. out = x @ weights.T + lora_scale * x @ lora_a.T @ lora_b.T.
struct Product {
    const void *x, *weights;
    const float *scales, *biases;  // if the weights are codes
    const float *lora_a, *lora_b;  // or null
    void* out;
    int tokens, rows, columns, bits, group_size, rank, bfloat, threads;
    float lora_scale;
};

// Asks for the weights that come next, at an even pace, so that reading them overlaps the arithmetic.
struct Prefetch {
    const char* next;
    int bytes;  // for each step
    void step() {
        for (int i = 0; i < bytes; i += 64) __builtin_prefetch(next + i);
        next += bytes;
    }
};

// sums[t][r] for COUNT tokens and ROWS rows.
template <typename Operand, int COUNT, typename W, typename X>
INLINE void multiply_tile(const W* weights, const X* x, int columns, float* sums, Prefetch& prefetch) {
    Floats partial[COUNT * ROWS] = {};
    for (int c = 0; c < columns; c += STEP) {
        prefetch.step();
        Operand row[ROWS];
#pragma GCC unroll 4
        for (int r = 0; r < ROWS; r++) row[r] = Operand(weights + r * columns + c);
#pragma GCC unroll 4
        for (int t = 0; t < COUNT; t++) {
            Operand token(x + t * columns + c);
#pragma GCC unroll 4
            for (int r = 0; r < ROWS; r++) partial[t * ROWS + r] = row[r].add_product(partial[t * ROWS + r], token);
        }
    }
    if constexpr (LANES > ROWS) {
        vector_at(sums) = lane_sums<COUNT * ROWS>(partial);
    } else {
        for (int t = 0; t < COUNT; t++) vector_at(sums + t * ROWS) = lane_sums<ROWS>(partial + t * ROWS);
    }
}

// The same for any number of tokens. `sums` has room for them rounded up to TOKENS.
template <typename Operand, typename W, typename X>
static void multiply_rows(const W* weights, const X* x, int tokens, int columns, float* sums) {
    int tiles = round_up(tokens, TOKENS) / TOKENS;
    Prefetch prefetch{(const char*)(weights + ROWS * columns) + PREFETCH_AHEAD, ROWS * STEP * int(sizeof(W)) / tiles};
    for (int t = 0; t < tokens; t += TOKENS, x += TOKENS * columns, sums += TOKENS * ROWS) {
        switch (tokens - t) {
            case 1: multiply_tile<Operand, 1>(weights, x, columns, sums, prefetch); break;
            case 2: multiply_tile<Operand, 2>(weights, x, columns, sums, prefetch); break;
            case 3: multiply_tile<Operand, 3>(weights, x, columns, sums, prefetch); break;
            default: multiply_tile<Operand, TOKENS>(weights, x, columns, sums, prefetch);
        }
    }
}

// The tokens as float32. With `evens_first`, each STEP of them is in the order in which Wide widens bfloat16.
template <typename T>
static Buffer widened_tokens(const T* x, int count, bool evens_first) {
    Buffer wide(count);
    for (int i = 0; i < count; i += STEP) {
        if (!evens_first) {
            vector_at(&wide[i]) = widened(x + i);
            vector_at(&wide[i + LANES]) = widened(x + i + LANES);
            continue;
        }
        for (int lane = 0; lane < LANES; lane++) {
            wide[i + lane] = to_float(x[i + 2 * lane]);
            wide[i + LANES + lane] = to_float(x[i + 2 * lane + 1]);
        }
    }
    return wide;
}

// `multiply(first_row, scratch, sums)` computes ROWS rows. `wide_x` is needed only by an adapter.
template <typename T, typename Multiply>
static void all_rows(const Product& p, const float* wide_x, Multiply multiply) {
    int padded_tokens = round_up(p.tokens, TOKENS), by_token = round_up(p.tokens, LANES);
    Buffer low_rank(p.rank * by_token);  // [rank][token]
#pragma omp parallel num_threads(p.threads)
    {
        Buffer sums(padded_tokens * ROWS), adapted(ROWS * by_token), scratch(p.scales ? ROWS * p.columns : 0);
        if (p.rank) {
#pragma omp for
            for (int first = 0; first < p.rank; first += ROWS) {
                multiply_rows<Wide>(p.lora_a + first * p.columns, wide_x, p.tokens, p.columns, sums.data());
                for (int t = 0; t < p.tokens; t++)
                    for (int r = 0; r < ROWS; r++)
                        low_rank[(first + r) * by_token + t] = sums[t * ROWS + r] * p.lora_scale;
            }
        }
        auto rows_from = [&](int64_t first) {
            multiply(first, scratch.data(), sums.data());
            for (int t = 0; p.rank && t < by_token; t += LANES) {
                Floats sum[ROWS] = {};
                for (int k = 0; k < p.rank; k++)
                    for (int r = 0; r < ROWS; r++)
                        sum[r] += p.lora_b[(first + r) * p.rank + k] * vector_at(&low_rank[k * by_token + t]);
                for (int r = 0; r < ROWS; r++) vector_at(&adapted[r * by_token + t]) = sum[r];
            }
            for (int t = 0; p.rank && t < p.tokens; t++)
                for (int r = 0; r < ROWS; r++) sums[t * ROWS + r] += adapted[r * by_token + t];
            for (int64_t t = 0; t < p.tokens; t++) {
                T* __restrict out = static_cast<T*>(p.out) + t * p.rows + first;
                for (int r = 0; r < ROWS; r++) store(out[r], sums[t * ROWS + r]);
            }
        };
#pragma omp for
        for (int tile = 0; tile < p.rows / ROWS; tile++) rows_from(tile * ROWS);
#pragma omp single nowait
        if (p.rows % ROWS) rows_from(p.rows - ROWS);  // which repeats some, as for a vocabulary of odd size
    }
}

template <typename T>
static void product(const Product& p) {
    const T* x = static_cast<const T*>(p.x);
    int count = p.tokens * p.columns;
    Buffer wide = widened_tokens(x, p.bits != 16 || p.rank ? count : 0, false);
    if (p.bits == 32)
        return all_rows<T>(p, wide.data(), [&](int64_t first, float*, float* sums) {
            multiply_rows<Wide>((const float*)p.weights + first * p.columns, wide.data(), p.tokens, p.columns, sums);
        });
    if (p.bits != 16)
        return all_rows<T>(p, wide.data(), [&](int64_t first, float* rows, float* sums) {
            int groups = p.columns / p.group_size;
            for (int64_t i = 0, g = first * groups; i < ROWS * groups; i++, g++)
                dequantize_group((const uint8_t*)p.weights + g * p.group_size * p.bits / 8, p.scales[g], p.biases[g],
                                 rows + i * p.group_size, p.group_size, p.bits);
            multiply_rows<Wide>(rows, wide.data(), p.tokens, p.columns, sums);
        });
    const BFloat* weights = static_cast<const BFloat*>(p.weights);
#ifdef __AVX512BF16__
    if constexpr (sizeof(T) == sizeof(BFloat))
        return all_rows<T>(p, wide.data(), [&](int64_t first, float*, float* sums) {
            multiply_rows<Narrow>(weights + first * p.columns, x, p.tokens, p.columns, sums);
        });
#endif
    Buffer evens_first = widened_tokens(x, count, true);
    all_rows<T>(p, wide.data(), [&](int64_t first, float*, float* sums) {
        multiply_rows<Wide>(weights + first * p.columns, evens_first.data(), p.tokens, p.columns, sums);
    });
}

// `rows` is at least ROWS, `rank` is a multiple of that, and `columns` of STEP. Weights are widened as they are used.
extern "C" void linear(const Product* p) { p->bfloat ? product<BFloat>(*p) : product<float>(*p); }

// ---- The KV cache

// From `k` and `v`, [tokens][kv_heads], to the cache, [slots][kv_heads][capacity]. Each entry has `bytes` bytes.
extern "C" void write_cache(const char* k, const char* v, char* keys, char* values, const int64_t* slots,
                            const int64_t* places, int tokens, int kv_heads, int capacity, int bytes, int) {
    for (int64_t t = 0; t < tokens; t++)
        for (int head = 0; head < kv_heads; head++) {
            int64_t from = (t * kv_heads + head) * bytes;
            int64_t to = ((slots[t] * kv_heads + head) * capacity + places[t]) * bytes;
            std::memcpy(keys + to, k + from, bytes);
            std::memcpy(values + to, v + from, bytes);
        }
}

// ---- Attention of one token over a KV cache

// Some query heads, [heads][dim], over the `count` keys and values that they share. LANES keys are taken at a time.
template <typename T>
static void attend(const T* q, const T* keys, const T* values, T* out, int heads, int count, int dim, float cap) {
    int padded = round_up(count, LANES);
    Buffer scores(heads * padded), queries(heads * dim), sums(heads * dim);
    for (int i = 0; i < heads * dim; i += LANES) vector_at(&queries[i]) = widened(q + i) / std::sqrt(float(dim));

    // Calls `visit(first, head, rows)` for each head and each LANES rows. The last row stands in for those after it.
    auto by_blocks = [&](const T* cached, auto visit) __attribute__((always_inline)) {
        Prefetch prefetch{(const char*)(cached + 2 * LANES * dim), LANES * LANES * int(sizeof(T)) / heads};
        for (int first = 0; first < count; first += LANES) {
            const T* rows[LANES];
            for (int j = 0; j < LANES; j++) rows[j] = cached + int64_t(std::min(first + j, count - 1)) * dim;
            for (int h = 0; h < heads; h++) visit(first, h, rows, prefetch);
        }
    };

    by_blocks(keys, [&](int first, int h, const T** rows, Prefetch& prefetch) __attribute__((always_inline)) {
        Floats partial[LANES] = {};
        for (int d = 0; d < dim; d += LANES) {
            prefetch.step();
            Floats query = vector_at(&queries[h * dim + d]);
#pragma GCC unroll 16
            for (int j = 0; j < LANES; j++) partial[j] += query * widened(rows[j] + d);
        }
        Floats score = lane_sums<LANES>(partial);
        if (cap) score = cap * (2.f * sigmoid(score * (2 / cap)) - 1.f);
        vector_at(&scores[h * padded + first]) = score * LOG2E;
    });

    std::vector<float> totals(heads);
    for (int h = 0; h < heads; h++) {
        float* row = &scores[h * padded];
        std::fill(row + count, row + padded, MASKED);
        Floats maxima = vector_at(row), powers = {};
        for (int j = 0; j < padded; j += LANES) maxima = vector_max(maxima, vector_at(row + j));
        float maximum = maxima[0];
        for (int i = 0; i < LANES; i++) maximum = std::max(maximum, maxima[i]);
        for (int j = 0; j < padded; j += LANES)
            powers += vector_at(row + j) = power_of_two(vector_at(row + j) - maximum);
        totals[h] = lane_sum(powers);
    }

    by_blocks(values, [&](int first, int h, const T** rows, Prefetch& prefetch) __attribute__((always_inline)) {
        const float* weights = &scores[h * padded + first];
        for (int d = 0; d < dim; d += LANES) {
            prefetch.step();
            Floats partial[2] = {};
#pragma GCC unroll 16
            for (int j = 0; j < LANES; j++) partial[j % 2] += weights[j] * widened(rows[j] + d);
            vector_at(&sums[h * dim + d]) += partial[0] + partial[1];
        }
    });
    for (int h = 0; h < heads; h++)
        for (int d = 0; d < dim; d++) store(out[h * dim + d], sums[h * dim + d] / totals[h]);
}

// `q` and `out` are [sequences][heads][dim], and the cache is [slots][kv_heads][capacity][dim]. Each sequence sees the
// first `counts` of its slot. `dim` is a multiple of LANES, and a `cap` of 0 is no soft cap.
extern "C" void decode_attention(void* q, void* keys, void* values, const int64_t* slots, const int64_t* counts,
                                 void* out, int sequences, int heads, int kv_heads, int capacity, int dim, float cap,
                                 int bfloat, int threads) {
    int group = heads / kv_heads;
    // The heads that share keys go together, so that those are read once, unless that would leave threads idle.
    int together = sequences * kv_heads >= 2 * threads ? group : 1;
    auto run = [&](auto zero) {
        using T = decltype(zero);
#pragma omp parallel for schedule(dynamic) num_threads(threads)
        for (int head = 0; head < sequences * heads; head += together) {
            int sequence = head / heads;
            int64_t row = (slots[sequence] * kv_heads + head % heads / group) * capacity * dim;
            attend((T*)q + head * dim, (T*)keys + row, (T*)values + row, (T*)out + head * dim, together,
                   counts[sequence], dim, cap);
        }
    };
    bfloat ? run(BFloat{}) : run(float{});
}
