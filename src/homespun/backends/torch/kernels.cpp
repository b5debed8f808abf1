// Kernels for CPUs. Attention and cross entropy are otherwise half of a small model's step.
// Written with the compiler's vector types, so -march=native makes it AVX-512, AVX2 or NEON.
// All sums are float32, and no sum is shared between threads: results do not depend on the thread count.

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <new>
#include <vector>

#if defined(__AVX512F__)
constexpr int LANES = 16, WIDE = 4;  // WIDE x 4 sums must fit in the registers
#elif defined(__AVX__)
constexpr int LANES = 8, WIDE = 2;
#else
constexpr int LANES = 4, WIDE = 4;
#endif
constexpr int QUERIES = LANES * WIDE, KEYS = 64;  // the tile of scores that exists at one time
constexpr float LOG2E = 1.44269504089f, MASKED = -1e30f;

typedef float Floats __attribute__((vector_size(LANES * 4), aligned(4), may_alias));
typedef int32_t Ints __attribute__((vector_size(LANES * 4)));
typedef uint16_t BFloat;

static inline Floats& at(float* p) { return *reinterpret_cast<Floats*>(p); }
static inline Floats larger(Floats a, Floats b) { return a > b ? a : b; }
static inline int round_up(int n, int multiple) { return (n + multiple - 1) / multiple * multiple; }

// Left alone, GCC loads a vector again for each product that uses it, and the loads become the limit.
static inline Floats loaded(float* p) {
    Floats x = at(p);
#ifdef __AVX__
    asm("" : "+v"(x));
#endif
    return x;
}

// Zeros that start on a cache line, so that no vector lies across two.
template <typename T>
struct Aligned {
    using value_type = T;
    T* allocate(size_t count) { return static_cast<T*>(operator new(count * sizeof(T), std::align_val_t(64))); }
    void deallocate(T* p, size_t) { operator delete(p, std::align_val_t(64)); }
};
using Buffer = std::vector<float, Aligned<float>>;

static inline float read(float x) { return x; }
static inline float read(BFloat x) {
    uint32_t bits = uint32_t(x) << 16;
    float value;
    std::memcpy(&value, &bits, 4);
    return value;
}
static inline void write(float& to, float x) { to = x; }
static inline void write(BFloat& to, float x) {
    uint32_t bits;
    std::memcpy(&bits, &x, 4);
    to = x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;  // to nearest, ties to even
}

// 2^x for x up to about 0. Tiny results become 0, as subnormal numbers would slow every later product.
static inline Floats power_of_two(Floats x) {
    const float shift = 12582912.f;  // adding it leaves the nearest integer in the low bits
    Floats shifted = x + shift, f = x - (shifted - shift);
    Floats p = f * 1.5403530e-4f + 1.3390863e-3f;
    p = (((p * f + 9.6181291e-3f) * f + 5.5503571e-2f) * f + 2.4022651e-1f) * f + 6.9314719e-1f;
    Floats whole = (Floats)(((Ints)shifted + 127) << 23);
    return x < -64.f ? Floats{} : (p * f + 1.f) * whole;
}

// c[m][n] (+)= sum over k of a[m * a_row + k * a_step] * b[k][n], for ROWS rows and VECTORS vectors of columns.
template <int ROWS, int VECTORS, bool ADD>
static inline void tile(float* c, const float* a, int a_row, int a_step, float* b, int width, int depth) {
    Floats sum[ROWS][VECTORS] = {};
#pragma GCC unroll 2
    for (int k = 0; k < depth; k++) {
        Floats row[VECTORS];
#pragma GCC unroll 4
        for (int n = 0; n < VECTORS; n++) row[n] = loaded(b + k * width + n * LANES);
#pragma GCC unroll 8
        for (int m = 0; m < ROWS; m++)
#pragma GCC unroll 4
            for (int n = 0; n < VECTORS; n++) sum[m][n] += a[m * a_row + k * a_step] * row[n];
    }
#pragma GCC unroll 8
    for (int m = 0; m < ROWS; m++)
#pragma GCC unroll 4
        for (int n = 0; n < VECTORS; n++) {
            Floats& to = at(c + m * width + n * LANES);
            to = ADD ? to + sum[m][n] : sum[m][n];
        }
}

