// The loss of a chain of dense layers, and its gradient, for each of K parameter sets.
//
// Samples go through in blocks, held as [width][BLOCK] so that one vector spans neighbouring
// samples. The vectors are GCC's and Clang's generic ones, which become AVX-512, AVX2 or NEON.

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <utility>
#include <vector>

namespace {

#if defined(__AVX512F__)
constexpr int LANES = 16, ROWS = 4;
#elif defined(__AVX__)
constexpr int LANES = 8, ROWS = 2;  // There are only 16 registers.
#else
constexpr int LANES = 4, ROWS = 4;
#endif
constexpr int BLOCK = 64;

typedef float Vec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));

// These mirror the structures in kernel.py. Strides count elements, and are 0 for what sets share.
enum Activation : int64_t { IDENTITY, RELU, LEAKY_RELU, TANH, SIGMOID, GELU, SILU, SINE };
enum Criterion : int64_t { SQUARED_ERROR, CROSS_ENTROPY, BINARY_CROSS_ENTROPY };
struct Operand {
    float* data;
    int64_t stride;
};  // For set k, dense from data + k * stride.
struct Layer {
    Operand weight, bias, weight_gradient, bias_gradient;  // All but the weight may be null.
    int64_t inputs, outputs;
    Activation activation;
    double scale, slope;  // The layer gives activation(scale * (W x + b)).
};
struct Problem {
    const Layer* layers;
    int64_t depth, sets, samples, differentiate, threads;
    Operand x, y;
    const int64_t* classes;  // In place of y, with its stride. A negative one is ignored.
    Criterion criterion;
    const float* factors;  // For each set, what its summed loss is multiplied by.
    float* losses;
};

inline Vec& at(float* p) { return *reinterpret_cast<Vec*>(p); }
inline Vec at(const float* p) { return *reinterpret_cast<const Vec*>(p); }
inline Vec all(float value) { return value - Vec{}; }
inline Vec magnitude(Vec x) { return (Vec)((Ints)x & 0x7fffffff); }
inline Vec with_sign(Vec x, Vec of) { return (Vec)((Ints)x | ((Ints)of & INT32_MIN)); }
inline int64_t padded(int64_t n) { return (n + LANES - 1) / LANES * LANES; }

// The lanes of one half of a and of b, in turn.
template <int HALF, int... LANE>
inline Vec zip(Vec a, Vec b, std::integer_sequence<int, LANE...>) {
#if defined(__clang__)
    return __builtin_shufflevector(a, b, (HALF * LANES / 2 + LANE / 2 + LANE % 2 * LANES)...);
#else
    return __builtin_shuffle(a, b, Ints{(HALF * LANES / 2 + LANE / 2 + LANE % 2 * LANES)...});
#endif
}

template <int HALF>
inline Vec zip(Vec a, Vec b) {
    return zip<HALF>(a, b, std::make_integer_sequence<int, LANES>());
}

inline float total(Vec v) {
    for (int step = 1; step < LANES; step *= 2) v = zip<0>(v, Vec{}) + zip<1>(v, Vec{});
    return v[0];
}

// Transposes a square of LANES by LANES values, given the distances between rows.
inline void transpose(const float* from, int64_t from_row, float* to, int64_t to_row) {
    Vec rows[LANES], next[LANES];
    for (int i = 0; i < LANES; ++i) rows[i] = at(from + i * from_row);
#pragma GCC unroll 4
    for (int step = 1; step < LANES; step *= 2) {
        for (int i = 0; i < LANES / 2; ++i) {
            next[2 * i] = zip<0>(rows[i], rows[i + LANES / 2]);
            next[2 * i + 1] = zip<1>(rows[i], rows[i + LANES / 2]);
        }
        for (int i = 0; i < LANES; ++i) rows[i] = next[i];
    }
    for (int i = 0; i < LANES; ++i) at(to + i * to_row) = rows[i];
}

