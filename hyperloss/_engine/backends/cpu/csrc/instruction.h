// What a kernel is given. The layouts mirror `encode` in instructions.py.

#pragma once

#include "vectors.h"

constexpr int AXES = 3;      // Every instruction is a stack of matrices.
constexpr int OPERANDS = 5;  // The first is the result.

struct Operand {
    int64_t base;          // The arena, an input or an output.
    int64_t offset, step;  // In a loop, it moves on by `step` each time round.
    int64_t strides[AXES];
};

struct Instruction {
    int64_t kernel;
    int64_t matrices, rows, columns;
    int64_t depth;   // Of a product. A gather or scatter has the length of the indexed axis here.
    int64_t option;  // For a gather or scatter, that axis's stride.
    int64_t table_distance;  // In words, from here.
    int64_t operand_count;
    Operand operands[OPERANDS];

    // Any further numbers that the kernel needs.
    const int64_t* table() const { return reinterpret_cast<const int64_t*>(this) + table_distance; }
};

// One matrix of an operand.
struct Matrix {
    Real* data;
    int64_t row, column;  // Strides.
};

// Does one matrix of the instruction. Returns false if the values break a rule of torch's.
using Kernel = bool (*)(const Instruction&, const Matrix*);