// The same for a multiple of 8 rows, and `width` columns, a multiple of LANES.
template <bool ADD>
static inline void product(float* c, const float* a, int a_row, int a_step, float* b, int rows, int width, int depth) {
    int n = 0;
    for (; n + QUERIES <= width; n += QUERIES) {
        int m = 0;
        for (; WIDE == 2 && m < rows / 12 * 12; m += 6)  // eight sums are too few to hide a product's latency
            tile<6, WIDE, ADD>(c + m * width + n, a + m * a_row, a_row, a_step, b + n, width, depth);
        for (; m < rows; m += 4)
            tile<4, WIDE, ADD>(c + m * width + n, a + m * a_row, a_row, a_step, b + n, width, depth);
    }
    for (; n < width; n += LANES)
        for (int m = 0; m < rows; m += 8)
            tile<8, 1, ADD>(c + m * width + n, a + m * a_row, a_row, a_step, b + n, width, depth);
}

// The running softmax of FlashAttention. Adds a tile of scores, which become 2^(score - top), to `total` and `out`.
static inline void absorb(float* scores, int count, const float* values, int dim, float* top, float* total, float* out) {
    for (int i = 0; i < QUERIES; i += LANES) {
        Floats high = at(top + i), sum = {};
        for (int j = 0; j < count; j++) high = larger(high, at(scores + j * QUERIES + i));
        for (int j = 0; j < count; j++) {
            Floats& score = at(scores + j * QUERIES + i);
            sum += score = power_of_two(score - high);
        }
        Floats shrink = power_of_two(at(top + i) - high);
        at(top + i) = high, at(total + i) = at(total + i) * shrink + sum;
        for (int d = 0; d < dim; d++) at(out + d * QUERIES + i) *= shrink;
    }
    product<true>(out, values, 1, dim, scores, dim, QUERIES, count);
}

struct Problem {
    void *q, *k, *v, *out, *grad_out, *grad_q, *grad_k, *grad_v;  // (tokens, heads, dim); k and v have kv_heads
    float* log_sums;                                              // (heads, tokens), in base 2
    const int32_t* starts;                                        // of each sequence, then the end of the last
    int32_t sequences, heads, kv_heads, dim, window, bfloat, threads;
};

// One head of one sequence. Scores are held as [key][query], so that softmax needs no sum across a vector.
template <typename T>
struct Head {
    const Problem& p;
    int start, length, head, kv_head, dim;  // dim is padded with zeros
    float scale;
    Buffer keys, values, query_columns;
    alignas(64) float scores[KEYS * QUERIES];

    Head(const Problem& p, int sequence, int head)
        : p(p), start(p.starts[sequence]), length(p.starts[sequence + 1] - start), head(head),
          kv_head(head / (p.heads / p.kv_heads)), dim(round_up(p.dim, std::max(LANES, 8))),
          scale(1 / std::sqrt(float(p.dim))), keys(round_up(length, 8) * dim), values(keys.size()),
          query_columns(dim * QUERIES) {
        for (int t = 0; t < length; t++) {
            T *k = row(p.k, t, true), *v = row(p.v, t, true);
            for (int d = 0; d < p.dim; d++) keys[t * dim + d] = read(k[d]), values[t * dim + d] = read(v[d]);
        }
    }

    T* row(void* tensor, int t, bool grouped = false) {
        int64_t index = grouped ? int64_t(start + t) * p.kv_heads + kv_head : int64_t(start + t) * p.heads + head;
        return static_cast<T*>(tensor) + index * p.dim;
    }

    float& log_sum(int t) { return p.log_sums[int64_t(head) * p.starts[p.sequences] + start + t]; }

    // Copy a tile's queries to to[query * by_query + feature * by_feature]. Those past the end are zero.
    void gather(float* to, int by_query, int by_feature, void* tensor, int first, float gain) {
        for (int i = 0; i < QUERIES; i++) {
            T* from = row(tensor, std::min(first + i, length - 1));
            float factor = first + i < length ? gain : 0;
            for (int d = 0; d < p.dim; d++) to[i * by_query + d * by_feature] = read(from[d]) * factor;
        }
    }

