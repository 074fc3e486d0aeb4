// Convolutions by a list of `depth` weights, and their gradient in those weights. An instruction's
// rows and columns are those of the convolution's kernel. Operand 2 has the entries, and operand 3
// is the source. In an operand of images, a row is a channel. Both kernels add to their result.

#pragma once

#include <vector>

#include "convolutions.h"

constexpr int SPARSE_VECTORS = 8;
constexpr int64_t NOWHERE = -1;

struct Entry {
    int64_t result, source, row, column;

    INLINE Entry(const Matrix& entries, int64_t i) {
        const Real* const at = entries.data + i * entries.column;
        result = at[0], source = at[entries.row];
        row = at[2 * entries.row], column = at[3 * entries.row];
    }
};

// N vectors of one row, in every channel. The last has only `last` lanes. Neighbouring entries that
// have the same channel in the result are added up in registers.
template <int N>
void sparse_part(const Instruction& instruction, const Matrix* operands, Real* result,
                 const int64_t* shifts, int64_t last) {
    const Matrix values = operands[1], entries = operands[2], source = operands[3];
    const int64_t count = instruction.depth, width = instruction.columns, stride = operands[0].row;
    for (int64_t i = 0; i < count;) {
        const Real channel = entries.data[i * entries.column];
        Real* const to = result + int64_t(channel) * stride;
        Vec sums[N];
#pragma GCC unroll 8
        for (int j = 0; j < N; ++j)
            sums[j] = j < N - 1 ? load(to + j * LANES) : load(to + j * LANES, last);
        do {
            const Entry entry(entries, i);
            const int64_t shift = shifts[entry.row * width + entry.column];
            if (shift == NOWHERE) continue;
            const Real* const from = source.data + entry.source * source.row + shift;
#pragma GCC unroll 8
            for (int j = 0; j < N; ++j)
                sums[j] += values.data[i] *
                           (j < N - 1 ? load(from + j * LANES) : load(from + j * LANES, last));
        } while (++i < count && entries.data[i * entries.column] == channel);
#pragma GCC unroll 8
        for (int j = 0; j < N - 1; ++j) store(to + j * LANES, sums[j]);
        if (last == LANES)
            store(to + (N - 1) * LANES, sums[N - 1]);
        else
            store(to + (N - 1) * LANES, sums[N - 1], last);
    }
}

template <int N = SPARSE_VECTORS>
INLINE void sparse_part_of_width(const Instruction& instruction, const Matrix* operands,
                                 Real* result, const int64_t* shifts, int64_t width) {
    if (const int64_t last = width - (N - 1) * LANES; last > 0)
        return sparse_part<N>(instruction, operands, result, shifts, last);
    if constexpr (N > 1) sparse_part_of_width<N - 1>(instruction, operands, result, shifts, width);
}

// Operand 1 has the weights. The left shift of a tap is its place in the flattened kernel.
inline bool sparse_convolution(const Instruction& instruction, const Matrix* operands) {
    const Grid& grid = *reinterpret_cast<const Grid*>(instruction.table());
    std::vector<int64_t> shifts;
    for (const Line* row = grid.rows(); row < grid.columns(); row = row->next())
        for (const Line* column = grid.columns(); column < grid.end(); column = column->next()) {
            shifts.assign(instruction.rows * instruction.columns, NOWHERE);
            for (const Tap a : *row)
                for (const Tap b : *column) shifts[a.left + b.left] = a.right + b.right;
            Real* const result =
                operands[0].data + row->position * grid.steps[0].row + column->position;
            sparse_part_of_width(instruction, operands, result, shifts.data(), column->width);
        }
    return true;
}

// Operand 1 is the gradient of the output. There is a line for each row of the kernel, and one for
// each column that reads more than padding.
inline bool sampled_gradient(const Instruction& instruction, const Matrix* operands) {
    const Grid& grid = *reinterpret_cast<const Grid*>(instruction.table());
    std::vector<const Line*> rows(instruction.rows), columns(instruction.columns);
    for (const Line* line = grid.rows(); line < grid.end(); line = line->next())
        (line < grid.columns() ? rows : columns)[line->position] = line;
    const Matrix result = operands[0], grad = operands[1], entries = operands[2],
                 source = operands[3];
    for (int64_t i = 0; i < instruction.depth; ++i) {
        const Entry entry(entries, i);
        const Line* const column = columns[entry.column];
        if (column == nullptr) continue;
        Vec a = {}, b = {}, c = {}, d = {};
        for (const Tap tap : *rows[entry.row]) {
            const Real *left = grad.data + entry.result * grad.row + tap.left,
                       *right = source.data + entry.source * source.row + tap.right +
                                column->begin()->right;
            const auto at = [&](int j) ALWAYS_INLINE {
                return load(left + j * LANES) * load(right + j * LANES);
            };
            int64_t rest = column->width;
            for (; rest >= 4 * LANES; rest -= 4 * LANES, left += 4 * LANES, right += 4 * LANES)
                a += at(0), b += at(1), c += at(2), d += at(3);
            for (; rest >= LANES; rest -= LANES, left += LANES, right += LANES) a += at(0);
            if (rest) b += load(left, rest) * load(right, rest);
        }
        result.data[i] += total((a + b) + (c + d));
    }
    return true;
}
