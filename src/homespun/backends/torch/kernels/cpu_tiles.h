// Matrix products of tiles that fit in the cache, and the packing of their operands.
//
// An operand is made of 32-bit words, which are held as floats. A word is one float32. Where the processor multiplies
// bfloat16 faster, it can also be a pair of those, which are neighbours along the axis that the product sums over.

#pragma once

#include "cpu_vectors.h"

// How many numbers of type T go into a word. On Intel's processors with AMX, pairs are no faster than float32.
template <typename T>
constexpr int PER_WORD = 1;

#if defined(__AVX512BF16__) && !defined(__AMX_BF16__)
template <>
constexpr int PER_WORD<BFloat> = 2;

// Word i is lane i of `a` and of `b`, rounded to bfloat16.
INLINE Floats paired(Floats a, Floats b) {
    Words lanes = lane_numbers(EachLane{});
    return (Floats)_mm512_permutexvar_epi16((__m512i)(lanes | (lanes + 16) << 16), (__m512i)_mm512_cvtne2ps_pbh(b, a));
}

// Up to LANES words, from `count` numbers.
INLINE Floats load_pairs(const BFloat* from, int count) {
    return (Floats)(count >= 2 * LANES ? _mm512_loadu_si512(from) : _mm512_maskz_loadu_epi16((1u << count) - 1, from));
}

INLINE Floats add_pair_products(Floats sum, Floats a, Floats b) {
    return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
}
#else  // these are named only where PER_WORD is 2
Floats paired(Floats a, Floats b);
Floats load_pairs(const BFloat* from, int count);
Floats add_pair_products(Floats sum, Floats a, Floats b);
#endif

// ---- Packing

// The lanes of `a` and `b` in turn, from lane FIRST of each.
template <int FIRST, int... I>
INLINE Floats interleaved(Floats a, Floats b, std::integer_sequence<int, I...>) {
    return shuffle<(FIRST + I / 2 + I % 2 * LANES)...>(a, b);
}

// Transposes a square of LANES vectors, by shuffling its two halves together as one would a deck of cards.
INLINE void transpose(Floats* x) {
#pragma GCC unroll 4
    for (int round = 1; round < LANES; round *= 2) {
        Floats next[LANES];
#pragma GCC unroll 8
        for (int i = 0; i < LANES / 2; i++) {
            next[2 * i] = interleaved<0>(x[i], x[i + LANES / 2], EachLane{});
            next[2 * i + 1] = interleaved<LANES / 2>(x[i], x[i + LANES / 2], EachLane{});
        }
#pragma GCC unroll 16
        for (int i = 0; i < LANES; i++) x[i] = next[i];
    }
}

enum Pairs { ALONG_ROWS, ACROSS_ROWS };  // where the source has the numbers that share a word
enum Order { STRAIGHT, TRANSPOSED };

// Copies a matrix to rows of words that are `stride` apart. `row(i)` points to its row i, of type T.
// Both axes are padded with zeros to a multiple of LANES words.
template <typename T, Pairs PAIRS, Order ORDER, typename Row>
static void pack(float* to, int stride, Row row, int rows, int columns) {
    constexpr int DOWN = PAIRS == ACROSS_ROWS ? PER_WORD<T> : 1, ALONG = PER_WORD<T> / DOWN;
    auto pack_square = [&](int i, int j, int rows_left, int count) __attribute__((always_inline)) {
        auto load = [&](int r) __attribute__((always_inline)) {
            if (r >= rows_left) return Floats{};
            const T* from = row(i * DOWN + r) + j * ALONG;
            if constexpr (ALONG == 2)
                return load_pairs(from, count);
            else
                return widened(from, count);
        };
        Floats words[LANES];
#pragma GCC unroll 16
        for (int r = 0; r < LANES; r++) {
            if constexpr (DOWN == 2)
                words[r] = paired(load(2 * r), load(2 * r + 1));
            else
                words[r] = load(r);
        }
        if (ORDER == TRANSPOSED) transpose(words);
        float* corner = ORDER == TRANSPOSED ? to + j * stride + i : to + i * stride + j;
#pragma GCC unroll 16
        for (int r = 0; r < LANES; r++) vector_at(corner + r * stride) = words[r];
    };
    for (int i = 0; i * DOWN < rows; i += LANES)
        for (int j = 0; j * ALONG < columns; j += LANES) {
            int rows_left = rows - i * DOWN, count = columns - j * ALONG;
            if (rows_left >= LANES * DOWN && count >= LANES * ALONG)
                pack_square(i, j, LANES * DOWN, LANES * ALONG);  // the compiler leaves out the tests of the edges
            else
                pack_square(i, j, rows_left, count);
        }
}

// ---- Products

// c[m][n] = sum over k of a[m * a_row + k * a_step] * b[k][n], for ROWS rows and VECTORS vectors of columns.
// `a` and `b` are words of type T. With ADD, the sum is added to c. The rows of b and c are `width` apart.
// PREFETCH asks for the rows of `a` that follow, a line at a time.
template <int ROWS, int VECTORS, bool ADD, typename T, bool PREFETCH = false>
static inline void matmul_tile(float* c, const float* a, int64_t a_row, int a_step, const float* b, int width,
                               int depth) {
    Floats sum[ROWS][VECTORS] = {};
#pragma GCC unroll 2
    for (int k = 0; k < depth; k++, a += a_step, b += width) {
        if (PREFETCH) __builtin_prefetch(a + (ROWS + k % (ROWS <= 8 ? 8 : 16)) * a_row);
        Floats row[VECTORS];
#pragma GCC unroll 4
        for (int n = 0; n < VECTORS; n++) row[n] = load_once(b + n * LANES);
#pragma GCC unroll 12
        for (int m = 0; m < ROWS; m++) {
            Floats factor = (Floats)(Words{} + *reinterpret_cast<const Word*>(a + m * a_row));
#pragma GCC unroll 4
            for (int n = 0; n < VECTORS; n++) {
                if constexpr (PER_WORD<T> == 2)
                    sum[m][n] = add_pair_products(sum[m][n], row[n], factor);
                else
                    sum[m][n] += factor * row[n];
            }
        }
    }
#pragma GCC unroll 12
    for (int m = 0; m < ROWS; m++)
#pragma GCC unroll 4
        for (int n = 0; n < VECTORS; n++) {
            Floats& to = vector_at(c + m * width + n * LANES);
            to = ADD ? to + sum[m][n] : sum[m][n];
        }
}

// The same for any multiple of 8 rows, and `width` columns, a multiple of LANES.
template <bool ADD, typename T = float>
static inline void matmul(float* c, const float* a, int a_row, int a_step, float* b, int rows, int width, int depth) {
    int n = 0;
    for (; n + QUERIES <= width; n += QUERIES) {
        int m = 0;
        // With AVX2, four rows make eight sums, which are too few to hide a product's latency.
        for (; TILE_VECTORS == 2 && m < rows / 12 * 12; m += 6)
            matmul_tile<6, TILE_VECTORS, ADD, T>(c + m * width + n, a + m * a_row, a_row, a_step, b + n, width, depth);
        for (; m < rows; m += 4)
            matmul_tile<4, TILE_VECTORS, ADD, T>(c + m * width + n, a + m * a_row, a_row, a_step, b + n, width, depth);
    }
    for (; n < width; n += LANES)
        for (int m = 0; m < rows; m += 8)
            matmul_tile<8, 1, ADD, T>(c + m * width + n, a + m * a_row, a_row, a_step, b + n, width, depth);
}
