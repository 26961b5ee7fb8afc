// The value and the slope of each activation.

#pragma once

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

// The slope at `value`, which is the result for the functions that `Pointwise::reads_result` names.
DEVICE float slope_from(Function function, float value) {
    switch (function.kind) {
    case SIGMOID: return value * (1 - value);
    case TANH: return 1 - value * value;
    default: return evaluate(function, value).slope;
    }
}
