// Elementary functions of vectors, to within a few units in the last place. NaN and infinity go
// through them as through the C library's.

#pragma once

#include <cmath>
#include <limits>

#include "vectors.h"

constexpr Real INFINITE = std::numeric_limits<Real>::infinity();
constexpr Real NOT_A_NUMBER = std::numeric_limits<Real>::quiet_NaN();
constexpr int MANTISSA_BITS = std::numeric_limits<Real>::digits - 1;
constexpr Bits EXPONENT_BIAS = std::numeric_limits<Real>::max_exponent - 1;
constexpr Bits SIGN_BIT = std::numeric_limits<Bits>::min();
// Adding this rounds a number to an integer, which is then in the low bits of the sum.
constexpr Real ROUNDER = 1.5 * (Bits(1) << MANTISSA_BITS);
// log(2) in two parts. Multiples of the first are exact.
constexpr Real LN2_HIGH = 0.693359375, LN2_LOW = -2.121944400546905827679e-4;

template <typename Function, typename... Vecs>
INLINE Vec each_lane(Function function, Vecs... x) {
    Vec y;
    for (int lane = 0; lane < LANES; ++lane) y[lane] = function(x[lane]...);
    return y;
}
#define EACH_LANE(function, ...) each_lane([](auto... x) { return function(x...); }, __VA_ARGS__)

INLINE Vec magnitude(Vec x) { return (Vec)((Ints)x & ~SIGN_BIT); }
INLINE Vec with_sign(Vec x, Vec of) { return (Vec)((Ints)x | ((Ints)of & SIGN_BIT)); }
INLINE Vec truth(Ints condition) { return condition ? splat(1) : Vec{}; }
INLINE Vec maximum(Vec a, Vec b) { return (a > b) | (a != a) ? a : b; }
INLINE Vec minimum(Vec a, Vec b) { return (a < b) | (a != a) ? a : b; }
INLINE Vec relu(Vec x) { return x < Real(0) ? Vec{} : x; }
INLINE Vec square_root(Vec x) { return EACH_LANE(std::sqrt, x); }

// The sum of coefficient(i) * x^i, for i from FIRST to below END, over x^FIRST.
template <int END, double (*coefficient)(int), int FIRST = 0>
INLINE Vec series(Vec x) {
    constexpr Real constant = coefficient(FIRST);
    if constexpr (FIRST + 1 == END)
        return splat(constant);
    else
        return constant + x * series<END, coefficient, FIRST + 1>(x);
}

constexpr double inverse_factorial(int n) { return n ? inverse_factorial(n - 1) / n : 1; }
constexpr double alternating(int i) { return i % 2 ? -1 : 1; }
constexpr double sine_term(int i) { return alternating(i) * inverse_factorial(2 * i + 1); }
constexpr double cosine_term(int i) { return alternating(i) * inverse_factorial(2 * i); }
constexpr double atanh_term(int i) { return 2.0 / (2 * i + 1); }
constexpr double erf_term(int i) {
    return 1.1283791670955126 * alternating(i) * inverse_factorial(i) / (2 * i + 1);
}

// Splits exp(x) into 2^n (1 + rest).
INLINE Vec exp_parts(Vec x, Ints& n) {
    const Vec shifted = x * Real(1.4426950408889634) + ROUNDER, whole = shifted - ROUNDER;
    const Vec r = x - whole * LN2_HIGH - whole * LN2_LOW;
    n = (Ints)shifted - (Ints)splat(ROUNDER);
    return r * series<SINGLE ? 8 : 14, inverse_factorial, 1>(r);
}

INLINE Vec power_of_two(Ints n) { return (Vec)((n + EXPONENT_BIAS) << MANTISSA_BITS); }

INLINE Vec exponential(Vec x) {
    constexpr Real LIMIT = SINGLE ? 110 : 760;  // Past this, the result is 0 or infinite.
    Ints n;
    const Vec rest = exp_parts(x > LIMIT ? splat(LIMIT) : x < -LIMIT ? Vec{} : x, n);
    // Two factors, because 2^n itself may be out of range.
    return x < -LIMIT ? Vec{} : (1 + rest) * power_of_two(n >> 1) * power_of_two(n - (n >> 1));
}

// exp(x) - 1, for |x| up to 80.
INLINE Vec moderate_expm1(Vec x) {
    Ints n;
    const Vec rest = exp_parts(x, n), scale = power_of_two(n);
    return scale * rest + (scale - 1);
}

INLINE Vec exp_minus_one(Vec x) {
    return magnitude(x) < Real(40) ? moderate_expm1(x) : exponential(x) - 1;
}

INLINE Vec hyperbolic_tangent(Vec x) {
    const Vec a = magnitude(x), e = moderate_expm1(a > Real(20) ? splat(40) : a + a);
    return with_sign(e / (e + 2), x);
}

INLINE Vec sigmoid(Vec x) { return 1 / (1 + exponential(-x)); }

