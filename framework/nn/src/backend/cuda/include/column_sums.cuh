// Sums down the columns of a stack of matrices, in one launch and in a fixed order.
//
// A block has a pack of columns for each of its x, and deals the rows out to its y and to the blocks
// along the grid's y. Whichever of those ends last adds up what all of them found.

#pragma once

#include "common.cuh"

constexpr int MAX_COLUMN_THREADS = 256;

struct Columns {
    // Room for every block's sums.
    Pack* partials;
    // A zero for each x of the grid, which is zero again afterwards.
    unsigned* arrivals;
    int rows;
    int cols;
};

// A thread's columns.
struct Strip {
    int matrix;
    int col;
    // The columns from there on; not positive for a spare thread.
    int count;
};

DEVICE Strip own_strip(int cols) {
    int width = PACK * blockDim.x;
    int matrix = blockIdx.x;
    int col = width * take_digit(matrix, (cols + width - 1) / width) + PACK * threadIdx.x;
    return {matrix, col, cols - col};
}

// Leaves the sums over a block's y in the threads whose y is zero.
template <int N> DEVICE void sum_over_block(Pack (&sums)[N]) {
    __shared__ Pack handed[N][MAX_COLUMN_THREADS];
    int own = threadIdx.y * blockDim.x + threadIdx.x;
    for (int half = blockDim.y / 2; half > 0; half /= 2) {
        if (half <= threadIdx.y && threadIdx.y < 2 * half) {
            UNROLLED(n, N) handed[n][own] = sums[n];
        }
        __syncthreads();
        if (threadIdx.y < half) {
            UNROLLED(n, N) add_to(sums[n], handed[n][own + half * blockDim.x]);
        }
    }
}

// Publishes what this block has written, and says whether all others along the grid's y have too.
DEVICE bool arrives_last(unsigned* arrivals) {
    __shared__ bool is_last;
    __threadfence();
    __syncthreads();
    if (threadIdx.x == 0 && threadIdx.y == 0) {
        is_last = atomicInc(arrivals + blockIdx.x, gridDim.y - 1) == gridDim.y - 1;
    }
    __syncthreads();
    return is_last;
}

// The writes of other blocks do not reach the L1 cache.
DEVICE Pack load_past_l1(const Pack* from) {
    Pack values;
    UNROLLED(i, PACK / 4) {
        reinterpret_cast<float4*>(values.at)[i] = __ldcg(reinterpret_cast<const float4*>(from) + i);
    }
    return values;
}

// Calls `add_row(row, at)`, which adds to `sums`, for this thread's rows; `at` is where its pack is in
// the stack. Returns whether this thread ends up with the totals of its strip.
template <int N, class AddRow>
DEVICE bool sum_columns(Columns columns, Strip strip, Pack (&sums)[N], AddRow add_row) {
    UNROLLED(n, N) sums[n] = splat(0);
    int first_row = blockIdx.y * blockDim.y + threadIdx.y;
    for (int row = first_row; strip.count > 0 && row < columns.rows; row += gridDim.y * blockDim.y) {
        add_row(row, (strip.matrix * columns.rows + row) * columns.cols + strip.col);
    }
    sum_over_block(sums);
    if (gridDim.y > 1) {
        auto partials_of = [&](int block) {
            return columns.partials + ((blockIdx.x * gridDim.y + block) * blockDim.x + threadIdx.x) * N;
        };
        if (threadIdx.y == 0) {
            UNROLLED(n, N) partials_of(blockIdx.y)[n] = sums[n];
        }
        if (!arrives_last(columns.arrivals)) {
            return false;
        }
        UNROLLED(n, N) sums[n] = splat(0);
        for (int block = threadIdx.y; block < gridDim.y; block += blockDim.y) {
            UNROLLED(n, N) add_to(sums[n], load_past_l1(partials_of(block) + n));
        }
        sum_over_block(sums);
    }
    return threadIdx.y == 0 && strip.count > 0;
}
