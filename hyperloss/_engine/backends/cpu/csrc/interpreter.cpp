// Runs one list of instructions for each of K sets. One thread does all of a set, in an arena of
// its own that stays in its cache. Heavy sets that are left over are each run by all threads, which
// divide the elements of each result. Either way, the bits do not depend on the number of threads.

#include <algorithm>
#include <atomic>
#include <cfenv>
#include <iterator>
#include <vector>

#include "convolutions.h"
#include "movement.h"
#include "pointwise.h"
#include "products.h"
#include "reductions.h"
#include "sorting.h"
#include "sparse.h"
#include "windows.h"

namespace {

enum Division { NONE, ELEMENTWISE, PRODUCT };

struct NamedKernel {
    const char* name;
    Kernel run;
    Division division = NONE;  // How threads can share it.
};

#define NAME_POINTWISE(name, arity, value) {#name, pointwise<Pointwise_##name>, ELEMENTWISE},
const NamedKernel KERNELS[] = {
    {"repeat", nullptr},  // Runs the next `columns` instructions `rows` times.
    {"sum", reduce<Sum>},
    {"sum_of_products", reduce<SumOfProducts>},
    {"max", reduce<Max>},
    {"product", product, PRODUCT},
    {"dot_products", dot_products, PRODUCT},
    {"convolution", convolution},
    {"weight_gradient", weight_gradient},
    {"sparse_convolution", sparse_convolution},
    {"sampled_gradient", sampled_gradient},
    {"window_sum", over_windows<WeightedSum>},
    {"window_max", over_windows<Largest<false>>},
    {"window_argmax", over_windows<Largest<true>>},
    {"window_gather", over_windows<Chosen<false>>},
    {"window_scatter", over_windows<Chosen<true>>},
    {"strided_copy", strided_copy, ELEMENTWISE},
    {"transposed_copy", transposed_copy, ELEMENTWISE},
    {"gather", gather},
    {"scatter", scatter},
    {"scatter_add", scatter_add},
    {"scatter_max", scatter_max},
    {"sort", sort<false>},
    {"sort descending", sort<true>},
    {"top", top<false>},
    {"top descending", top<true>},
    {"assertion", assertion},
    {"read torch.bool", read_as<uint8_t>},
    {"read torch.uint8", read_as<uint8_t>},
    {"read torch.int32", read_as<int32_t>},
    {"read torch.int64", read_as<int64_t>},
    {"write torch.bool", write_as<uint8_t>},
    {"write torch.uint8", write_as<uint8_t>},
    {"write torch.int32", write_as<int32_t>},
    {"write torch.int64", write_as<int64_t>},
    POINTWISE(NAME_POINTWISE)};

INLINE bool run_alone(const Instruction& instruction, Real* const* bases, int64_t round) {
    Matrix matrices[OPERANDS];
    for (int64_t m = 0; m < instruction.matrices; ++m) {
        for (int64_t i = 0; i < instruction.operand_count; ++i) {
            const Operand& operand = instruction.operands[i];
            const int64_t offset = operand.offset + round * operand.step + m * operand.strides[0];
            matrices[i] = {bases[operand.base] + offset, operand.strides[1], operand.strides[2]};
        }
        if (!KERNELS[instruction.kernel].run(instruction, matrices)) return false;
    }
    return true;
}

// Calls `run(instruction, round)` for each, until that returns false.
template <typename Run>
bool execute(const Instruction* next, const Instruction* end, int64_t round, Run& run) {
    for (; next < end; ++next) {
        if (KERNELS[next->kernel].run == nullptr) {
            for (int64_t i = 0; i < next->rows; ++i)
                if (!execute(next + 1, next + 1 + next->columns, i, run)) return false;
            next += next->columns;
        } else if (!run(*next, round)) {
            return false;
        }
    }
    return true;
}

// Counted in multiplications, as in kernel.py. Less work is not worth waiting for other threads.
constexpr int64_t LEAST_TO_DIVIDE = 1 << 16;

bool is_divided(const Instruction& instruction) {
    const Division division = KERNELS[instruction.kernel].division;
    const int64_t elements = instruction.matrices * instruction.rows * instruction.columns;
    return division != NONE &&
           elements * (4 + (division == PRODUCT) * instruction.depth) >= LEAST_TO_DIVIDE;
}

// The part of an instruction that falls to one of several threads.
Instruction share_of(Instruction part, int64_t member, int64_t members) {
    const bool is_product = KERNELS[part.kernel].division == PRODUCT;
    const bool by_rows = part.rows >= (is_product ? part.columns : 4 * members);
    const int axis = part.matrices >= 4 * members ? 0 : by_rows ? 1 : 2;
    int64_t& length = axis == 0 ? part.matrices : axis == 1 ? part.rows : part.columns;
    const int64_t unit = axis == 2 ? LANES : 1, units = (length + unit - 1) / unit;
    const int64_t start = units * member / members * unit;
    length = std::min(units * (member + 1) / members * unit, length) - start;
    for (int i = 0; i < part.operand_count; ++i)
        // Each row of a product needs the whole right matrix, and each column the whole left one.
        if (!(is_product && i + axis == 3 && axis))
            part.operands[i].offset += start * part.operands[i].strides[axis];
    return part;
}

}  // namespace

