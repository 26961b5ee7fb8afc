// Sums, norms and optimizers, each for many f32 tensors in one launch.
//
// A `norm`, where present, is the gradient's. If it is not finite, the update is held back.

#include "row_sums.cuh"

constexpr int THREADS = 256;
constexpr int BLOCK_ELEMENTS = 2 * PACK * THREADS;
// As many as fit into the 4 KiB of a kernel's parameters.
constexpr int MAX_PARTS = 48;

// Tensors of one length, and the numbers to use on them. Each kernel says which is which.
struct Part {
    float* tensors[5];
    int len;
    int first_block;
    float numbers[8];
};

struct Parts {
    Part at[MAX_PARTS];
    long long count;
};

#define PARTS const __grid_constant__ Parts parts

DEVICE const Part& own_part(const Parts& parts) {
    int low = 0;
    for (int high = parts.count; high - low > 1;) {
        int middle = (low + high) / 2;
        (parts.at[middle].first_block <= blockIdx.x ? low : high) = middle;
    }
    return parts.at[low];
}

// Calls `visit(at, count)` for this thread's packs of its block's part.
template <class Visit> DEVICE void for_own_packs(const Part& part, Visit visit) {
    int start = (blockIdx.x - part.first_block) * BLOCK_ELEMENTS;
    int end = min(part.len, start + BLOCK_ELEMENTS);
    for (int at = start + PACK * threadIdx.x; at < end; at += PACK * THREADS) {
        visit(at, end - at);
    }
}

DEVICE bool is_held_back(const float* norm) {
    return norm && !isfinite(*norm);
}

// sum = kept · sum + share · term. A sum that is not kept need not hold numbers, and the term may be
// absent. `squares`, if present, gets each block's sum of the squares of the result.
KERNEL combine(PARTS, double* squares) {
    const Part& part = own_part(parts);
    float* sum = part.tensors[0];
    const float* term = part.tensors[1];
    float kept = part.numbers[0];
    float share = part.numbers[1];
    double own_squares = 0;
    for_own_packs(part, [&](int at, int count) {
        Pack values = splat(0);
        if (kept != 0) add_to(values, load(sum + at, count), kept);
        if (term && kept == 0 && share == 1) {
            // A copy keeps every bit, since a buffer may hold the bytes of another type. Arithmetic would change a NaN's.
            values = load(term + at, count);
        } else if (term) {
            add_to(values, load(term + at, count), share);
        }
        if (term || kept != 1) store(sum + at, values, count);
        if (squares) UNROLLED(i, PACK) own_squares += double(values.at[i]) * values.at[i];
    });
    if (squares) {
        own_squares = row_sum(own_squares);
        if (threadIdx.x == 0) squares[blockIdx.x] = own_squares;
    }
}

// One block adds up the squares. The norm is NaN after an `earlier` one that was not finite, so that
// nothing is learned before the host has heard of that.
KERNEL finish_norm(const double* squares, int count, const float* earlier, float* norm, double* for_host) {
    double sum = 0;
    for (int at = threadIdx.x; at < count; at += blockDim.x) {
        sum += squares[at];
    }
    sum = row_sum(sum);
    if (threadIdx.x == 0) {
        *norm = is_held_back(earlier) ? CUDART_NAN_F : float(sqrt(sum));
        *for_host = *norm;
    }
}

KERNEL add_rows(const float* rows, float* sum, int count, int len) {
    int at = PACK * thread_number();
    if (at >= len) {
        return;
    }
    Pack values = load(rows + at, len - at);
    for (int row = 1; row < count; row++) {
        add_to(values, load(rows + row * len + at, len - at));
    }
    store(sum + at, values, len - at);
}

// Copies between some rows of a table, which begin at `starts`, and the vector that has them side by side from `first_column` on.
KERNEL copy_rows(float* table, const long long* starts, int width, int first_column, float* values, int len, int is_to_table) {
    int at = thread_number();
    if (at >= len) {
        return;
    }
    float* in_table = table + starts[(first_column + at) / width] + (first_column + at) % width;
    if (is_to_table) {
        *in_table = values[at];
    } else {
        values[at] = *in_table;
    }
}