template <typename... Rest>
inline Vec polynomial(Vec x, double constant, Rest... rest) {
    if constexpr (sizeof...(rest) == 0)
        return all(constant);
    else
        return all(constant) + x * polynomial(x, rest...);
}

// Adding this rounds a float to a whole number, which is then in the low bits of the sum.
constexpr float ROUNDER = 12582912.0f;

// exp(x) for x <= 0, by a Taylor series after taking out a power of two. NaN passes through.
inline Vec decay(Vec x) {
    Vec shifted = x * 1.44269504f + ROUNDER, n = shifted - ROUNDER;
    Vec r = x - n * 0.693359375f + n * 2.12194440e-4f;
    Vec series = polynomial(r, 1, 1, 1. / 2, 1. / 6, 1. / 24, 1. / 120, 1. / 720, 1. / 5040);
    return x < -87.0f ? Vec{} : series * (Vec)((((Ints)shifted + 127) & 0xff) << 23);
}

inline Vec logistic(Vec x) {
    Vec e = decay(-magnitude(x));
    return (x < 0.0f ? e : all(1)) / (1.0f + e);
}

inline Vec hyperbolic_tangent(Vec x) {
    Vec a = magnitude(x), e = decay(-2.0f * a);
    Vec small = a * polynomial(a * a, 1, -1. / 3, 2. / 15, -17. / 315, 62. / 2835);
    return with_sign(a < 0.25f ? small : (1.0f - e) / (1.0f + e), x);
}

// The normal distribution's tail beyond |x|, over exp(-x^2 / 2): Abramowitz and Stegun, 7.1.26.
inline Vec tail_ratio(Vec x) {
    Vec t = 1.0f / (1.0f + 0.23164189f * magnitude(x));
    return 0.5f * t *
           polynomial(t, .254829592, -.284496736, 1.421413741, -1.453152027, 1.061405429);
}

inline void sine_and_cosine(Vec x, Vec& sine, Vec& cosine) {
    Vec shifted = x * 0.318309886f + ROUNDER, n = shifted - ROUNDER;
    Vec r = x - n * 3.140625f - n * 9.67502594e-4f - n * 1.50995799e-7f, q = r * r;  // x - n pi
    Vec sign = ((Ints)shifted & 1) != 0 ? all(-1) : all(1);
    sine = sign * r * polynomial(q, 1, -1. / 6, 1. / 120, -1. / 5040, 1. / 362880, -1. / 39916800);
    cosine = sign * polynomial(q, 1, -1. / 2, 1. / 24, -1. / 720, 1. / 40320, -1. / 3628800,
                               1. / 479001600);
    if (total(magnitude(x)) < 8192) return;
    for (int lane = 0; lane < LANES; ++lane) {  // Too large for that reduction, or not finite.
        sine[lane] = std::sin(x[lane]);
        cosine[lane] = std::cos(x[lane]);
    }
}

// Replaces `count` values by their activations, and keeps the derivatives.
void activate(const Layer& layer, float* values, float* slopes, int64_t count) {
    const float scale = layer.scale, leak = layer.slope;
    auto each = [&](auto function) {
        for (int64_t i = 0; i < count; i += LANES) {
            Vec y, slope;
            function(scale * at(values + i), y, slope);
            at(values + i) = y;
            at(slopes + i) = scale * slope;
        }
    };
    switch (layer.activation) {
        case IDENTITY:
            return each([](Vec x, Vec& y, Vec& d) { y = x, d = all(1); });
        case RELU:
            return each([](Vec x, Vec& y, Vec& d) {
                y = x <= 0.0f ? Vec{} : x, d = x <= 0.0f ? Vec{} : all(1);
            });
        case LEAKY_RELU:
            return each(
                [=](Vec x, Vec& y, Vec& d) { d = x > 0.0f ? all(1) : all(leak), y = d * x; });
        case TANH:
            return each([](Vec x, Vec& y, Vec& d) { y = hyperbolic_tangent(x), d = 1.0f - y * y; });
        case SIGMOID:
            return each([](Vec x, Vec& y, Vec& d) { y = logistic(x), d = y * (1.0f - y); });
        case SILU:
            return each([](Vec x, Vec& y, Vec& d) {
                Vec s = logistic(x);
                y = x * s, d = s * (1.0f + x * (1.0f - s));
            });
        case GELU:
            return each([](Vec x, Vec& y, Vec& d) {
                Vec bell = decay(-0.5f * x * x), tail = bell * tail_ratio(x);
                Vec below = x < 0.0f ? tail : 1.0f - tail;
                y = x * below, d = below + 0.398942280f * x * bell;
            });
        case SINE:
            return each([](Vec x, Vec& y, Vec& d) { sine_and_cosine(x, y, d); });
    }
}

