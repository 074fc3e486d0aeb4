// Matrix products. The operands are the result, the left and right matrices, and optionally an
// addend and a gate. The gate zeroes the result where it is not positive, as the backward of ReLU
// does. With `option`, a ReLU is applied instead.

#pragma once

#include <algorithm>

#include "functions.h"
#include "instruction.h"

// The block of the result that stays in registers is ROWS by COLUMNS vectors.
#if defined(__AVX512F__)
constexpr int ROWS = 6, COLUMNS = 4;
#elif defined(__aarch64__)
constexpr int ROWS = 4, COLUMNS = 4;
#else
constexpr int ROWS = 6, COLUMNS = 2;
#endif

#define EACH_SUM                                        \
    _Pragma("GCC unroll 8") for (int i = 0; i < M; ++i) \
        _Pragma("GCC unroll 4") for (int j = 0; j < N; ++j)

// A shift of the left matrix and of the right one.
struct Tap {
    int64_t left, right;
};

// What to multiply. The result is the sum of the products at every pair of a row's tap and a
// column's, which is a part of a convolution. A plain product has one pair, with no shift.
template <typename Taps>
struct Product {
    const Instruction& instruction;
    const Matrix* operands;
    int64_t columns;
    Taps row_taps, column_taps;
};

// M rows of N vectors, from (m, n) on. If PARTIAL, the last vector has only `last` lanes.
// Inlined, it would share registers with the loops around it, and read its strides from the stack.
template <int M, int N, bool PARTIAL, typename Taps>
__attribute__((noinline)) void product_block(const Product<Taps>& product, int64_t m, int64_t n,
                                             int64_t last) {
    const Instruction& instruction = product.instruction;
    const Matrix* const operands = product.operands;
    const auto read = [=](const Real* from, int j) {
        return PARTIAL && j == N - 1 ? load(from + j * LANES, last) : load(from + j * LANES);
    };
    const int64_t left_row = operands[1].row, left_step = operands[1].column,
                  right_step = operands[2].row, depth = instruction.depth;
    const Real *const first_left = operands[1].data + m * left_row, *const first_right =
                                                                        operands[2].data + n;
    Vec sums[M][N];
    EACH_SUM sums[i][j] = Vec{};
    for (const Tap row_tap : product.row_taps)
        for (const Tap column_tap : product.column_taps) {
            const Real *left = first_left + row_tap.left + column_tap.left,
                       *right = first_right + row_tap.right + column_tap.right;
            for (int64_t k = depth; k; --k, left += left_step, right += right_step) {
                Vec row[N];
#pragma GCC unroll 4
                for (int j = 0; j < N; ++j) row[j] = read(right, j);
                EACH_SUM sums[i][j] += left[i * left_row] * row[j];
            }
        }
    if (const Matrix addend = operands[3]; instruction.operand_count > 3) {
        if (addend.column == 0) {
            EACH_SUM sums[i][j] += addend.data[(m + i) * addend.row];
        } else {
            EACH_SUM sums[i][j] += read(addend.data + (m + i) * addend.row + n, j);
        }
    }
    if (instruction.option) {
        EACH_SUM sums[i][j] = relu(sums[i][j]);
    } else if (const Matrix gate = operands[4]; instruction.operand_count > 4) {
        EACH_SUM sums[i][j] =
            read(gate.data + (m + i) * gate.row + n, j) <= Real(0) ? Vec{} : sums[i][j];
    }
    const Matrix result = operands[0];
    EACH_SUM {
        Real* const to = result.data + (m + i) * result.row + n + j * LANES;
        PARTIAL&& j == N - 1 ? store(to, sums[i][j], last) : store(to, sums[i][j]);
    }
}

template <int SIZE>
using Size = std::integral_constant<int, SIZE>;

// Calls `block(Size<height>, first row)` for blocks of at most M rows.
template <int M, typename Block>
INLINE void each_block(int64_t rows, Block block) {
    for (int64_t m = 0; m < rows;) {
        if (m + M <= rows && rows - m != M + 2)
            block(Size<M>(), m), m += M;
        else if (m + 4 <= rows)
            block(Size<4>(), m), m += 4;
        else if (m + 2 <= rows)
            block(Size<2>(), m), m += 2;
        else
            block(Size<1>(), m), m += 1;
    }
}

template <int N, bool PARTIAL, typename Taps>
void product_panel(const Product<Taps>& product, int64_t n, int64_t last) {
    // A narrow panel takes more rows, to have enough independent sums in flight.
    each_block<2 * N <= COLUMNS ? 8 : ROWS>(
        product.instruction.rows, [&](auto height, int64_t m) ALWAYS_INLINE {
            product_block<height, N, PARTIAL>(product, m, n, last);
        });
}

