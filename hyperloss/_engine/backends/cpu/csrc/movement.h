// Moving values: between layouts, between dtypes, and by index.

#pragma once

#include <algorithm>

#include "functions.h"
#include "instruction.h"

// Calls `visit(at)` for each position until it returns false. `at(i)` points into operand i.
template <typename Visit>
INLINE bool each_element(const Instruction& instruction, const Matrix* operands, Visit visit) {
    const int64_t rows = instruction.rows, columns = instruction.columns;
    for (int64_t row = 0; row < rows; ++row)
        for (int64_t column = 0; column < columns; ++column) {
            const auto at = [=](int i) {
                return operands[i].data + row * operands[i].row + column * operands[i].column;
            };
            if (!visit(at)) return false;
        }
    return true;
}

inline bool strided_copy(const Instruction& instruction, const Matrix* operands) {
    const Matrix local[] = {operands[0], operands[1]};
    return each_element(instruction, local, [](auto at) { return *at(0) = *at(1), true; });
}

// The result is contiguous along its rows, and the input along its columns.
inline bool transposed_copy(const Instruction& instruction, const Matrix* operands) {
    const Matrix result = operands[0], input = operands[1];
    const int64_t rows = instruction.rows, columns = instruction.columns;
    for (int64_t column = 0; column < columns; column += LANES)
        for (int64_t row = 0; row < rows; row += LANES) {
            const Real* from = input.data + column * input.column + row;
            Real* to = result.data + row * result.row + column;
            const int64_t height = std::min<int64_t>(LANES, rows - row),
                          width = std::min<int64_t>(LANES, columns - column);
            Vec block[LANES];
            if (height == LANES && width == LANES) {
#pragma GCC unroll 16
                for (int i = 0; i < LANES; ++i) block[i] = load(from + i * input.column);
                transpose(block);
#pragma GCC unroll 16
                for (int i = 0; i < LANES; ++i) store(to + i * result.row, block[i]);
            } else {
#pragma GCC unroll 16
                for (int i = 0; i < LANES; ++i)
                    block[i] = i < width ? load(from + i * input.column, height) : Vec{};
                transpose(block);
#pragma GCC unroll 16
                for (int i = 0; i < LANES; ++i)
                    if (i < height) store(to + i * result.row, block[i], width);
            }
        }
    return true;
}

// Integers and bools are held as Reals. These convert one contiguous row.
template <typename Stored>
bool read_as(const Instruction& instruction, const Matrix* operands) {
    constexpr int64_t LIMIT = 1 << 23;  // As in integers.py.
    const Stored* from = reinterpret_cast<const Stored*>(operands[1].data);
    Real* const to = operands[0].data;
    int outside = 0;
    for (int64_t i = 0, count = instruction.columns; i < count; ++i) {
        to[i] = from[i];
        outside |= (from[i] <= -LIMIT) | (from[i] >= LIMIT);
    }
    return !outside;
}

template <typename Stored>
bool write_as(const Instruction& instruction, const Matrix* operands) {
    std::copy_n(operands[1].data, instruction.columns, reinterpret_cast<Stored*>(operands[0].data));
    return true;
}

// Whether a contiguous row holds no zero.
inline bool assertion(const Instruction& instruction, const Matrix* operands) {
    return std::count(operands[0].data, operands[0].data + instruction.columns, 0) == 0;
}

// Pairs each element of operand DENSE with the one that the index in operand 2 picks from the
// other operand. Where a whole row has one index, the rows are paired.
template <int DENSE, typename Combine>
INLINE bool indexed(const Instruction& instruction, const Matrix* operands, Combine combine) {
    const Matrix local[] = {operands[0], operands[1], operands[2]};
    const int64_t length = instruction.depth, stride = instruction.option,
                  columns = instruction.columns;
    const bool by_rows = local[2].column == 0 && local[0].column == 1 && local[1].column == 1;
    Instruction range = instruction;
    range.columns = by_rows ? 1 : columns;
    return each_element(range, local, [=](auto at) {
        const Real index = *at(2);
        if (!(index >= 0 && index < length)) return false;
        Real* const to = at(0) + (DENSE == 0 ? 0 : int64_t(index) * stride);
        const Real* const from = at(1) + (DENSE == 1 ? 0 : int64_t(index) * stride);
        if (!by_rows) return *to = combine(*to, *from), true;
        int64_t i = 0;
        for (; i + LANES <= columns; i += LANES) store(to + i, combine(load(to + i), load(from + i)));
        for (; i < columns; ++i) to[i] = combine(to[i], from[i]);
        return true;
    });
}

inline bool gather(const Instruction& instruction, const Matrix* operands) {
    return indexed<0>(instruction, operands, [](auto, auto value) { return value; });
}

inline bool scatter(const Instruction& instruction, const Matrix* operands) {
    return indexed<1>(instruction, operands, [](auto, auto value) { return value; });
}

inline bool scatter_add(const Instruction& instruction, const Matrix* operands) {
    return indexed<1>(instruction, operands, [](auto sum, auto value) { return sum + value; });
}

inline bool scatter_max(const Instruction& instruction, const Matrix* operands) {
    return indexed<1>(instruction, operands, [](auto a, auto b) { return (a > b) | (a != a) ? a : b; });
}
