// A chain of dense layers, for each of K parameter sets: its loss or outputs, and their gradient.
// Its matrix product is also exported, for the general path.
//
// Samples go through in blocks, held as [width][BLOCK] so that one vector spans neighbouring
// samples. The vectors are GCC's and Clang's generic ones, which become AVX-512, AVX2 or NEON.

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <utility>
#include <vector>

namespace {

#if defined(__AVX512F__)
constexpr int LANES = 16, ROWS = 6, COLUMNS = 4;  // Of a product, in registers.
#elif defined(__AVX__)
constexpr int LANES = 8, ROWS = 6, COLUMNS = 2;
#elif defined(__aarch64__)
constexpr int LANES = 4, ROWS = 4, COLUMNS = 4;
#else
constexpr int LANES = 4, ROWS = 4, COLUMNS = 2;
#endif
constexpr int BLOCK = 64;

typedef float Vec __attribute__((vector_size(4 * LANES), may_alias));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));

// These mirror the structures in kernel.py. Strides count elements, and are 0 for what sets share.
enum Activation : int64_t { IDENTITY, RELU, LEAKY_RELU, TANH, SIGMOID, GELU, SILU, SINE };
// With NONE, y receives the outputs; or when differentiating, holds the gradient in them.
enum Criterion : int64_t { NONE, SQUARED_ERROR, CROSS_ENTROPY, BINARY_CROSS_ENTROPY };
struct Operand {
    float* data;
    int64_t stride;
};  // For set k, dense from data + k * stride.
struct Layer {
    Operand weight, bias, weight_gradient, bias_gradient;  // All but the weight may be null.
    int64_t inputs, outputs;
    Activation activation;
    double scale, slope;  // The layer gives activation(scale * (W x + b)).

