// What the kernels for CPUs are made of: vectors, number formats and small matrix products.
//
// They are written with the compiler's vector types, so -march=native makes them AVX-512, AVX2 or NEON.

#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <new>
#include <vector>

// ---- Vectors and number formats

// LANES is the floats in a vector. A tile of a product is TILE_VECTORS vectors wide, and four rows of its sums must fit
// in the registers.
#if defined(__AVX512F__)
constexpr int LANES = 16, TILE_VECTORS = 4;
#elif defined(__AVX__)
constexpr int LANES = 8, TILE_VECTORS = 2;
#else
constexpr int LANES = 4, TILE_VECTORS = 4;
#endif
constexpr int QUERIES = LANES * TILE_VECTORS, KEYS = 64;  // the tile of scores that exists at one time
constexpr float LOG2E = 1.44269504089f;
constexpr float MASKED = -1e30f;  // finite, so that the difference of two masked scores is not NaN

typedef float Floats __attribute__((vector_size(LANES * 4), aligned(4), may_alias));
typedef int32_t Ints __attribute__((vector_size(LANES * 4)));
typedef uint16_t BFloat;

static inline Floats& vector_at(float* p) { return *reinterpret_cast<Floats*>(p); }
static inline Floats vector_max(Floats a, Floats b) { return a > b ? a : b; }
static inline int round_up(int n, int multiple) { return (n + multiple - 1) / multiple * multiple; }

// Left alone, GCC loads a vector again for each product that uses it, and the loads become the limit.
static inline Floats load_once(float* p) {
    Floats x = vector_at(p);
#ifdef __AVX__
    asm("" : "+v"(x));
#endif
    return x;
}

// A Buffer is zeros that start on a cache line, so that no vector lies across two.
template <typename T>
struct CacheAligned {
    using value_type = T;
    T* allocate(size_t count) { return static_cast<T*>(operator new(count * sizeof(T), std::align_val_t(64))); }
    void deallocate(T* p, size_t) { operator delete(p, std::align_val_t(64)); }
};
using Buffer = std::vector<float, CacheAligned<float>>;

static inline float to_float(float x) { return x; }
static inline float to_float(BFloat x) {
    uint32_t bits = uint32_t(x) << 16;
    float value;
    std::memcpy(&value, &bits, 4);
    return value;
}

static inline void store(float& to, float x) { to = x; }
static inline void store(BFloat& to, float x) {
    constexpr BFloat QUIET_NAN = 0x7fc0;
    uint32_t bits;
    std::memcpy(&bits, &x, 4);
    to = x != x ? QUIET_NAN : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;  // to nearest, ties to even
}

// The weights that share one scale, from their 4-bit or 8-bit codes.
template <typename T>
static inline void dequantize_group(const uint8_t* __restrict from, float scale, float bias, T* __restrict to, int size,
                                    int bits) {
    if (bits == 8) {
        for (int i = 0; i < size; i++) store(to[i], from[i] * scale + bias);
    } else {
        for (int i = 0; i < size / 2; i++) {
            store(to[2 * i], (from[i] & 15) * scale + bias);
            store(to[2 * i + 1], (from[i] >> 4) * scale + bias);
        }
    }
}

// 2^x for x up to about 0, as 2^(the nearest integer) times a polynomial in the remainder.
// Tiny results become 0, as subnormal numbers would slow every later product.
static inline Floats power_of_two(Floats x) {
    const float shift = 12582912.f;  // 1.5 * 2^23: adding it leaves the nearest integer in the low bits
    Floats shifted = x + shift;
    Floats f = x - (shifted - shift);
    // The coefficients are close to those of the Taylor series, ln(2)^n / n!.
    Floats p = f * 1.5403530e-4f + 1.3390863e-3f;
    p = (((p * f + 9.6181291e-3f) * f + 5.5503571e-2f) * f + 2.4022651e-1f) * f + 6.9314719e-1f;
    Floats whole = (Floats)(((Ints)shifted + 127) << 23);  // the integer, moved into a float's exponent
    return x < -64.f ? Floats{} : (p * f + 1.f) * whole;
}

static inline Floats sigmoid(Floats x) {
    Floats small = power_of_two(vector_max(x, -x) * -LOG2E);  // exp(-|x|)
    return (x > 0.f ? Floats{} + 1.f : small) / (small + 1.f);
}

// ---- Matrix products

// c[m][n] = sum over k of a[m * a_row + k * a_step] * b[k][n], for ROWS rows and VECTORS vectors of columns.
// With ADD, the sum is added to c. The rows of b and c are `width` apart.
template <int ROWS, int VECTORS, bool ADD>
static inline void matmul_tile(float* c, const float* a, int a_row, int a_step, float* b, int width, int depth) {
    Floats sum[ROWS][VECTORS] = {};
#pragma GCC unroll 2
    for (int k = 0; k < depth; k++) {
        Floats row[VECTORS];
#pragma GCC unroll 4
        for (int n = 0; n < VECTORS; n++) row[n] = load_once(b + k * width + n * LANES);
#pragma GCC unroll 8
        for (int m = 0; m < ROWS; m++)
#pragma GCC unroll 4
            for (int n = 0; n < VECTORS; n++) sum[m][n] += a[m * a_row + k * a_step] * row[n];
    }
#pragma GCC unroll 8
    for (int m = 0; m < ROWS; m++)
#pragma GCC unroll 4
        for (int n = 0; n < VECTORS; n++) {
            Floats& to = vector_at(c + m * width + n * LANES);
            to = ADD ? to + sum[m][n] : sum[m][n];
        }
}

// The same for any multiple of 8 rows, and `width` columns, a multiple of LANES.
template <bool ADD>
static inline void matmul(float* c, const float* a, int a_row, int a_step, float* b, int rows, int width, int depth) {
    int n = 0;
    for (; n + QUERIES <= width; n += QUERIES) {
        int m = 0;
        // With AVX2, four rows make eight sums, which are too few to hide a product's latency.
        for (; TILE_VECTORS == 2 && m < rows / 12 * 12; m += 6)
            matmul_tile<6, TILE_VECTORS, ADD>(c + m * width + n, a + m * a_row, a_row, a_step, b + n, width, depth);
        for (; m < rows; m += 4)
            matmul_tile<4, TILE_VECTORS, ADD>(c + m * width + n, a + m * a_row, a_row, a_step, b + n, width, depth);
    }
    for (; n < width; n += LANES)
        for (int m = 0; m < rows; m += 8)
            matmul_tile<8, 1, ADD>(c + m * width + n, a + m * a_row, a_row, a_step, b + n, width, depth);
}