    // Call visit(key, count) with `scores` filled, for each tile of keys that these queries can see.
    template <typename Visit>
    void each_tile(int first, Visit visit) {
        gather(query_columns.data(), 1, QUERIES, p.q, first, scale * LOG2E);
        int end = round_up(std::min(first + QUERIES, length), 8);
        for (int key = std::max(0, first - p.window + 1) / 8 * 8; key < end; key += KEYS) {
            int count = std::min(KEYS, end - key);
            product<false>(scores, &keys[key * dim], dim, 1, query_columns.data(), count, QUERIES, dim);
            if (key + count > first || first + QUERIES - key > p.window)
                for (int j = 0; j < count; j++)
                    for (int i = 0; i < QUERIES; i++) {
                        bool seen = unsigned(first + i - key - j) < unsigned(p.window);
                        scores[j * QUERIES + i] = seen ? scores[j * QUERIES + i] : MASKED;
                    }
            visit(key, count);
        }
    }

    void forward() {
        Buffer out(dim * QUERIES);
        for (int first = 0; first < length; first += QUERIES) {
            float top[QUERIES], total[QUERIES] = {};
            std::fill_n(top, QUERIES, MASKED / 2);
            std::fill(out.begin(), out.end(), 0.f);
            each_tile(first, [&](int key, int count) {
                absorb(scores, count, &values[key * dim], dim, top, total, out.data());
            });
            for (int i = 0; i < std::min(QUERIES, length - first); i++) {
                T* to = row(p.out, first + i);
                float share = 1 / total[i];
                for (int d = 0; d < p.dim; d++) write(to[d], out[d * QUERIES + i] * share);
                log_sum(first + i) = top[i] + std::log2(total[i]);
            }
        }
    }

    // grad_k and grad_v have a row for each query head; the caller sums each group.
    void backward() {
        Buffer grad_keys(keys.size()), grad_values(keys.size());
        Buffer queries(QUERIES * dim), grads(queries), grad_columns(queries), grad_queries(queries);
        alignas(64) float grad_scores[KEYS * QUERIES];
        for (int first = 0; first < length; first += QUERIES) {
            int rows = std::min(QUERIES, length - first);
            gather(queries.data(), dim, 1, p.q, first, scale);
            gather(grads.data(), dim, 1, p.grad_out, first, 1);
            gather(grad_columns.data(), 1, QUERIES, p.grad_out, first, 1);
            gather(grad_queries.data(), 1, QUERIES, p.out, first, 1);
            float log_sums[QUERIES] = {}, along[QUERIES] = {};
            for (int i = 0; i < rows; i++) log_sums[i] = log_sum(first + i);
            for (int d = 0; d < p.dim; d++)
                for (int i = 0; i < QUERIES; i++) along[i] += grad_queries[d * QUERIES + i] * grad_columns[d * QUERIES + i];
            std::fill(grad_queries.begin(), grad_queries.end(), 0.f);
            each_tile(first, [&](int key, int count) {
                product<false>(grad_scores, &values[key * dim], dim, 1, grad_columns.data(), count, QUERIES, dim);
                for (int j = 0; j < count; j++)
                    for (int i = 0; i < QUERIES; i += LANES) {
                        Floats &score = at(scores + j * QUERIES + i), &grad = at(grad_scores + j * QUERIES + i);
                        score = power_of_two(score - at(log_sums + i));
                        grad = score * (grad - at(along + i));
                    }
                product<true>(&grad_values[key * dim], scores, QUERIES, 1, grads.data(), count, dim, rows);
                product<true>(&grad_keys[key * dim], grad_scores, QUERIES, 1, queries.data(), count, dim, rows);
                product<true>(grad_queries.data(), &keys[key * dim], 1, dim, grad_scores, dim, QUERIES, count);
            });
            for (int i = 0; i < rows; i++) {
                T* to = row(p.grad_q, first + i);
                for (int d = 0; d < p.dim; d++) write(to[d], grad_queries[d * QUERIES + i] * scale);
            }
        }
        for (int t = 0; t < length; t++) {
            T *k = row(p.grad_k, t), *v = row(p.grad_v, t);
            for (int d = 0; d < p.dim; d++) write(k[d], grad_keys[t * dim + d]), write(v[d], grad_values[t * dim + d]);
        }
    }
};