INLINE Vec logarithm(Vec x) {
    const Ints subnormal = x < std::numeric_limits<Real>::min();
    const Ints bits = (Ints)(subnormal ? x * Real(Bits(1) << MANTISSA_BITS) : x);
    // x is m 2^n, with m between the square roots of 1/2 and 2. Then log(m) is 2 atanh(r).
    const Ints n = (bits - (Ints)splat(0.7071067811865476)) >> MANTISSA_BITS;
    const Vec m = (Vec)(bits - (n << MANTISSA_BITS)), r = (m - 1) / (m + 1);
    const Vec whole = (Vec)(n - (subnormal & MANTISSA_BITS) + (Ints)splat(ROUNDER)) - ROUNDER;
    const Vec y =
        whole * LN2_HIGH + (r * series<SINGLE ? 5 : 11, atanh_term>(r * r) + whole * LN2_LOW);
    const Vec special = x == Real(0) ? splat(-INFINITE) : x < Real(0) ? splat(NOT_A_NUMBER) : x;
    return (x > Real(0)) & (x < INFINITE) ? y : special;
}

INLINE Vec log_one_plus(Vec x) {
    const Vec sum = 1 + x, y = logarithm(sum);
    // The second term puts back what rounding took from the sum.
    return (sum > Real(0)) & (sum < INFINITE) ? y + (x - (sum - 1)) / sum : y;
}

// The sine of x plus QUARTERS quarter turns.
template <int QUARTERS>
INLINE Vec sine(Vec x) {
    if (!(total(magnitude(x)) < 8192))  // Too large for the reduction below, or not finite.
        return QUARTERS ? EACH_LANE(std::cos, x) : EACH_LANE(std::sin, x);
    const Vec shifted = x * Real(0.6366197723675814) + ROUNDER, n = shifted - ROUNDER;
    const Vec r = SINGLE ? x - n * Real(1.5703125) - n * Real(4.837512969970703e-4) -
                               n * Real(7.549789954891882e-8)
                         : x - n * Real(1.5707963267341256) - n * Real(6.077100506303966e-11) -
                               n * Real(2.0222662487959506e-21);
    const Ints quarter = (Ints)shifted + QUARTERS;
    const Vec y = (quarter & 1) != 0 ? series<SINGLE ? 6 : 10, cosine_term>(r * r)
                                     : r * series<SINGLE ? 5 : 9, sine_term>(r * r);
    return (quarter & 2) != 0 ? -y : y;
}

// Abramowitz and Stegun, 7.1.26. Its error is below 1.5e-7.
constexpr double erfc_term(int i) {
    constexpr double TERMS[] = {.254829592, -.284496736, 1.421413741, -1.453152027, 1.061405429};
    return TERMS[i];
}

INLINE Vec error_function(Vec x) {
    if constexpr (!SINGLE) return EACH_LANE(std::erf, x);
    const Vec a = magnitude(x), t = 1 / (1 + Real(0.3275911) * a);
    const Vec large =
        1 - t * series<5, erfc_term>(t) * exponential(a > Real(5) ? splat(-25) : -a * a);
    return a < Real(0.5) ? x * series<6, erf_term>(x * x) : with_sign(large, x);
}

// The gamma functions move x up by SHIFT, to where Stirling's series converges quickly.
constexpr int SHIFT = SINGLE ? 6 : 12, STIRLING_TERMS = SINGLE ? 4 : 7;
constexpr double PI = 3.141592653589793;

constexpr double bernoulli_number(int i) {  // B(2), B(4) and so on.
    constexpr double TERMS[] = {1. / 6, -1. / 30, 1. / 42, -1. / 30, 5. / 66, -691. / 2730, 7. / 6};
    return TERMS[i];
}
constexpr double digamma_term(int i) { return bernoulli_number(i) / (2 * i + 2); }

// The C library's `lgamma` would write the sign to a global variable.
inline Real log_gamma(Real x) {
    int sign;
    return SINGLE ? lgammaf_r(x, &sign) : lgamma_r(x, &sign);
}

// For x up to 0, these two reflect the value at 1 - x.
INLINE Vec digamma(Vec x) {
    Vec z = x > Real(0) ? x : 1 - x, y{};
    for (int i = 0; i < SHIFT; ++i, z += 1) y -= 1 / z;
    const Vec r = 1 / z;
    y += logarithm(z) - r / 2 - r * r * series<STIRLING_TERMS, digamma_term>(r * r);
    if (total(truth(x <= Real(0))) == 0) return y;
    const auto reflect = [](Real x, Real y) -> Real {
        if (x == std::floor(x) && x <= 0) return x ? NOT_A_NUMBER : -1 / x;
        return x < 0 ? y - PI / std::tan(PI * (x - std::trunc(x))) : y;
    };
    return each_lane(reflect, x, y);
}

INLINE Vec trigamma(Vec x) {
    Vec z = x < Real(0) ? 1 - x : x, y{};
    for (int i = 0; i < SHIFT; ++i, z += 1) y += 1 / (z * z);
    const Vec r = 1 / z;
    y += r + r * r * (Real(0.5) + r * series<STIRLING_TERMS, bernoulli_number>(r * r));
    if (total(truth(x < Real(0))) == 0) return y;
    const Vec ratio = each_lane([](Real x) -> Real { return PI / std::sin(PI * x); }, x);
    return x < Real(0) ? ratio * ratio - y : y;
}
