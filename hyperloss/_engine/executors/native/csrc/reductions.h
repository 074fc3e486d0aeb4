// Sums and maxima along one axis of a matrix whose rows are contiguous. The axis is the one along
// which the result has no stride.

#pragma once

#include <algorithm>

#include "functions.h"
#include "instruction.h"

struct Sum {
    static constexpr Real IDENTITY = 0;
    static INLINE Vec of(Vec a, Vec b) { return a + b; }
};

struct Max {
    static constexpr Real IDENTITY = -INFINITE;
    static INLINE Vec of(Vec a, Vec b) { return maximum(a, b); }
};

// Longer runs are split in two, so that rounding errors grow with the logarithm of the length.
constexpr int64_t LONGEST_RUN = 256;

// Combines `count` vectors that lie `stride` apart, of which `width` lanes are read.
template <typename Reduction>
INLINE Vec reduce_run(const Real* from, int64_t count, int64_t stride, int64_t width) {
    Vec a = splat(Reduction::IDENTITY), b = a, c = a, d = a;
    const auto read = [=](const Real* p) { return width == LANES ? load(p) : load(p, width); };
    for (; count >= 4; count -= 4, from += 4 * stride) {
        a = Reduction::of(a, read(from)), b = Reduction::of(b, read(from + stride));
        c = Reduction::of(c, read(from + 2 * stride)),
        d = Reduction::of(d, read(from + 3 * stride));
    }
    for (; count; --count, from += stride) a = Reduction::of(a, read(from));
    return Reduction::of(Reduction::of(a, b), Reduction::of(c, d));
}

template <typename Reduction>
Vec reduce_vectors(const Real* from, int64_t count, int64_t stride, int64_t width) {
    if (count <= LONGEST_RUN) return reduce_run<Reduction>(from, count, stride, width);
    const int64_t half = count / 2;
    return Reduction::of(
        reduce_vectors<Reduction>(from, half, stride, width),
        reduce_vectors<Reduction>(from + half * stride, count - half, stride, width));
}

template <typename Reduction>
bool reduce(const Instruction& instruction, const Matrix* operands) {
    const Matrix result = operands[0], input = operands[1];
    const int64_t rows = instruction.rows, columns = instruction.columns;
    if (result.column != 0) {
        for (int64_t i = 0; i < columns; i += LANES) {
            const int64_t width = std::min<int64_t>(LANES, columns - i);
            store(result.data + i,
                  reduce_vectors<Reduction>(input.data + i, rows, input.row, width), width);
        }
        return true;
    }
    const int64_t whole = columns / LANES, rest = columns % LANES;
    for (int64_t row = 0; row < rows; ++row) {
        const Real* from = input.data + row * input.row;
        Vec found = whole <= LONGEST_RUN ? reduce_run<Reduction>(from, whole, LANES, LANES)
                                         : reduce_vectors<Reduction>(from, whole, LANES, LANES);
        if (rest)
            found =
                first_lanes(rest) ? Reduction::of(found, load(from + whole * LANES, rest)) : found;
        result.data[row * result.row] =
            across_lanes(found, [](Vec a, Vec b) { return Reduction::of(a, b); });
    }
    return true;
}