// c[m][n] += sum over k of a[m * a_row + k * a_step] * b[k][n]. Rows of b and c are `width` long.
struct Product {
    const float* a;
    int64_t a_row, a_step;
    const float* b;
    float* c;
    int64_t height, depth, width;

    template <int M, int N>
    void patch(int64_t m, int64_t n) const {
        Vec sums[M][N] = {};
        for (int64_t k = 0; k < depth; ++k)
            for (int i = 0; i < M; ++i)
                for (int j = 0; j < N; ++j)
                    sums[i][j] +=
                        a[(m + i) * a_row + k * a_step] * at(b + k * width + n + j * LANES);
        for (int i = 0; i < M; ++i)
            for (int j = 0; j < N; ++j) at(c + (m + i) * width + n + j * LANES) += sums[i][j];
    }

    template <int N>
    void columns(int64_t n) const {
        int64_t m = 0;
        for (; m + ROWS <= height; m += ROWS) patch<ROWS, N>(m, n);
        for (; m < height; ++m) patch<1, N>(m, n);
    }

    void add() const {
        int64_t n = 0;
        for (; n + 4 * LANES <= width; n += 4 * LANES) columns<4>(n);
        for (; n + 2 * LANES <= width; n += 2 * LANES) columns<2>(n);
        for (; n < width; n += LANES) columns<1>(n);
    }
};

// Zeroed floats that start on a cache line.
class Buffer {
    struct alignas(64) Line {
        float values[16];
    };
    std::vector<Line> lines;

  public:
    explicit Buffer(int64_t count) : lines(count / 16 + 1) {}
    operator float*() { return reinterpret_cast<float*>(lines.data()); }
    void clear() { std::fill(lines.begin(), lines.end(), Line{}); }
};

// With few inputs or outputs, a weight's gradient is summed lane by lane, with no transposing.
inline bool is_thin(const Layer& layer) { return std::min(layer.inputs, layer.outputs) <= 4; }

// One thread's scratch memory, and the work on one set.
class Worker {
    struct Stage {
        Buffer values, slopes, weight_sums, bias_sums;
    };

    const Problem& problem;
    std::vector<Stage> stages;
    Buffer input, error, spare, turned;
    int64_t set = 0, count = 0;  // Of the samples in this block.

    float* of(const Operand& operand) const { return operand.data + set * operand.stride; }
    float* input_to(int64_t l) { return l ? stages[l - 1].values : input; }

    // Copies the samples from `first` on. What sets share comes already turned, as
    // [width][samples].
    void load(const Operand& data, int64_t width, int64_t first, float* block) const {
        const float* from = of(data);
        for (int64_t i = 0; i < width; ++i) {
            if (data.stride == 0)
                std::copy_n(from + i * problem.samples + first, count, block + i * BLOCK);
            else
                for (int64_t s = 0; s < count; ++s)
                    block[i * BLOCK + s] = from[(first + s) * width + i];
        }
        clear_tail(block, width);
    }

