// Sums along rows, in a fixed order. A row has either one warp, or a whole block.

#pragma once

#include "common.cuh"

// It may be launched with the largest block, and must leave that enough registers.
#define ROW_KERNEL KERNEL __launch_bounds__(1024, 1)

DEVICE int own_row() {
    return blockIdx.x * blockDim.y + threadIdx.y;
}

// Runs over this thread's packs of a row.
#define OWN_PACKS(col, cols) \
    _Pragma("unroll 1") for (int col = PACK * threadIdx.x; col < (cols); col += PACK * blockDim.x)

template <class Number, class Combine> DEVICE Number over_warp(Number value, Combine combine) {
    for (int distance = WARP / 2; distance > 0; distance /= 2) {
        value = combine(value, __shfl_xor_sync(WHOLE_WARP, value, distance));
    }
    return value;
}

// Gives each thread of a row the combination of all their values.
template <class Number, class Combine> DEVICE Number over_row(Number value, Number neutral, Combine combine) {
    __shared__ Number by_warp[WARP];
    value = over_warp(value, combine);
    if (blockDim.x == WARP) {
        return value;
    }
    int lane = threadIdx.x % WARP;
    // An earlier call may still be reading.
    __syncthreads();
    if (lane == 0) {
        by_warp[threadIdx.x / WARP] = value;
    }
    __syncthreads();
    return over_warp(lane < blockDim.x / WARP ? by_warp[lane] : neutral, combine);
}

template <class Number> DEVICE Number row_sum(Number value) {
    return over_row(value, Number(0), [](Number a, Number b) { return a + b; });
}

// What turns a row into log probabilities. The two are kept apart, since their sum would lose digits.
struct Normaliser {
    float max;
    float log_sum;

    DEVICE float log_probability(float x) const {
        return x - max - log_sum;
    }
};

DEVICE Normaliser normaliser_of(const T* row, int cols) {
    float max = -CUDART_INF_F;
    OWN_PACKS(col, cols) {
        Pack x = load(row + col, cols - col);
        UNROLLED(i, PACK) if (col + i < cols) max = fmaxf(max, x.at[i]);
    }
    max = over_row(max, -CUDART_INF_F, [](float a, float b) { return fmaxf(a, b); });
    float sum = 0;
    OWN_PACKS(col, cols) {
        Pack x = load(row + col, cols - col);
        UNROLLED(i, PACK) if (col + i < cols) sum += expf(x.at[i] - max);
    }
    return {max, logf(row_sum(sum))};
}