    // The product applies these two itself, and their derivatives need not be kept.
    bool is_affine() const { return activation == IDENTITY && scale == 1; }
    bool is_rectified() const { return activation == RELU && scale == 1; }
    // With few inputs or outputs, a weight's gradient is summed lane by lane, with no transposing.
    bool is_thin() const { return std::min(inputs, outputs) <= 4; }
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

// The first is for a Buffer, which is aligned. The second reads the caller's memory, which is not.
inline Vec& at(float* p) { return *reinterpret_cast<Vec*>(p); }
inline Vec at(const float* p) {
    Vec v;
    std::memcpy(&v, p, sizeof v);
    return v;
}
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
#pragma GCC unroll 4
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

// log(1 + x) for x from 0 to 1, as 2 atanh(x / (2 + x)).
inline Vec log_one_plus(Vec x) {
    Vec r = x / (2.0f + x);
    return r * polynomial(r * r, 2, 2. / 3, 2. / 5, 2. / 7, 2. / 9, 2. / 11, 2. / 13, 2. / 15);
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

// The sums over k of a[m * a_row + k * a_step] * b[k][n], where rows of b are `width` long. Each
// vector of them goes to `finish(m, n, sums)` straight from its register.
template <typename Finish>
struct Product {
    const float* a;
    int64_t a_row, a_step;
    const float* b;
    int64_t height, depth, width;
    Finish finish;

    template <int M, int N>
    void patch(int64_t m, int64_t n) const {
        Vec sums[M][N] = {};
        const float *left = a + m * a_row, *right = b + n;
        for (int64_t k = 0; k < depth; ++k, left += a_step, right += width)
            for (int i = 0; i < M; ++i)
                for (int j = 0; j < N; ++j) sums[i][j] += left[i * a_row] * at(right + j * LANES);
        const Finish finish = this->finish;  // A store through a vector cannot change a copy.
#pragma GCC unroll 24
        for (int i = 0; i < M * N; ++i) finish(m + i / N, n + i % N * LANES, sums[i / N][i % N]);
    }

    template <int M>
    void rows(int64_t m) const {
        int64_t n = 0;
        for (; n + COLUMNS * LANES <= width; n += COLUMNS * LANES) patch<M, COLUMNS>(m, n);
        for (; n + 2 * LANES <= width; n += 2 * LANES) patch<M, 2>(m, n);
        for (; n < width; n += LANES) patch<M, 1>(m, n);
    }

    void run() const {
        int64_t m = 0;
        for (; m + ROWS <= height; m += ROWS) rows<ROWS>(m);
        for (; m + 2 <= height; m += 2) rows<2>(m);
        for (; m < height; ++m) rows<1>(m);
    }
};
template <typename Finish>
Product(const float*, int64_t, int64_t, const float*, int64_t, int64_t, int64_t, Finish)
    -> Product<Finish>;

// Zeroed floats that start on a cache line.
class Buffer {
    struct alignas(64) Line {
        float values[16];
    };
    std::vector<Line> lines;

  public:
    explicit Buffer(int64_t count) : lines(count / 16 + 1) {}
    operator float*() { return reinterpret_cast<float*>(lines.data()); }
};

// One thread's scratch memory, and the work on one set.
class Worker {
    struct Stage {
        Buffer values, slopes, weight_sums, bias_sums;
    };

    const Problem& problem;
    std::vector<Stage> stages;
    Buffer input, error, spare, turned;
    int64_t set = 0, first = 0, count = 0;  // The block holds `count` samples from `first` on.

    float* of(const Operand& operand) const { return operand.data + set * operand.stride; }
    float* input_to(int64_t l) { return l ? stages[l - 1].values : input; }

    // Copies the block's samples. What sets share comes already turned, as [width][samples].
    void load(const Operand& data, int64_t width, float* block) const {
        const float* from = of(data);
        const int64_t samples = problem.samples, first = this->first, count = this->count;
        const int64_t whole = count / LANES * LANES;
        int64_t i = 0;
        if (data.stride == 0 || width == 1)
            for (; i < width; ++i) {
                const float* row = from + i * samples + first;
                for (int64_t s = 0; s < whole; s += LANES) at(block + i * BLOCK + s) = at(row + s);
                for (int64_t s = whole; s < count; ++s) block[i * BLOCK + s] = row[s];
            }
        from += first * width;
        for (; i + LANES <= width && whole == count; i += LANES)
            for (int64_t s = 0; s < count; s += LANES)
                transpose(from + s * width + i, width, block + i * BLOCK + s, BLOCK);
        for (; i < width; ++i)
            for (int64_t s = 0; s < count; ++s) block[i * BLOCK + s] = from[s * width + i];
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
        const float* bias = layer.bias.data ? of(layer.bias) : nullptr;
        const Vec floor = all(layer.is_rectified() ? 0 : -INFINITY);
        auto finish = [=](int64_t o, int64_t s, Vec sum) {
            if (bias) sum += bias[o];
            at(values + o * BLOCK + s) = sum < floor ? floor : sum;
        };
        Product{of(layer.weight), layer.inputs, 1,     input_to(l),
                layer.outputs,    layer.inputs, BLOCK, finish}
            .run();
        if (!layer.is_affine() && !layer.is_rectified())
            activate(layer, values, stages[l].slopes, layer.outputs * BLOCK);
        clear_tail(values, layer.outputs);
    }

    // The block's summed loss. Leaves its derivative in `error`.
    double judge() {
        const int64_t width = problem.layers[problem.depth - 1].outputs;
        const float* z = stages.back().values;
        if (problem.criterion == CROSS_ENTROPY) return cross_entropy(z, width);
        if (problem.criterion == NONE && !problem.differentiate) {
            float* outputs = of(problem.y) + first * width;
            for (int64_t s = 0; s < count; ++s)
                for (int64_t o = 0; o < width; ++o) outputs[s * width + o] = z[o * BLOCK + s];
            return 0;
        }
        float* const error = this->error;
        load(problem.y, width, error);
        Vec sum{};
        if (problem.criterion == SQUARED_ERROR)
            for (int64_t i = 0; i < width * BLOCK; i += LANES) {
                Vec gap = at(z + i) - at(error + i);
                sum += gap * gap, at(error + i) = 2.0f * gap;
            }
        if (problem.criterion == BINARY_CROSS_ENTROPY)
            for (int64_t i = 0; i < width * BLOCK; i += LANES) {
                Vec x = at(z + i), y = at(error + i), e = decay(-magnitude(x));
                Vec loss = (1.0f - y) * x - (x > 0.0f ? Vec{} : x) + log_one_plus(e);
                for (int64_t s = std::max<int64_t>(count - i % BLOCK, 0); s < LANES; ++s)
                    loss[s] = 0;
                sum += loss, at(error + i) = logistic(x) - y;
            }
        return total(sum);
    }

    double cross_entropy(const float* z, int64_t width) {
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

    // Takes `error` back through a layer's activation, and sums it for the bias.
    void deactivate(int64_t l) {
        const Layer& layer = problem.layers[l];
        Stage& stage = stages[l];
        // Copies, because a store through a vector might otherwise change any of these.
        float *const error = this->error, *const values = stage.values,
                     *const slopes = stage.slopes, *const sums = stage.bias_sums;
        const int64_t outputs = layer.outputs;
        const bool fresh = first == 0;
        auto each = [&](auto function) {
            for (int64_t o = 0; o < outputs; ++o) {
                Vec sum{};
                for (int64_t i = o * BLOCK; i < (o + 1) * BLOCK; i += LANES)
                    sum += at(error + i) = function(at(error + i), i);
                at(sums + o * LANES) = fresh ? sum : sum + at(sums + o * LANES);
            }
        };
        clear_tail(error, outputs);
        if (layer.is_affine()) return each([](Vec e, int64_t) { return e; });
        // As in torch, a ReLU that is off stops even an infinite gradient.
        if (const float scale = layer.scale; layer.activation == RELU)
            return each(
                [=](Vec e, int64_t i) { return at(values + i) <= 0.0f ? Vec{} : scale * e; });
        clear_tail(slopes, outputs);
        each([=](Vec e, int64_t i) { return e * at(slopes + i); });
    }

    // Takes `error` from the derivative in a layer's output to that in its input.
    void backward(int64_t l) {
        deactivate(l);
        const Layer& layer = problem.layers[l];
        const int64_t inputs = layer.inputs, outputs = layer.outputs, width = padded(inputs);
        float *const x = input_to(l), *const error = this->error, *const next = spare,
                     *const sums = stages[l].weight_sums;
        const bool fresh = first == 0;
        auto add = [=](int64_t i, Vec sum) { at(sums + i) = fresh ? sum : sum + at(sums + i); };
        if (layer.weight_gradient.data && layer.is_thin()) {
            for (int64_t o = 0; o < outputs; ++o)
                for (int64_t i = 0; i < inputs; ++i) {
                    Vec sum{};
                    for (int s = 0; s < BLOCK; s += LANES)
                        sum += at(error + o * BLOCK + s) * at(x + i * BLOCK + s);
                    add((o * inputs + i) * LANES, sum);
                }
        } else if (layer.weight_gradient.data) {
            for (int64_t i = 0; i < width; i += LANES)
                for (int64_t s = 0; s < count; s += LANES)
                    transpose(x + i * BLOCK + s, BLOCK, turned + s * width + i, width);
            auto finish = [=](int64_t o, int64_t i, Vec sum) { add(o * width + i, sum); };
            Product{error, BLOCK, 1, turned, outputs, count, width, finish}.run();
        }
        if (l == 0) return;
        auto finish = [=](int64_t i, int64_t s, Vec sum) { at(next + i * BLOCK + s) = sum; };
        Product{of(layer.weight), 1, inputs, error, inputs, outputs, BLOCK, finish}.run();
        std::swap(this->error, spare);
    }

    void store(int64_t l, float factor) {
        const Layer& layer = problem.layers[l];
        const int64_t inputs = layer.inputs;
        const float* sums = stages[l].weight_sums;
        for (int64_t o = 0; o < layer.outputs; ++o) {
            if (layer.bias_gradient.data)
                of(layer.bias_gradient)[o] = factor * total(at(stages[l].bias_sums + o * LANES));
            if (!layer.weight_gradient.data) continue;
            float* row = of(layer.weight_gradient) + o * inputs;
            if (layer.is_thin())
                for (int64_t i = 0; i < inputs; ++i)
                    row[i] = factor * total(at(sums + (o * inputs + i) * LANES));
            else
                for (int64_t i = 0; i < inputs; ++i) row[i] = factor * sums[o * padded(inputs) + i];
        }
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
            const int64_t row = layer.is_thin() ? layer.inputs * LANES : padded(layer.inputs);
            stages.push_back({Buffer(padded(layer.outputs) * BLOCK), Buffer(layer.outputs * BLOCK),
                              Buffer(layer.outputs * row), Buffer(layer.outputs * LANES)});
        }
    }

    void run(int64_t k) {
        set = k;
        const int64_t features = problem.layers[0].inputs;
        double loss = 0;
        for (first = 0; first < problem.samples; first += BLOCK) {
            count = std::min<int64_t>(BLOCK, problem.samples - first);
            load(problem.x, features, input);
            for (int64_t l = 0; l < problem.depth; ++l) forward(l);
            loss += judge();
            for (int64_t l = problem.depth - 1; l >= 0 && problem.differentiate; --l) backward(l);
        }
        problem.losses[k] = loss * problem.factors[k];
        for (int64_t l = 0; l < problem.depth && problem.differentiate; ++l)
            store(l, problem.factors[k]);
    }
};

struct Matrices {
    const float* data;
    int64_t next, row, column;  // Strides.
};

// Copies `count` columns of b into rows of `padded(count)`.
void pack(Matrices b, int64_t depth, int64_t count, float* panel) {
    const int64_t width = padded(count), whole = count / LANES * LANES;
    int64_t k = 0;
    if (b.column == 1)
        for (; k < depth; ++k)
            for (int64_t n = 0; n < whole; n += LANES)
                at(panel + k * width + n) = at(b.data + k * b.row + n);
    for (; b.row == 1 && k + LANES <= depth; k += LANES)
        for (int64_t n = 0; n < whole; n += LANES)
            transpose(b.data + k + n * b.column, b.column, panel + k * width + n, width);
    for (int64_t i = whole == count ? k : 0; i < depth; ++i)
        for (int64_t n = i < k ? whole : 0; n < count; ++n)
            panel[i * width + n] = b.data[i * b.row + n * b.column];
}

}  // namespace

// c = a b for each of `count` matrices, a panel of BLOCK columns at a time.
extern "C" void batched_product(Matrices a, Matrices b, float* c, int64_t count, int64_t height,
                                int64_t depth, int64_t width, int64_t threads) {
    const int64_t panels = (width + BLOCK - 1) / BLOCK;
#pragma omp parallel num_threads(threads)
    {
        Buffer panel(depth * std::min<int64_t>(padded(width), BLOCK)), edge(height * LANES);
#pragma omp for schedule(static)
        for (int64_t job = 0; job < count * panels; ++job) {
            const int64_t k = job / panels, first = job % panels * BLOCK;
            const int64_t columns = std::min<int64_t>(width - first, BLOCK);
            pack({b.data + k * b.next + first * b.column, 0, b.row, b.column}, depth, columns,
                 panel);
            float* const corner = c + k * height * width + first;
            float* const ends = edge;  // Takes each row's last vector, if that would overrun it.
            auto finish = [=](int64_t m, int64_t n, Vec sum) {
                float* to = n + LANES <= columns ? corner + m * width + n : ends + m * LANES;
                std::memcpy(to, &sum, sizeof sum);
            };
            Product{a.data + k * a.next, a.row, a.column, panel, height, depth,
                    padded(columns),     finish}
                .run();
            for (int64_t m = 0, rest = columns % LANES; rest && m < height; ++m)
                std::copy_n(ends + m * LANES, rest, corner + m * width + columns - rest);
        }
    }
}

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
