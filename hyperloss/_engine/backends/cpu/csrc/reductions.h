// Sums and maxima along one axis of a matrix whose rows are contiguous. The axis is the one along
// which the result has no stride.

#pragma once

#include <algorithm>

#include "functions.h"
#include "instruction.h"

// Each takes a vector from one operand, or from two, into what it has so far.

struct Sum {
    static constexpr Real IDENTITY = 0;
    static INLINE Vec of(Vec a, Vec b) { return a + b; }
    static INLINE Vec term(Vec a, Vec) { return a; }
};

struct SumOfProducts : Sum {
    static INLINE Vec term(Vec a, Vec b) { return a * b; }
};

struct Max {
    static constexpr Real IDENTITY = -INFINITE;
    static INLINE Vec of(Vec a, Vec b) { return maximum(a, b); }
    static INLINE Vec term(Vec a, Vec) { return a; }
};

// Vectors that lie `stride` apart.
struct Strided {
    const Real* data;
    int64_t stride;

    Strided from(int64_t i) const { return {data + i * stride, stride}; }
    INLINE Vec at(int64_t i, int64_t width) const {
        return width == LANES ? load(data + i * stride) : load(data + i * stride, width);
    }
};

// Longer runs are split in two, so that rounding errors grow with the logarithm of the length.
constexpr int64_t LONGEST_RUN = 256;

// Combines `count` vectors, of which `width` lanes are read.
template <typename Reduction>
INLINE Vec reduce_run(Strided first, Strided second, int64_t count, int64_t width) {
    Vec a = splat(Reduction::IDENTITY), b = a, c = a, d = a;
    const auto add = [&](Vec& so_far, int i) ALWAYS_INLINE {
        so_far = Reduction::of(so_far, Reduction::term(first.at(i, width), second.at(i, width)));
    };
    for (; count >= 4; count -= 4, first = first.from(4), second = second.from(4))
        add(a, 0), add(b, 1), add(c, 2), add(d, 3);
    for (; count; --count, first = first.from(1), second = second.from(1)) add(a, 0);
    return Reduction::of(Reduction::of(a, b), Reduction::of(c, d));
}

template <typename Reduction>
Vec reduce_vectors(Strided first, Strided second, int64_t count, int64_t width) {
    if (count <= LONGEST_RUN)
        return width == LANES ? reduce_run<Reduction>(first, second, count, LANES)
                              : reduce_run<Reduction>(first, second, count, width);
    const int64_t half = count / 2;
    const Vec early = reduce_vectors<Reduction>(first, second, half, width);
    return Reduction::of(
        early, reduce_vectors<Reduction>(first.from(half), second.from(half), count - half, width));
}

template <typename Reduction>
bool reduce(const Instruction& instruction, const Matrix* operands) {
    const Matrix result = operands[0], a = operands[1], b = operands[instruction.operand_count - 1];
    const int64_t rows = instruction.rows, columns = instruction.columns;
    if (result.column != 0) {
        for (int64_t i = 0; i < columns; i += LANES) {
            const int64_t width = std::min<int64_t>(LANES, columns - i);
            store(result.data + i,
                  reduce_vectors<Reduction>({a.data + i, a.row}, {b.data + i, b.row}, rows, width),
                  width);
        }
        return true;
    }
    const int64_t whole = columns / LANES, rest = columns % LANES;
    for (int64_t row = 0; row < rows; ++row) {
        const Strided first = {a.data + row * a.row, LANES}, second = {b.data + row * b.row, LANES};
        Vec found = whole <= LONGEST_RUN ? reduce_run<Reduction>(first, second, whole, LANES)
                                         : reduce_vectors<Reduction>(first, second, whole, LANES);
        if (rest) {
            const Vec last = Reduction::term(first.at(whole, rest), second.at(whole, rest));
            found = first_lanes(rest) ? Reduction::of(found, last) : found;
        }
        result.data[row * result.row] =
            across_lanes(found, [](Vec a, Vec b) { return Reduction::of(a, b); });
    }
    return true;
}
