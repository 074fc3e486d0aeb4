// The positions that put each row in order. NaN counts as the largest value.

#pragma once

#include <algorithm>
#include <vector>

#include "instruction.h"

struct Ranked {
    Real value;
    int position;
};

// The result has the first `columns` positions of each row, whose length is `depth`.
template <bool DESCENDING, typename Arrange>
INLINE bool in_order(const Instruction& instruction, const Matrix* operands, Arrange arrange) {
    const Matrix result = operands[0], source = operands[1];
    const auto is_before = [](Ranked a, Ranked b) {
        const Real low = DESCENDING ? b.value : a.value, high = DESCENDING ? a.value : b.value;
        return low < high || (high != high && low == low);
    };
    thread_local std::vector<Ranked> items;
    items.resize(instruction.depth);
    Ranked *const first = items.data(), *const last = first + instruction.depth;
    for (int64_t row = 0; row < instruction.rows; ++row) {
        for (int i = 0; i < instruction.depth; ++i)
            first[i] = {source.data[row * source.row + i * source.column], i};
        arrange(first, first + instruction.columns, last, is_before);
        for (int64_t i = 0; i < instruction.columns; ++i)
            result.data[row * result.row + i * result.column] = first[i].position;
    }
    return true;
}

// Equal values keep their order.
template <bool DESCENDING>
bool sort(const Instruction& instruction, const Matrix* operands) {
    return in_order<DESCENDING>(
        instruction, operands,
        [](auto first, auto, auto last, auto is_before) { std::stable_sort(first, last, is_before); });
}

// Puts the best `end - first` items first, in order. It returns false, and changes nothing, if two
// of those and the next best are equal.
template <typename IsBefore>
INLINE bool select_distinct(Ranked* first, Ranked* end, Ranked* last, IsBefore is_before) {
    constexpr int MOST = 32;
    Ranked best[MOST + 2];
    const int64_t room = end - first + 1;
    if (room > MOST + 1 || room > last - first) return false;
    int64_t count = 0;
    for (const Ranked* item = first; item < last; ++item) {
        if (count == room && !is_before(*item, best[room - 1])) continue;
        int64_t place = count;
        for (; place && is_before(*item, best[place - 1]); --place) best[place] = best[place - 1];
        best[place] = *item;
        count += count < room;
    }
    for (int64_t i = 1; i < room; ++i)
        if (!is_before(best[i - 1], best[i])) return false;
    return std::copy_n(best, room - 1, first), true;
}

// Which of several equal values are taken depends on the algorithm, so for those this uses the same
// as torch. The option says whether the values must be in order.
template <bool DESCENDING>
bool top(const Instruction& instruction, const Matrix* operands) {
    const auto arrange = [&](auto first, auto end, auto last, auto is_before) {
        if (instruction.option && select_distinct(first, end, last, is_before)) return;
        if (64 * (end - first) <= last - first)
            return std::partial_sort(first, end, last, is_before);
        std::nth_element(first, end - 1, last, is_before);
        if (instruction.option) std::sort(first, end - 1, is_before);
    };
    return in_order<DESCENDING>(instruction, operands, arrange);
}
