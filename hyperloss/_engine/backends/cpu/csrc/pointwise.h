// Elementwise operations. The result is contiguous along a row; an operand is too, or is constant.

#pragma once

#include "functions.h"
#include "instruction.h"

// The name of each operation, its number of operands, and its value in a, b and c.
#define POINTWISE(X)                                     \
    X(copy, 1, a)                                        \
    X(abs, 1, magnitude(a))                              \
    X(sign, 1, truth(a > Real(0)) - truth(a < Real(0)))  \
    X(relu, 1, relu(a))                                  \
    X(sqrt, 1, square_root(a))                           \
    X(rsqrt, 1, 1 / square_root(a))                      \
    X(exp, 1, exponential(a))                            \
    X(expm1, 1, exp_minus_one(a))                        \
    X(log, 1, logarithm(a))                              \
    X(log1p, 1, log_one_plus(a))                         \
    X(tanh, 1, hyperbolic_tangent(a))                    \
    X(sigmoid, 1, sigmoid(a))                            \
    X(silu, 1, a* sigmoid(a))                            \
    X(erf, 1, error_function(a))                         \
    X(gelu, 1, a* normal_cdf(a))                         \
    X(gelu_tanh, 1, a* tanh_cdf(a))                      \
    X(sin, 1, sine<0>(a))                                \
    X(cos, 1, sine<1>(a))                                \
    X(floor, 1, EACH_LANE(std::floor, a))                \
    X(ceil, 1, EACH_LANE(std::ceil, a))                  \
    X(trunc, 1, EACH_LANE(std::trunc, a))                \
    X(round, 1, EACH_LANE(std::nearbyint, a))            \
    X(log2, 1, EACH_LANE(std::log2, a))                  \
    X(log10, 1, EACH_LANE(std::log10, a))                \
    X(tan, 1, EACH_LANE(std::tan, a))                    \
    X(asin, 1, EACH_LANE(std::asin, a))                  \
    X(acos, 1, EACH_LANE(std::acos, a))                  \
    X(atan, 1, EACH_LANE(std::atan, a))                  \
    X(sinh, 1, EACH_LANE(std::sinh, a))                  \
    X(cosh, 1, EACH_LANE(std::cosh, a))                  \
    X(asinh, 1, EACH_LANE(std::asinh, a))                \
    X(acosh, 1, EACH_LANE(std::acosh, a))                \
    X(atanh, 1, EACH_LANE(std::atanh, a))                \
    X(erfc, 1, EACH_LANE(std::erfc, a))                  \
    X(lgamma, 1, EACH_LANE(log_gamma, a))                \
    X(digamma, 1, digamma(a))                            \
    X(trigamma, 1, trigamma(a))                          \
    X(add, 2, a + b)                                     \
    X(add_relu, 2, relu(a + b))                          \
    X(sub, 2, a - b)                                     \
    X(mul, 2, a* b)                                      \
    X(div, 2, a / b)                                     \
    X(pow, 2, EACH_LANE(std::pow, a, b))                 \
    X(atan2, 2, EACH_LANE(std::atan2, a, b))             \
    X(fmod, 2, EACH_LANE(std::fmod, a, b))               \
    X(maximum, 2, maximum(a, b))                         \
    X(minimum, 2, minimum(a, b))                         \
    X(eq, 2, truth(a == b))                              \
    X(ne, 2, truth(a != b))                              \
    X(lt, 2, truth(a < b))                               \
    X(le, 2, truth(a <= b))                              \
    X(relu_backward, 2, b <= Real(0) ? Vec{} : a)        \
    X(tanh_backward, 2, a * (1 - b * b))                 \
    X(sigmoid_backward, 2, a * (1 - b) * b)              \
    X(silu_backward, 2, a* silu_derivative(b))           \
    X(gelu_backward, 2, a* gelu_derivative(b))           \
    X(gelu_tanh_backward, 2, a* gelu_tanh_derivative(b)) \
    X(where, 3, a != Real(0) ? b : c)                    \
    X(multiply_add, 3, a* b + c)                         \
    X(multiply_add_relu, 3, relu(a* b + c))              \
    X(multiply_twice, 3, a * b * c)

INLINE Vec silu_derivative(Vec x) {
    const Vec s = sigmoid(x);
    return s * (1 + x * (1 - s));
}

INLINE Vec normal_cdf(Vec x) {
    return Real(0.5) * (1 + error_function(x * Real(0.7071067811865476)));
}

INLINE Vec gelu_derivative(Vec x) {
    return normal_cdf(x) + x * Real(0.3989422804014327) * exponential(Real(-0.5) * x * x);
}

// The approximation of that distribution by tanh. (1 + tanh(u)) / 2 is sigmoid(2 u).
constexpr Real GELU_SCALE = 2 * 0.7978845608028654, GELU_CUBIC = 0.044715;

INLINE Vec tanh_cdf(Vec x) {
    const Vec u = GELU_SCALE * x * (1 + GELU_CUBIC * x * x);
    return u < Real(-40) ? Vec{}
                         : 1 / (2 + moderate_expm1(magnitude(u) > Real(40) ? splat(-40) : -u));
}

INLINE Vec gelu_tanh_derivative(Vec x) {
    const Vec s = tanh_cdf(x);
    return s + x * s * (1 - s) * GELU_SCALE * (1 + 3 * GELU_CUBIC * x * x);
}

// Reads along the rows of one operand.
template <bool CONSTANT>
struct RowReader {
    const Real* data;
    int64_t stride;

    INLINE Vec at(int64_t i) const { return CONSTANT ? splat(*data) : load(data + i); }
    INLINE Vec at(int64_t i, int64_t count) const {
        return CONSTANT ? splat(*data) : load(data + i, count);
    }
};

template <typename Operation, typename... Readers>
bool pointwise_rows(const Instruction& instruction, const Matrix* operands, Readers... readers) {
    constexpr int NEXT = 1 + sizeof...(Readers);
    if constexpr (NEXT <= Operation::ARITY) {  // One version for each way to read the operands.
        const Matrix& next = operands[NEXT];
        if (next.column == 0)
            return pointwise_rows<Operation>(instruction, operands, readers...,
                                             RowReader<true>{next.data, next.row});
        return pointwise_rows<Operation>(instruction, operands, readers...,
                                         RowReader<false>{next.data, next.row});
    } else {
        const int64_t columns = instruction.columns, stride = operands[0].row;
        Real* result = operands[0].data;
        for (int64_t rows = instruction.rows; rows; --rows) {
            int64_t i = 0;
#pragma GCC unroll 2
            for (; i + LANES <= columns; i += LANES)
                store(result + i, Operation::of(readers.at(i)...));
            if (i < columns)
                store(result + i, Operation::of(readers.at(i, columns - i)...), columns - i);
            result += stride;
            ((readers.data += readers.stride), ...);
        }
        return true;
    }
}

template <typename Operation>
bool pointwise(const Instruction& instruction, const Matrix* operands) {
    return pointwise_rows<Operation>(instruction, operands);
}

#define DEFINE_POINTWISE(name, arity, value)                                        \
    struct Pointwise_##name {                                                       \
        static constexpr int ARITY = arity;                                         \
        static INLINE Vec of(Vec a, Vec b = Vec{}, Vec c = Vec{}) { return value; } \
    };
POINTWISE(DEFINE_POINTWISE)
