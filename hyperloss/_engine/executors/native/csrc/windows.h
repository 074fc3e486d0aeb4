// Pooling and resampling. Each row of the result combines some rows of the other operands, which
// are contiguous. For each row, the table has their number, and then a `Member` for each.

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

template <typename Combine>
bool over_windows(const Instruction& instruction, const Matrix* operands) {
    const Matrix local[] = {operands[0], operands[1], operands[instruction.operand_count - 1]};
    const int64_t rows = instruction.rows, columns = instruction.columns;
    const int64_t* table = instruction.table();
    for (int64_t row = 0; row < rows; ++row, table += 1 + 2 * *table) {
        const Member *const first = reinterpret_cast<const Member*>(table + 1), *const end =
                                                                                    first + *table;
        const auto run = [&](int64_t column, auto... count) ALWAYS_INLINE {
            const auto read = [&](int i, int64_t at) ALWAYS_INLINE {
                return load(local[i].data + at * local[i].row + column, count...);
            };
            Combine combine;
            if (first < end) combine.add(read, row, *first, true);
            for (const Member* member = first + 1; member < end; ++member)
                combine.add(read, row, *member, false);
            store(local[0].data + row * local[0].row + column, combine.result, count...);
        };
        int64_t column = 0;
        for (; column + LANES <= columns; column += LANES) run(column);
        if (column < columns) run(column, columns - column);
    }
    return true;
}