template <int N = COLUMNS, typename Taps>
void product_last_panel(const Product<Taps>& product, int64_t n) {
    const int64_t last = product.columns - n - (N - 1) * LANES;
    if (last == LANES) return product_panel<N, false>(product, n, last);
    if (last > 0) return product_panel<N, true>(product, n, last);
    if constexpr (N > 1) product_last_panel<N - 1>(product, n);
}

// The rows of the result and of the right matrix are contiguous. The left may have any strides.
template <typename Taps>
INLINE void multiply(const Product<Taps>& product) {
    int64_t n = 0;
    for (; n + COLUMNS * LANES < product.columns; n += COLUMNS * LANES)
        product_panel<COLUMNS, false>(product, n, LANES);
    product_last_panel(product, n);
}

struct NoShift {
    static constexpr Tap TAP = {0, 0};
    const Tap* begin() const { return &TAP; }
    const Tap* end() const { return &TAP + 1; }
};

// A panel is the columns of the right matrix that one block reads. Where its rows lie far apart,
// they compete for the same few places in the cache. So a panel that spans many bytes, and that
// many rows of the left matrix read, is first packed: copied to contiguous memory on the stack.
constexpr int64_t FEWEST_BYTES_TO_PACK = 1 << 18, FEWEST_ROWS_TO_PACK = 48;
constexpr int64_t DEEPEST_PACKED = (1 << 16) / (COLUMNS * VECTOR_BYTES);

__attribute__((noinline)) inline void multiply_packed(const Product<NoShift>& product) {
    constexpr int WIDTH = COLUMNS * LANES;
    const Instruction& instruction = product.instruction;
    const Matrix right = product.operands[2];
    Real panel[DEEPEST_PACKED * WIDTH] __attribute__((aligned(64)));
    Matrix operands[OPERANDS] = {{}, product.operands[1], {panel, WIDTH, 1}};
    int64_t n = 0;
    for (; n + WIDTH <= product.columns; n += WIDTH) {
        for (int64_t k = 0; k < instruction.depth; ++k)
            for (int j = 0; j < WIDTH; j += LANES)
                store(panel + k * WIDTH + j, load(right.data + k * right.row + n + j));
        for (const int i : {0, 3, 4})  // The result, the addend and the gate.
            if (i < instruction.operand_count) {
                operands[i] = product.operands[i];
                operands[i].data += n * operands[i].column;
            }
        product_panel<COLUMNS, false>(Product<NoShift>{instruction, operands, WIDTH}, 0, LANES);
    }
    product_last_panel(product, n);
}

inline bool product(const Instruction& instruction, const Matrix* operands) {
    const Product<NoShift> whole{instruction, operands, instruction.columns};
    const int64_t bytes = instruction.depth * operands[2].row * sizeof(Real);
    const bool packs = bytes >= FEWEST_BYTES_TO_PACK && instruction.rows >= FEWEST_ROWS_TO_PACK &&
                       instruction.depth <= DEEPEST_PACKED;
    return packs ? multiply_packed(whole) : multiply(whole), true;
}

template <int M>
INLINE void dot_block(const Instruction& instruction, const Matrix* operands, int64_t m,
                      int64_t n) {
    const int64_t depth = instruction.depth, stride = operands[1].row;
    const Real *left = operands[1].data + m * stride,
               *right = operands[2].data + n * operands[2].column;
    Vec sums[M] = {};
    int64_t k = 0;
    for (; k + LANES <= depth; k += LANES)
#pragma GCC unroll 8
        for (int i = 0; i < M; ++i) sums[i] += load(left + i * stride + k) * load(right + k);
    if (k < depth)
#pragma GCC unroll 8
        for (int i = 0; i < M; ++i)
            sums[i] += load(left + i * stride + k, depth - k) * load(right + k, depth - k);
    const auto at = [=](const Matrix& matrix, int i) -> Real& {
        return matrix.data[(m + i) * matrix.row + n * matrix.column];
    };
#pragma GCC unroll 8
    for (int i = 0; i < M; ++i)
        at(operands[0], i) =
            total(sums[i]) + (instruction.operand_count > 3 ? at(operands[3], i) : 0);
}

// For a thin result, where both matrices are contiguous along the depth. It takes no gate or ReLU.
inline bool dot_products(const Instruction& instruction, const Matrix* operands) {
    for (int64_t n = 0; n < instruction.columns; ++n) {
        int64_t m = 0;
        for (; m + 8 <= instruction.rows; m += 8) dot_block<8>(instruction, operands, m, n);
        for (; m + 2 <= instruction.rows; m += 2) dot_block<2>(instruction, operands, m, n);
        if (m < instruction.rows) dot_block<1>(instruction, operands, m, n);
    }
    return true;
}
