// Runs one list of instructions for each of K sets. One thread does all of a set, in an arena of
// its own that stays in its cache, so the results do not depend on the number of threads.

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

struct NamedKernel {
    const char* name;
    Kernel run;
};

#define NAME_POINTWISE(name, arity, value) {#name, pointwise<Pointwise_##name>},
const NamedKernel KERNELS[] = {
    {"repeat", nullptr},  // Runs the next `columns` instructions `rows` times.
    {"sum", reduce<Sum>},
    {"sum_of_products", reduce<SumOfProducts>},
    {"max", reduce<Max>},
    {"product", product},
    {"dot_products", dot_products},
    {"convolution", convolution},
    {"weight_gradient", weight_gradient},
    {"sparse_convolution", sparse_convolution},
    {"sampled_gradient", sampled_gradient},
    {"window_sum", over_windows<WeightedSum>},
    {"window_max", over_windows<Largest<false>>},
    {"window_argmax", over_windows<Largest<true>>},
    {"window_gather", over_windows<Chosen<false>>},
    {"window_scatter", over_windows<Chosen<true>>},
    {"strided_copy", strided_copy},
    {"transposed_copy", transposed_copy},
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

bool execute(const Instruction* next, const Instruction* end, Real* const* bases, int64_t round) {
    for (; next < end; ++next) {
        const Kernel kernel = KERNELS[next->kernel].run;
        if (kernel == nullptr) {
            for (int64_t i = 0; i < next->rows; ++i)
                if (!execute(next + 1, next + 1 + next->columns, bases, i)) return false;
            next += next->columns;
            continue;
        }
        Matrix matrices[OPERANDS];
        for (int64_t m = 0; m < next->matrices; ++m) {
            for (int64_t i = 0; i < next->operand_count; ++i) {
                const Operand& operand = next->operands[i];
                const int64_t offset =
                    operand.offset + round * operand.step + m * operand.strides[0];
                matrices[i] = {bases[operand.base] + offset, operand.strides[1],
                               operand.strides[2]};
            }
            if (!kernel(*next, matrices)) return false;
        }
    }
    return true;
}

}  // namespace

// The layout of the array that kernel.py fills for one run.
struct Run {
    int64_t first_set, end_set, threads;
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
    const int64_t sets = run->end_set, threads = run->threads;
    const int64_t *const addresses = strides + count, *const arenas = addresses + count;
    const Instruction *const first = run->instructions, *const body = first + run->setup;
    const int64_t chunk = std::max<int64_t>((sets - run->first_set) / (16 * threads), 1);
    std::atomic<int64_t> next_thread{0}, next_set{run->first_set};
    std::atomic<bool> passed{true};
    const auto work = [&] {
        std::vector<Real*> bases(2 + count);
        bases[0] = run->arena_bytes < 0 ? reinterpret_cast<Real*>(arenas[next_thread++])
                                        : own_arena(run->arena_bytes);
        bases[1] = run->constants;
        bool set_up = false, fine = true;
        for (int64_t start; fine && (start = next_set.fetch_add(chunk)) < sets;)
            for (int64_t k = start; fine && k < std::min(start + chunk, sets); ++k) {
                for (int64_t i = 0; i < count; ++i)
                    bases[2 + i] = reinterpret_cast<Real*>(addresses[i] + k * strides[i]);
                fine = execute(set_up ? body : first, first + run->length, bases.data(), 0);
                set_up = true;
            }
        if (!fine) passed = false;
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