// The layout of the array that kernel.py fills for one run.
struct Run {
    int64_t first_set, end_set, threads;
    int64_t together;  // How many of the last sets are each run by all the threads.
    const Instruction* instructions;
    int64_t setup, length;  // The first `setup` instructions do not depend on the set.
    Real* constants;
    int64_t arena_bytes;  // If negative, the caller gives each thread an arena.
    int64_t tensor_count;
    // Each tensor's stride from set to set in bytes, each tensor's address, and any arenas'.
    int64_t words[];
};

namespace {

// Memory of the calling thread's own, which is still in its cache from the last run.
Real* own_arena(int64_t bytes) {
    struct alignas(64) Line {
        char bytes[64];
    };
    thread_local std::vector<Line> lines;
    lines.resize(std::max<size_t>(lines.size(), bytes / sizeof(Line) + 1));
    return reinterpret_cast<Real*>(lines.data());
}

}  // namespace

// Returns 0 if some set failed an assertion. The outputs are then undefined.
extern "C" int run_sets(const Run* run) {
    const int64_t count = run->tensor_count, *const strides = run->words;
    const int64_t sets = run->end_set - run->together, threads = run->threads;
    const int64_t *const addresses = strides + count, *const arenas = addresses + count;
    const Instruction *const first = run->instructions, *const body = first + run->setup;
    const int64_t chunk = std::max<int64_t>((sets - run->first_set) / (16 * threads), 1);
    std::atomic<int64_t> members{0}, next_set{run->first_set};
    std::atomic<bool> passed{true};
    Real* common_arena = nullptr;
    const auto work = [&] {
        const int64_t member = members++;
        std::vector<Real*> bases(2 + count);
        bases[0] = run->arena_bytes < 0 ? reinterpret_cast<Real*>(arenas[member])
                                        : own_arena(run->arena_bytes);
        bases[1] = run->constants;
        bool set_up = false, fine = true;
        const auto run_set = [&](int64_t k, auto how) {
            for (int64_t i = 0; i < count; ++i)
                bases[2 + i] = reinterpret_cast<Real*>(addresses[i] + k * strides[i]);
            return execute(std::exchange(set_up, true) ? body : first, first + run->length, 0, how);
        };
        const auto alone = [&](const Instruction& instruction, int64_t round) {
            return run_alone(instruction, bases.data(), round);
        };
        for (int64_t start; fine && (start = next_set.fetch_add(chunk)) < sets;)
            for (int64_t k = start; fine && k < std::min(start + chunk, sets); ++k)
                fine = run_set(k, alone);
        if (!fine) passed = false;
        if (!run->together) return;

        if (member == 0) common_arena = bases[0];
#pragma omp barrier
        bases[0] = common_arena, set_up = false;
        // After a failure the threads do no more work, but each must still reach every barrier.
        bool was_divided = true;
        const auto together = [&](const Instruction& instruction, int64_t round) {
            const bool divides = is_divided(instruction);
            if (std::exchange(was_divided, divides) || divides) {
#pragma omp barrier
            }
            if (passed && divides) alone(share_of(instruction, member, members), round);
            if (passed && !divides && member == 0 && !alone(instruction, round)) passed = false;
            return true;
        };
        for (int64_t k = sets; k < run->end_set; ++k) run_set(k, together);
    };
    if (threads == 1) return work(), passed;
    // Each thread has its own floating-point mode, and `set_flush_denormal` sets only the caller's.
    std::fenv_t callers_mode;
    std::fegetenv(&callers_mode);
#pragma omp parallel num_threads(threads)
    {
        std::fenv_t own_mode;
        std::fegetenv(&own_mode);
        std::fesetenv(&callers_mode);
        work();
        std::fesetenv(&own_mode);
    }
    return passed;
}

// Null past the last kernel.
extern "C" const char* kernel_name(int64_t i) {
    return i < int64_t(std::size(KERNELS)) ? KERNELS[i].name : nullptr;
}

extern "C" int vector_lanes() { return LANES; }
extern "C" int panel_vectors() { return COLUMNS; }
