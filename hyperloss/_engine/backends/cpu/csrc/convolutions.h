// Convolutions, and their gradients in the weights. An instruction is a matrix product over the
// channels of one group. Its table says where in the images and the weights to apply that.

#pragma once

#include "products.h"

// A row of the result, or a part of every row. Its taps follow it in memory.
struct Line {
    int64_t position, width, count;

    const Tap* begin() const { return reinterpret_cast<const Tap*>(this + 1); }
    const Tap* end() const { return begin() + count; }
    const Line* next() const { return reinterpret_cast<const Line*>(end()); }
};

// The lines of the rows follow it in memory, and then those of the columns.
struct Grid {
    struct {
        int64_t row, column;
    } steps[OPERANDS];  // For each operand, how far a line's position moves it.
    int64_t row_words, column_words;

    const Line* at(int64_t words) const {
        return reinterpret_cast<const Line*>(reinterpret_cast<const int64_t*>(this + 1) + words);
    }
    const Line* rows() const { return at(0); }
    const Line* columns() const { return at(row_words); }
    const Line* end() const { return at(row_words + column_words); }
};

// The operands are those of a product, with the weights on the left.
inline bool convolution(const Instruction& instruction, const Matrix* operands) {
    const Grid& grid = *reinterpret_cast<const Grid*>(instruction.table());
    Matrix moved[OPERANDS];
    std::copy_n(operands, instruction.operand_count, moved);
    for (const Line* row = grid.rows(); row < grid.columns(); row = row->next())
        for (const Line* column = grid.columns(); column < grid.end(); column = column->next()) {
            for (int64_t i = 0; i < instruction.operand_count; ++i)
                moved[i].data = operands[i].data + row->position * grid.steps[i].row +
                                column->position * grid.steps[i].column;
            multiply(Product<const Line&>{instruction, moved, column->width, *row, *column});
        }
    return true;
}

// Adds the dot products of M channels of the gradient with N places in the source, over the rows
// in `line`.
template <int M, int N>
void weight_block(const Line& line, int64_t depth, const Real* grad, int64_t grad_stride,
                  const Real* const* sources, Real* const* results, int64_t result_stride) {
    Vec sums[M][N];
    EACH_SUM sums[i][j] = Vec{};
    for (const Tap tap : line) {
        const Real* left = grad + tap.left;
        int64_t right = tap.right;
        const auto add = [&](auto... count) ALWAYS_INLINE {
            Vec row[N];
#pragma GCC unroll 4
            for (int j = 0; j < N; ++j) row[j] = load(sources[j] + right, count...);
#pragma GCC unroll 8
            for (int i = 0; i < M; ++i) {
                Vec value = load(left + i * grad_stride, count...);
                IN_REGISTER(value);
#pragma GCC unroll 4
                for (int j = 0; j < N; ++j) sums[i][j] += value * row[j];
            }
        };
        for (int64_t k = depth / LANES; k; --k, left += LANES, right += LANES) add();
        if (depth % LANES) add(depth % LANES);
    }
    EACH_SUM results[j][i * result_stride] += total(sums[i][j]);
}

template <int M, int N = COLUMNS, typename... Arguments>
INLINE void weight_block_of_width(int64_t width, Arguments... arguments) {
    if (width == N) return weight_block<M, N>(arguments...);
    if constexpr (N > 1) weight_block_of_width<M, N - 1, Arguments...>(width, arguments...);
}

// Adds to the result. The other operands are the gradient of the output, and the source. A line of
// the columns has one tap, and the depth is the length of a row.
inline bool weight_gradient(const Instruction& instruction, const Matrix* operands) {
    const Grid& grid = *reinterpret_cast<const Grid*>(instruction.table());
    const Matrix result = operands[0], grad = operands[1], source = operands[2];
    const int64_t taps = grid.column_words * sizeof(int64_t) / (sizeof(Line) + sizeof(Tap));
    each_block<ROWS>(instruction.rows, [&](auto height, int64_t m) {
        for (const Line* row = grid.rows(); row < grid.columns(); row = row->next()) {
            const Line* column = grid.columns();
            int64_t channel = 0;
            for (int64_t left = instruction.columns * taps; left;) {
                // The last two blocks share what is left, so that neither is very narrow.
                const int64_t width =
                    left <= COLUMNS ? left : std::min<int64_t>(COLUMNS, (left + 1) / 2);
                const Real* sources[COLUMNS];
                Real* results[COLUMNS];
                for (int64_t j = 0; j < width; ++j, --left) {
                    sources[j] = source.data + channel * source.column + column->begin()->right;
                    results[j] = result.data + m * result.row + channel * result.column +
                                 row->position * grid.steps[0].row +
                                 column->position * grid.steps[0].column;
                    if ((column = column->next()) == grid.end()) column = grid.columns(), ++channel;
                }
                weight_block_of_width<height, COLUMNS, const Line&>(
                    width, *row, instruction.depth, grad.data + m * grad.row, grad.row, sources,
                    results, result.row);
            }
        }
    });
    return true;
}