template <typename T>
static void all_heads(const Problem& p) {
#pragma omp parallel for schedule(dynamic) num_threads(p.threads)
    for (int item = 0; item < p.sequences * p.heads; item++) {
        Head<T> head(p, item / p.heads, item % p.heads);
        p.grad_out ? head.backward() : head.forward();
    }
}

// The forward pass, or with grad_out the backward pass.
extern "C" void attention(const Problem* p) { p->bfloat ? all_heads<BFloat>(*p) : all_heads<float>(*p); }

template <typename T>
static void all_rows(T* logits, const int64_t* targets, float* losses, int rows, int size, int threads) {
#pragma omp parallel num_threads(threads)
    {
        Buffer scratch(round_up(size, LANES));
        float* p = scratch.data();
#pragma omp for
        for (int r = 0; r < rows; r++) {
            T* row = logits + int64_t(r) * size;
            for (int i = 0; i < size; i++) p[i] = read(row[i]);
            std::fill(p + size, p + scratch.size(), MASKED);
            Floats highs = at(p), sums = {};
            for (int i = 0; i < size; i += LANES) highs = larger(highs, at(p + i));
            float high = highs[0], total = 0, chosen = p[targets[r]];
            for (int i = 0; i < LANES; i++) high = std::max(high, highs[i]);
            for (int i = 0; i < size; i += LANES) sums += at(p + i) = power_of_two((at(p + i) - high) * LOG2E);
            for (int i = 0; i < LANES; i++) total += sums[i];
            losses[r] = high - chosen + std::log(total);
            p[targets[r]] -= total;
            float share = 1 / total;
            for (int i = 0; i < size; i++) write(row[i], p[i] * share);
        }
    }
}

// Each row's loss. Its logits are replaced by their gradient.
extern "C" void cross_entropy(void* logits, const int64_t* targets, float* losses, int rows, int size, int bfloat, int threads) {
    bfloat ? all_rows(static_cast<BFloat*>(logits), targets, losses, rows, size, threads)
           : all_rows(static_cast<float*>(logits), targets, losses, rows, size, threads);
}

// A narrow head, its loss and both gradients. Logits would cost more to move than to compute, so each tile is used
// while it is in the cache: the gradient by `hidden` is attention over the head's rows. `held` has room for the
// logits of `rows` rounded up to QUERIES. `size` is a multiple of KEYS, and `dim` of QUERIES.
extern "C" void narrow_head(const float* hidden, const float* head, const int64_t* targets, const float* scales,
                            float* held, float* losses, float* grad_hidden, float* grad_head, int rows, int size,
                            int dim, int threads) {
    int padded = round_up(rows, QUERIES);
    Buffer tops(size / KEYS * padded), log_sums(padded), gains(padded), panels(padded * dim);
#pragma omp parallel num_threads(threads)
    {
        Buffer columns(dim * QUERIES), out(dim * QUERIES), grad_logits(KEYS * padded);
        alignas(64) float sums[KEYS * QUERIES];
#pragma omp for schedule(dynamic)
        for (int first = 0; first < rows; first += QUERIES) {
            int count = std::min(QUERIES, rows - first);
            float top[QUERIES], total[QUERIES] = {};
            std::fill_n(top, QUERIES, MASKED / 2);
            std::fill(out.begin(), out.end(), 0.f);
            for (int i = 0; i < QUERIES; i++)
                for (int d = 0; d < dim; d++) {
                    float x = i < count ? hidden[(first + i) * dim + d] : 0;
                    columns[d * QUERIES + i] = x * LOG2E;
                    panels[d / QUERIES * QUERIES * padded + (first + i) * QUERIES + d % QUERIES] = x;
                }
            for (int64_t key = 0; key < size; key += KEYS) {
                product<false>(sums, head + key * dim, dim, 1, columns.data(), KEYS, QUERIES, dim);
                absorb(sums, KEYS, head + key * dim, dim, top, total, out.data());
                std::copy_n(sums, KEYS * QUERIES, held + key * padded + first * KEYS);
                std::copy_n(top, QUERIES, &tops[key / KEYS * padded + first]);
            }
            for (int i = 0, r = first; i < count; i++, r++) {
                const float* chosen = head + targets[r] * dim;
                float logit = 0;
                for (int d = 0; d < dim; d++) {
                    logit += hidden[r * dim + d] * chosen[d];
                    grad_hidden[r * dim + d] = (out[d * QUERIES + i] / total[i] - chosen[d]) * scales[r];
                }
                log_sums[r] = top[i] + std::log2(total[i]), gains[r] = scales[r];
                losses[r] = log_sums[r] / LOG2E - logit;
            }
        }
#pragma omp for schedule(dynamic)
        for (int64_t key = 0; key < size; key += KEYS) {
            for (int r = 0; r < padded; r += LANES) {
                Floats gain = power_of_two(at(&tops[key / KEYS * padded + r]) - at(&log_sums[r])) * at(&gains[r]);
                int first = r / QUERIES * QUERIES;
                float* from = held + key * padded + first * KEYS + r - first;
                for (int j = 0; j < KEYS; j++) at(&grad_logits[j * padded + r]) = at(from + j * QUERIES) * gain;
            }
            for (int r = 0; r < rows; r++)
                if (targets[r] / KEYS == key / KEYS) grad_logits[(targets[r] - key) * padded + r] -= scales[r];
            for (int d = 0; d < dim; d += QUERIES) {
                product<false>(sums, grad_logits.data(), padded, 1, &panels[d * padded], KEYS, QUERIES, rows);
                for (int j = 0; j < KEYS; j++)
                    for (int i = 0; i < QUERIES; i += LANES) at(grad_head + (key + j) * dim + d + i) += at(sums + j * QUERIES + i);
            }
        }
    }
}