// With PyTorch's formulas.
KERNEL clip(PARTS, const float* norm, float limit, int is_by_value) {
    float scale = limit / (*norm + 1e-6f);
    if (!is_by_value && !(scale < 1)) {
        return;
    }
    const Part& part = own_part(parts);
    for_own_packs(part, [&](int at, int count) {
        Pack values = load(part.tensors[0] + at, count);
        UNROLLED(i, PACK) values.at[i] = is_by_value ? fminf(fmaxf(values.at[i], -limit), limit) : values.at[i] * scale;
        store(part.tensors[0] + at, values, count);
    });
}

enum WeightFormat { F32, F16, BF16 };

// One weight, its gradient and its state. State that the optimizer does not keep is zero.
struct Weight {
    float& value;
    float gradient;
    float& first;
    float& second;
    float& third;
};

// The tensors are the weights, their gradient, and up to three of state.
template <class Step> DEVICE void optimize(const Part& part, const float* norm, int format, Step step) {
    constexpr int STATES = 3;
    if (is_held_back(norm)) {
        return;
    }
    for_own_packs(part, [&](int at, int count) {
        Pack weights = load(part.tensors[0] + at, count);
        Pack gradients = load(part.tensors[1] + at, count);
        Pack state[STATES];
        UNROLLED(n, STATES) state[n] = load_or(0, part.tensors[2 + n], at, count);
        UNROLLED(i, PACK) {
            float& weight = weights.at[i];
            step(Weight{weight, gradients.at[i], state[0].at[i], state[1].at[i], state[2].at[i]});
            if (format == F16) weight = __half(weight);
            if (format == BF16) weight = __nv_bfloat16(weight);
        }
        store(part.tensors[0] + at, weights, count);
        UNROLLED(n, STATES) if (part.tensors[2 + n]) store(part.tensors[2 + n] + at, state[n], count);
    });
}

// The state is the velocity.
KERNEL sgd(PARTS, const float* norm, int format) {
    const Part& part = own_part(parts);
    float lr = part.numbers[0];
    float weight_decay = part.numbers[1];
    float momentum = part.numbers[2];
    float undamped = part.numbers[3];
    bool is_nesterov = part.numbers[4] != 0;
    optimize(part, norm, format, [&](Weight weight) {
        float& velocity = weight.first;
        float gradient = weight.gradient + weight_decay * weight.value;
        velocity = momentum * velocity + undamped * gradient;
        weight.value -= lr * (is_nesterov ? gradient + momentum * velocity : velocity);
    });
}

// The state is the two moments. The bias corrections are folded into `gain` and `eps`.
KERNEL adam(PARTS, const float* norm, int format) {
    const Part& part = own_part(parts);
    float lr = part.numbers[0];
    float first_share = part.numbers[1];
    float second_kept = part.numbers[2];
    float second_share = part.numbers[3];
    float gain = part.numbers[4];
    float eps = part.numbers[5];
    float coupled_decay = part.numbers[6];
    float decoupled_decay = part.numbers[7];
    optimize(part, norm, format, [&](Weight weight) {
        float gradient = weight.gradient + coupled_decay * weight.value;
        weight.first += first_share * (gradient - weight.first);
        weight.second = second_kept * weight.second + second_share * gradient * gradient;
        weight.value -= lr * (decoupled_decay * weight.value + gain * weight.first / (sqrtf(weight.second) + eps));
    });
}

// The state is the mean square, the mean if it is centred, and the velocity.
KERNEL rms_prop(PARTS, const float* norm, int format) {
    const Part& part = own_part(parts);
    float lr = part.numbers[0];
    float weight_decay = part.numbers[1];
    float kept = part.numbers[2];
    float share = part.numbers[3];
    float eps = part.numbers[4];
    float momentum = part.numbers[5];
    bool is_centred = part.tensors[3];
    optimize(part, norm, format, [&](Weight weight) {
        float& mean_square = weight.first;
        float& mean = weight.second;
        float& velocity = weight.third;
        float gradient = weight.gradient + weight_decay * weight.value;
        mean_square = kept * mean_square + share * gradient * gradient;
        if (is_centred) mean += share * (gradient - mean);
        // Rounding can take a steady gradient's variance below zero.
        float spread = fmaxf(mean_square - mean * mean, 0);
        velocity = momentum * velocity + gradient / (sqrtf(spread) + eps);
        weight.value -= lr * velocity;
    });
}

// Where a backward pass starts. A loss that is not finite gives NaN, and so a norm that holds the update back.
KERNEL seed(const float* loss, float* gradient, float scale) {
    *gradient = isfinite(*loss) ? scale : CUDART_NAN_F;
}