    // The unused end of a short block must not add to a gradient, not even as 0 times infinity.
    void clear_tail(float* block, int64_t width) const {
        for (int64_t i = 0; i < width && count < BLOCK; ++i)
            std::fill(block + i * BLOCK + count, block + (i + 1) * BLOCK, 0.0f);
    }

    void forward(int64_t l) {
        const Layer& layer = problem.layers[l];
        float* values = stages[l].values;
        for (int64_t o = 0; o < layer.outputs; ++o)
            std::fill_n(values + o * BLOCK, BLOCK, layer.bias.data ? of(layer.bias)[o] : 0.0f);
        Product{of(layer.weight), layer.inputs, 1,    input_to(l), values,
                layer.outputs,    layer.inputs, BLOCK}
            .add();
        activate(layer, values, stages[l].slopes, layer.outputs * BLOCK);
        clear_tail(values, layer.outputs);
    }

    // The block's summed loss. Leaves its derivative in `error`.
    double judge(int64_t first) {
        const int64_t width = problem.layers[problem.depth - 1].outputs;
        const float* z = stages.back().values;
        if (problem.criterion == CROSS_ENTROPY) return cross_entropy(z, width, first);
        load(problem.y, width, first, error);
        Vec sum{};
        for (int64_t i = 0; i < width * BLOCK; i += LANES) {
            Vec x = at(z + i), y = at(error + i);
            if (problem.criterion == SQUARED_ERROR) {
                sum += (x - y) * (x - y);
                at(error + i) = 2.0f * (x - y);
                continue;
            }
            Vec e = decay(-magnitude(x));
            for (int lane = 0; lane < LANES && i % BLOCK + lane < count; ++lane)
                sum[lane] +=
                    (1 - y[lane]) * x[lane] - std::min(x[lane], 0.0f) + std::log1p(e[lane]);
            at(error + i) = logistic(x) - y;
        }
        return total(sum);
    }

    double cross_entropy(const float* z, int64_t width, int64_t first) {
        const int64_t* classes = problem.classes + set * problem.y.stride + first;
        double loss = 0;
        for (int64_t s = 0; s < count; s += LANES) {
            Vec top = at(z + s), sum{};
            for (int64_t o = 1; o < width; ++o)
                top = at(z + o * BLOCK + s) > top ? at(z + o * BLOCK + s) : top;
            for (int64_t o = 0; o < width; ++o)
                sum += at(error + o * BLOCK + s) = decay(at(z + o * BLOCK + s) - top);
            for (int64_t o = 0; o < width; ++o) at(error + o * BLOCK + s) /= sum;
            for (int64_t i = s; i < std::min(s + LANES, count); ++i) {
                if (classes[i] < 0) {
                    for (int64_t o = 0; o < width; ++o) error[o * BLOCK + i] *= 0;
                    continue;
                }
                loss += std::log(sum[i - s]) + (top[i - s] - z[classes[i] * BLOCK + i]);
                error[classes[i] * BLOCK + i] -= 1;
            }
        }
        return loss;
    }