template <typename T>
static void all_groups(const uint8_t* __restrict codes, const float* scales, const float* biases, T* __restrict out,
                       int64_t groups, int size, int bits, int threads) {
#pragma omp parallel for num_threads(threads)
    for (int64_t g = 0; g < groups; g++) {
        const uint8_t* from = codes + g * size * bits / 8;
        T* to = out + g * size;
        float scale = scales[g], bias = biases[g];
        if (bits == 8)
            for (int i = 0; i < size; i++) write(to[i], from[i] * scale + bias);
        else
            for (int i = 0; i < size / 2; i++)
                write(to[2 * i], (from[i] & 15) * scale + bias), write(to[2 * i + 1], (from[i] >> 4) * scale + bias);
    }
}

// A matrix from its 4 or 8-bit codes.
extern "C" void unpack(const uint8_t* codes, const float* scales, const float* biases, void* out, int groups, int size,
                       int bits, int bfloat, int threads) {
    bfloat ? all_groups(codes, scales, biases, static_cast<BFloat*>(out), groups, size, bits, threads)
           : all_groups(codes, scales, biases, static_cast<float*>(out), groups, size, bits, threads);
}

// out = weights @ x. Generating a token reads every weight once, so their 16 bits are widened only in registers.
extern "C" void matvec(const BFloat* weights, const float* x, float* out, int rows, int columns, int threads) {
    typedef uint32_t Pairs __attribute__((vector_size(LANES * 4), aligned(2), may_alias));
    int whole = columns / (2 * LANES) * LANES;  // pairs that fill vectors
    Buffer evens(whole), odds(whole);
    for (int i = 0; i < whole; i++) evens[i] = x[2 * i], odds[i] = x[2 * i + 1];
#pragma omp parallel for num_threads(threads)
    for (int r = 0; r < rows; r++) {
        const BFloat* row = weights + int64_t(r) * columns;
        Floats low = {}, high = {};
        for (int i = 0; i < whole; i += LANES) {
            __builtin_prefetch(row + 2 * i + 1024);
            Pairs pairs = *reinterpret_cast<const Pairs*>(row + 2 * i);
            low += (Floats)(pairs << 16) * at(&evens[i]), high += (Floats)(pairs & 0xffff0000) * at(&odds[i]);
        }
        float sum = 0;
        for (int i = 0; i < LANES; i++) sum += low[i] + high[i];
        for (int i = 2 * whole; i < columns; i++) sum += read(row[i]) * x[i];
        out[r] = sum;
    }
}
