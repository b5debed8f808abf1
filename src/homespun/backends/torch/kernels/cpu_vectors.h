// What the kernels for CPUs are made of: vectors and number formats.
//
// They are written with the compiler's vector types, so -march=native makes them AVX-512, AVX2 or NEON.

#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <new>
#include <utility>
#include <vector>
#ifdef __AVX512BF16__
#include <immintrin.h>
#endif

#define INLINE static inline __attribute__((always_inline))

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
typedef uint32_t Words __attribute__((vector_size(LANES * 4), aligned(2), may_alias));
typedef uint32_t Word __attribute__((aligned(2), may_alias));
typedef uint16_t Halves __attribute__((vector_size(LANES * 2), aligned(2), may_alias));
typedef uint16_t BFloat;
using EachLane = std::make_integer_sequence<int, LANES>;

constexpr BFloat QUIET_NAN = 0x7fc0;
constexpr int64_t MIN_SHARED = 1 << 15;  // fewer numbers would not repay waking the other threads

static inline Floats& vector_at(float* p) { return *reinterpret_cast<Floats*>(p); }
static inline Floats vector_max(Floats a, Floats b) { return a > b ? a : b; }
static inline int round_up(int n, int multiple) { return (n + multiple - 1) / multiple * multiple; }

// Left alone, GCC loads a vector again for each product that uses it, and the loads become the limit.
static inline Floats load_once(const float* p) {
    Floats x = *reinterpret_cast<const Floats*>(p);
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
    uint32_t bits;
    std::memcpy(&bits, &x, 4);
    to = x != x ? QUIET_NAN : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;  // to nearest, ties to even
}

// `widened` reads `count` numbers as float32, followed by zeros, and `store` writes that many. LANES is the most.
#ifdef __AVX512BF16__
// Whole vectors go without a mask, which on AMD's processors is twice as fast outside the cache.
INLINE Floats widened(const float* from, int count = LANES) {
    return count >= LANES ? _mm512_loadu_ps(from) : _mm512_maskz_loadu_ps((1 << count) - 1, from);
}
INLINE Floats widened(const BFloat* from, int count = LANES) {
    __m256i halves =
        count >= LANES ? _mm256_loadu_si256((__m256i*)from) : _mm256_maskz_loadu_epi16((1 << count) - 1, from);
    return (Floats)((Words)_mm512_cvtepu16_epi32(halves) << 16);
}

INLINE void store(float* to, Floats x, int count = LANES) {
    count >= LANES ? _mm512_storeu_ps(to, x) : _mm512_mask_storeu_ps(to, (1 << count) - 1, x);
}
INLINE void store(BFloat* to, Floats x, int count = LANES) {
    __m256i halves = (__m256i)_mm512_cvtneps_pbh(x);
    count >= LANES ? _mm256_storeu_si256((__m256i*)to, halves) : _mm256_mask_storeu_epi16(to, (1 << count) - 1, halves);
}
#else
template <typename T>
INLINE Floats widened(const T* from, int count = LANES) {
    if (count < LANES) {
        Floats x = {};
        for (int i = 0; i < count; i++) x[i] = to_float(from[i]);
        return x;
    }
    if (sizeof(T) == 4) return *reinterpret_cast<const Floats*>(from);
    return (Floats)(__builtin_convertvector(*reinterpret_cast<const Halves*>(from), Words) << 16);
}

template <typename T>
INLINE void store(T* to, Floats x, int count = LANES) {
    if (count < LANES) {
        for (int i = 0; i < count; i++) store(to[i], x[i]);
    } else if (sizeof(T) == 4) {
        *reinterpret_cast<Floats*>(to) = x;
    } else {
        Words bits = (Words)x;
        Words rounded = x != x ? Words{} + QUIET_NAN : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
        *reinterpret_cast<Halves*>(to) = __builtin_convertvector(rounded, Halves);
    }
}
#endif

// A matrix of either type. These are the fields of `_Matrix` in cpu.py, in its order.
struct Matrix {
    void* data;
    int64_t row_stride, column_stride;
    int32_t rows, columns, bfloat;

    // These two are for a column stride of 1. They take up to `count` numbers, and stop at the end of the row.
    __attribute__((always_inline)) Floats load(int64_t row, int column, int count = LANES) const {
        int64_t at = row * row_stride + column;
        count = std::min(count, columns - column);
        return bfloat ? widened((BFloat*)data + at, count) : widened((float*)data + at, count);
    }
    __attribute__((always_inline)) void store(int64_t row, int column, Floats x, int count = LANES) const {
        int64_t at = row * row_stride + column;
        count = std::min(count, columns - column);
        bfloat ? ::store((BFloat*)data + at, x, count) : ::store((float*)data + at, x, count);
    }
};

template <int... I>
INLINE Words lane_numbers(std::integer_sequence<int, I...>) {
    return Words{I...};
}

// Picks lanes from `a` followed by `b`.
template <int... I>
INLINE Floats shuffle(Floats a, Floats b) {
#ifdef __clang__
    return __builtin_shufflevector(a, b, I...);
#else
    return __builtin_shuffle(a, b, Ints{I...});
#endif
}

// The sums of neighbouring lanes: those of `a`, and then those of `b`.
template <int... I>
INLINE Floats pair_sums(Floats a, Floats b, std::integer_sequence<int, I...>) {
    return shuffle<(2 * I)...>(a, b) + shuffle<(2 * I + 1)...>(a, b);
}

// Lane i of the result is the sum of the lanes of x[FIRST + i], or zero from COUNT on.
template <int COUNT, int FIRST = 0, int SPAN = LANES>
INLINE Floats lane_sums(const Floats* x) {
    if constexpr (FIRST >= COUNT)
        return Floats{};
    else if constexpr (SPAN == 1)
        return x[FIRST];
    else
        return pair_sums(lane_sums<COUNT, FIRST, SPAN / 2>(x), lane_sums<COUNT, FIRST + SPAN / 2, SPAN / 2>(x),
                         EachLane{});
}

INLINE float lane_sum(Floats x) { return lane_sums<1>(&x)[0]; }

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