    // Takes `error` from the derivative in a layer's output to that in its input.
    void backward(int64_t l) {
        const Layer& layer = problem.layers[l];
        Stage& stage = stages[l];
        const float* x = input_to(l);
        // Copies, because a store through a vector might otherwise change any of these.
        float *const error = this->error, *const slopes = stage.slopes,
                     *const bias_sums = stage.bias_sums;
        const bool relu = layer.activation == RELU;
        const int64_t inputs = layer.inputs, outputs = layer.outputs;
        clear_tail(error, outputs);
        clear_tail(slopes, outputs);
        for (int64_t o = 0; o < outputs; ++o) {
            Vec sum{};
            for (int s = 0; s < BLOCK; s += LANES) {
                Vec slope = at(slopes + o * BLOCK + s), scaled = at(error + o * BLOCK + s) * slope;
                // As in torch, a ReLU that is off stops even an infinite gradient.
                sum += at(error + o * BLOCK + s) = relu ? (slope == 0.0f ? Vec{} : scaled) : scaled;
            }
            at(bias_sums + o * LANES) += sum;
        }

        if (is_thin(layer)) {
            for (int64_t o = 0; o < outputs; ++o)
                for (int64_t i = 0; i < inputs; ++i) {
                    Vec sum{};
                    for (int s = 0; s < BLOCK; s += LANES)
                        sum += at(error + o * BLOCK + s) * at(x + i * BLOCK + s);
                    at(stage.weight_sums + (o * inputs + i) * LANES) += sum;
                }
        } else {
            const int64_t width = padded(inputs);
            for (int64_t s = 0; s < count; s += LANES)
                for (int64_t i = 0; i < width; i += LANES)
                    transpose(x + i * BLOCK + s, BLOCK, turned + s * width + i, width);
            Product{error, BLOCK, 1, turned, stage.weight_sums, outputs, count, width}.add();
        }
        if (l == 0) return;
        std::fill_n(static_cast<float*>(spare), inputs * BLOCK, 0.0f);
        Product{of(layer.weight), 1, inputs, error, spare, inputs, outputs, BLOCK}.add();
        std::swap(this->error, spare);
    }

    void store(int64_t l, float factor) {
        const Layer& layer = problem.layers[l];
        Stage& stage = stages[l];
        for (int64_t o = 0; o < layer.outputs; ++o) {
            if (layer.bias_gradient.data)
                of(layer.bias_gradient)[o] = factor * total(at(stage.bias_sums + o * LANES));
            if (!layer.weight_gradient.data) continue;
            float* row = of(layer.weight_gradient) + o * layer.inputs;
            for (int64_t i = 0; i < layer.inputs; ++i)
                row[i] =
                    factor * (is_thin(layer)
                                  ? total(at(stage.weight_sums + (o * layer.inputs + i) * LANES))
                                  : stage.weight_sums[o * padded(layer.inputs) + i]);
        }
        stage.weight_sums.clear();
        stage.bias_sums.clear();
    }

  public:
    Worker(const Problem& problem, int64_t widest)
        : problem(problem),
          input(padded(widest) * BLOCK),
          error(widest * BLOCK),
          spare(widest * BLOCK),
          turned(padded(widest) * BLOCK) {
        for (int64_t l = 0; l < problem.depth; ++l) {
            const Layer& layer = problem.layers[l];
            const int64_t row = is_thin(layer) ? layer.inputs * LANES : padded(layer.inputs);
            stages.push_back({Buffer(padded(layer.outputs) * BLOCK), Buffer(layer.outputs * BLOCK),
                              Buffer(layer.outputs * row), Buffer(layer.outputs * LANES)});
        }
    }

    void run(int64_t k) {
        set = k;
        const int64_t features = problem.layers[0].inputs;
        double loss = 0;
        for (int64_t first = 0; first < problem.samples; first += BLOCK) {
            count = std::min<int64_t>(BLOCK, problem.samples - first);
            load(problem.x, features, first, input);
            for (int64_t l = 0; l < problem.depth; ++l) forward(l);
            loss += judge(first);
            for (int64_t l = problem.depth - 1; l >= 0 && problem.differentiate; --l) backward(l);
        }
        problem.losses[k] = loss * problem.factors[k];
        for (int64_t l = 0; l < problem.depth && problem.differentiate; ++l)
            store(l, problem.factors[k]);
    }
};

}  // namespace

// One thread does all of a set, so the result does not depend on how many threads there are.
extern "C" void dense_chain(const Problem* problem) {
    int64_t widest = problem->layers[0].inputs;
    for (int64_t l = 0; l < problem->depth; ++l)
        widest = std::max(widest, problem->layers[l].outputs);
#pragma omp parallel num_threads(problem->threads)
    {
        Worker worker(*problem, widest);
#pragma omp for schedule(guided)
        for (int64_t k = 0; k < problem->sets; ++k) worker.run(k);
    }
}
