// Ops on each element by itself, or on pairs.

#include "common.cuh"

enum FunctionKind {
    RELU, RELU2, RELU6, LEAKY_RELU, ELU, GELU, GELU_TANH, SILU, SIGMOID, TANH, HARD_SIGMOID, HARD_SWISH, MISH,
    SOFTPLUS, ABS, HUBER, IDENTITY
};

struct Function {
    int kind;
    // The slope of a leaky ReLU, ELU's alpha, or Huber's delta.
    float alpha;
    float scale;
};

struct Point {
    float value;
    float slope;
};

DEVICE float sigmoid(float x) {
    return 1 / (1 + expf(-x));
}

// A NaN is passed on.
DEVICE float positive_part(float x) {
    return x <= 0 ? 0 : x;
}

DEVICE float softplus(float x) {
    return positive_part(x) + log1pf(expf(-fabsf(x)));
}

// x clamped to 0..=6.
DEVICE Point ramp(float x) {
    return {x >= 6 ? 6 : positive_part(x), float(0 < x && x < 6)};
}

// x · σ(inner), where `growth` is the slope of `inner`.
DEVICE Point gated(float x, float inner, float growth) {
    float gate = sigmoid(inner);
    return {x * gate, gate + x * gate * sigmoid(-inner) * growth};
}

// At a kink, the slope is PyTorch's.
DEVICE Point evaluate(Function function, float x) {
    constexpr float GELU_LINEAR = 1.5957691216057308f;
    constexpr float GELU_CUBIC = GELU_LINEAR * 0.044715f;
    constexpr float NORMAL_PEAK = 0.3989422804014327f;
    float alpha = function.alpha;
    switch (function.kind) {
    case RELU: return {positive_part(x), float(!(x <= 0))};
    case RELU2: return {positive_part(x) * positive_part(x), 2 * positive_part(x)};
    case RELU6: return ramp(x);
    case LEAKY_RELU: return x <= 0 ? Point{alpha * x, alpha} : Point{x, 1};
    case ELU: {
        Point unscaled = x <= 0 ? Point{alpha * expm1f(x), alpha * expf(x)} : Point{x, 1};
        return {function.scale * unscaled.value, function.scale * unscaled.slope};
    }
    case GELU: {
        float cdf = 0.5f + 0.5f * erff(x * CUDART_SQRT_HALF_F);
        return {x * cdf, cdf + x * NORMAL_PEAK * expf(-0.5f * x * x)};
    }
    case GELU_TANH: return gated(x, x * (GELU_LINEAR + GELU_CUBIC * x * x), GELU_LINEAR + 3 * GELU_CUBIC * x * x);
    case SILU: return gated(x, x, 1);
    case SIGMOID: return {sigmoid(x), sigmoid(x) * sigmoid(-x)};
    case TANH: return {tanhf(x), 1 - tanhf(x) * tanhf(x)};
    case HARD_SIGMOID: return {ramp(x + 3).value / 6, ramp(x + 3).slope / 6};
    case HARD_SWISH: return {x * ramp(x + 3).value / 6, (ramp(x + 3).value + x * ramp(x + 3).slope) / 6};
    case MISH: {
        float gate = tanhf(softplus(x));
        return {x * gate, gate + x * sigmoid(x) * (1 - gate * gate)};
    }
    case SOFTPLUS: return {softplus(x), sigmoid(x)};
    case ABS: return {fabsf(x), float(x > 0) - float(x < 0)};
    case HUBER: {
        float slope = fabsf(x) <= alpha ? x : copysignf(alpha, x);
        return {slope * (x - 0.5f * slope), slope};
    }
    default: return {x, 1};
    }
}

// y = function(x + bias). The bias may be absent, and `y` may be `x`.
KERNEL activate(const T* x, const float* bias, T* y, Function function, int rows, int cols) {
    Cell cell = own_cell(cols);
    if (cell.row >= rows) {
        return;
    }
    Quad values = load(x + cell.at, cell.count);
    add_to(values, load_or(0, bias, cell.col, cell.count));
    UNROLLED(i, QUAD) values.at[i] = evaluate(function, values.at[i]).value;
    store(y + cell.at, values, cell.count);
}

KERNEL activate_backward(const T* x, const float* bias, const T* dy, T* dx, Function function, int rows, int cols) {
    Cell cell = own_cell(cols);
    if (cell.row >= rows) {
        return;
    }
    Quad inputs = load(x + cell.at, cell.count);
    add_to(inputs, load_or(0, bias, cell.col, cell.count));
    Quad gradients = load(dy + cell.at, cell.count);
    UNROLLED(i, QUAD) {
        float slope = evaluate(function, inputs.at[i]).slope;
        // As in PyTorch, a ReLU that is off stops an infinite gradient too.
        gradients.at[i] = function.kind == RELU && slope == 0 ? 0 : gradients.at[i] * slope;
    }
    store(dx + cell.at, gradients, cell.count);
}

// Adds `b` to each row of `a`.
KERNEL add(const T* a, const T* b, T* y, int rows, int cols) {
    Cell cell = own_cell(cols);
    if (cell.row >= rows) {
        return;
    }
    Quad sums = load(a + cell.at, cell.count);
    add_to(sums, load(b + cell.col, cell.count));
    store(y + cell.at, sums, cell.count);
}

KERNEL drop_out(const T* x, T* y, DropMask mask, int len) {
    int at = QUAD * thread_number();
    if (at >= len) {
        return;
    }
    Quad values = load(x + at, len - at);
    UNROLLED(i, QUAD) values.at[i] *= mask.factor(at + i);
    store(y + at, values, len - at);
}

struct Rotation {
    int pairs;
    int pairs_per_row;
    int rows_per_sample;
    int rows_per_token;
    int tokens;
    int table_len;
    int is_interleaved;
    // -1 undoes 1.
    int direction;
};

// Rotary embedding, with a thread for each pair.
KERNEL rotate(const T* x, const float* cosines, const float* sines, T* y, Rotation rotation) {
    int row = thread_number();
    if (row >= rotation.pairs) {
        return;
    }
    int half = rotation.pairs_per_row;
    int pair = take_digit(row, half);
    int sample = row / rotation.rows_per_sample;
    int token = row / rotation.rows_per_token % rotation.tokens;
    // A table without a batch axis wraps round.
    int angle = (sample * rotation.tokens + token) * half % rotation.table_len + pair;
    int first = 2 * half * row + (rotation.is_interleaved ? 2 * pair : pair);
    int second = first + (rotation.is_interleaved ? 1 : half);
    float cos = cosines[angle];
    float sin = sines[angle] * rotation.direction;
    float a = x[first];
    float b = x[second];
    y[first] = a * cos - b * sin;
    y[second] = b * cos + a * sin;
}
