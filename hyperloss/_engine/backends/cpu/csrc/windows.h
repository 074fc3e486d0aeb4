// Pooling and resampling. Each row of the result combines some rows of the other operands. At each
// row and column lie `depth` contiguous values. The table has the number of members before each row
// and after the last, and then the members.

#pragma once

#include <algorithm>

#include "functions.h"
#include "instruction.h"

struct Member {
    int64_t row;
    double weight;
};

// Each of these takes a window's members in turn. `read(i, row)` gives a vector of operand i.

struct WeightedSum {
    Vec result = {};

    template <typename Read>
    INLINE void add(Read read, int64_t, Member member, bool) {
        result += read(1, member.row) * Real(member.weight);
    }
};

// As in torch, the first of equal values wins, but the last NaN.
template <bool INDEX>
struct Largest {
    Vec result = {}, largest = {};

    template <typename Read>
    INLINE void add(Read read, int64_t, Member member, bool is_first) {
        const Vec value = read(1, member.row), own = INDEX ? splat(member.row) : value;
        if (is_first) {
            largest = value, result = own;
        } else {
            const Ints wins = (value > largest) | (value != value);
            largest = wins ? value : largest, result = wins ? own : result;
        }
    }
};

// Operand 2 has the indices that max pooling chose. This takes the values at them, or else, over
// the transposed windows, puts values there.
template <bool SCATTER>
struct Chosen {
    Vec result = {};

    template <typename Read>
    INLINE void add(Read read, int64_t row, Member member, bool) {
        const Ints chosen = read(2, SCATTER ? member.row : row) == Real(SCATTER ? row : member.row);
        result += chosen ? read(1, member.row) : Vec{};
    }
};

// One window, in COUNT columns at once.
template <typename Combine, int COUNT, typename... Width>
INLINE void combine_window(const Matrix* operands, int64_t row, const Member* first,
                           const Member* end, int64_t column, int64_t k, Width... width) {
    Combine combines[COUNT];
    const auto at = [=](int i, int64_t at_row, int j) ALWAYS_INLINE {
        return operands[i].data + at_row * operands[i].row + (column + j) * operands[i].column + k;
    };
    const auto add = [&](Member member, bool is_first) ALWAYS_INLINE {
#pragma GCC unroll 4
        for (int j = 0; j < COUNT; ++j) {
            const auto read = [=](int i, int64_t at_row)
                                  ALWAYS_INLINE { return load(at(i, at_row, j), width...); };
            combines[j].add(read, row, member, is_first);
        }
    };
    if (first < end) add(*first, true);
    for (const Member* member = first + 1; member < end; ++member) add(*member, false);
#pragma GCC unroll 4
    for (int j = 0; j < COUNT; ++j) store(at(0, row, j), combines[j].result, width...);
}

template <typename Combine, int COUNT>
void combine_windows(const Instruction& instruction, const Matrix* operands, int64_t column) {
    const Matrix local[] = {operands[0], operands[1], operands[instruction.operand_count - 1]};
    const int64_t rows = instruction.rows, depth = instruction.depth;
    const int64_t* const starts = instruction.table();
    const Member* const members = reinterpret_cast<const Member*>(starts + rows + 1);
    for (int64_t row = 0; row < rows; ++row) {
        const Member *const first = members + starts[row], *const end = members + starts[row + 1];
        int64_t k = 0;
        for (; k + LANES <= depth; k += LANES)
            combine_window<Combine, COUNT>(local, row, first, end, column, k);
        if (k < depth) combine_window<Combine, COUNT>(local, row, first, end, column, k, depth - k);
    }
}

template <typename Combine>
bool over_windows(const Instruction& instruction, const Matrix* operands) {
    int64_t column = 0;
    for (; column + 4 <= instruction.columns; column += 4)
        combine_windows<Combine, 4>(instruction, operands, column);
    for (; column < instruction.columns; ++column)
        combine_windows<Combine, 1>(instruction, operands, column);
    return true;
}
