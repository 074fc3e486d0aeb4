// Vectors of the program's one number type. They are GCC's and Clang's generic vectors, which
// become AVX-512, AVX2, SSE or NEON. The build defines REAL as float or double.

#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#if defined(__AVX__)
#include <immintrin.h>
#endif

#define ALWAYS_INLINE __attribute__((always_inline))
#define INLINE inline ALWAYS_INLINE

// GCC would otherwise load a vector again for each instruction that uses it.
#if defined(__AVX__)
#define IN_REGISTER(vector) asm("" : "+v"(vector))
#else
#define IN_REGISTER(vector)
#endif

using Real = REAL;
constexpr bool SINGLE = std::is_same_v<Real, float>;
using Bits = std::conditional_t<SINGLE, int32_t, int64_t>;

#if defined(__AVX512F__)
constexpr int VECTOR_BYTES = 64;
#elif defined(__AVX__)
constexpr int VECTOR_BYTES = 32;
#else
constexpr int VECTOR_BYTES = 16;
#endif
constexpr int LANES = VECTOR_BYTES / sizeof(Real);

typedef Real Vec __attribute__((vector_size(VECTOR_BYTES)));
typedef Bits Ints __attribute__((vector_size(VECTOR_BYTES)));
typedef Real Unaligned __attribute__((vector_size(VECTOR_BYTES), aligned(sizeof(Real))));

INLINE Vec splat(Real value) { return value - Vec{}; }
INLINE Vec load(const Real* from) { return *reinterpret_cast<const Unaligned*>(from); }
INLINE void store(Real* to, Vec value) { *reinterpret_cast<Unaligned*>(to) = value; }

template <int... LANE>
INLINE Ints lane_numbers(std::integer_sequence<int, LANE...>) {
    return Ints{LANE...};
}

// All bits are set in the first `count` lanes.
INLINE Ints first_lanes(int64_t count) {
    return lane_numbers(std::make_integer_sequence<int, LANES>()) < Bits(count);
}

// These two touch only the first `count` values. The other lanes are read as zero.
INLINE Vec load(const Real* from, int64_t count) {
#if defined(__AVX512F__)
    const unsigned mask = (1u << count) - 1;
    if constexpr (SINGLE) return (Vec)_mm512_maskz_loadu_ps(mask, from);
    return (Vec)_mm512_maskz_loadu_pd(mask, from);
#elif defined(__AVX__)
    const __m256i mask = (__m256i)first_lanes(count);
    if constexpr (SINGLE) return (Vec)_mm256_maskload_ps((const float*)from, mask);
    return (Vec)_mm256_maskload_pd((const double*)from, mask);
#else
    Vec value{};
    for (int lane = 0; lane < LANES; ++lane)
        if (lane < count) value[lane] = from[lane];
    return value;
#endif
}

INLINE void store(Real* to, Vec value, int64_t count) {
#if defined(__AVX512F__)
    const unsigned mask = (1u << count) - 1;
    if constexpr (SINGLE) return _mm512_mask_storeu_ps(to, mask, (__m512)value);
    _mm512_mask_storeu_pd(to, mask, (__m512d)value);
#else
    for (int lane = 0; lane < LANES; ++lane)
        if (lane < count) to[lane] = value[lane];
#endif
}

#if defined(__clang__)
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, Ints{__VA_ARGS__})
#endif

// The lanes of one half of a and of b, in turn.
template <int HALF, int... LANE>
INLINE Vec interleave(Vec a, Vec b, std::integer_sequence<int, LANE...>) {
    return SHUFFLE(a, b, (HALF * LANES / 2 + LANE / 2 + LANE % 2 * LANES)...);
}

template <int HALF>
INLINE Vec interleave(Vec a, Vec b) {
    return interleave<HALF>(a, b, std::make_integer_sequence<int, LANES>());
}

template <int DISTANCE, int... LANE>
INLINE Vec swap_lanes(Vec v, std::integer_sequence<int, LANE...>) {
    return SHUFFLE(v, v, (LANE ^ DISTANCE)...);
}

// Combines all the lanes of one vector into a number.
template <int DISTANCE = LANES / 2, typename Combine>
INLINE Real across_lanes(Vec v, Combine combine) {
    if constexpr (DISTANCE == 0) {
        return v[0];
    } else {
        const Vec other = swap_lanes<DISTANCE>(v, std::make_integer_sequence<int, LANES>());
        return across_lanes<DISTANCE / 2>(combine(v, other), combine);
    }
}

INLINE Real total(Vec v) {
    return across_lanes(v, [](Vec a, Vec b) { return a + b; });
}

INLINE void transpose(Vec (&rows)[LANES]) {
#pragma GCC unroll 4
    for (int step = 1; step < LANES; step *= 2) {
        Vec next[LANES];
#pragma GCC unroll 8
        for (int i = 0; i < LANES / 2; ++i) {
            next[2 * i] = interleave<0>(rows[i], rows[i + LANES / 2]);
            next[2 * i + 1] = interleave<1>(rows[i], rows[i + LANES / 2]);
        }
#pragma GCC unroll 16
        for (int i = 0; i < LANES; ++i) rows[i] = next[i];
    }
}
