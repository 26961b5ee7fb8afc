// Products of small matrices by one warp: on tensor cores for 16 bits, and else with plain arithmetic.
//
// A tile is a matrix in shared memory. A fragment is a matrix of 16 rows in a warp's registers, laid
// out as `mma` wants: a lane has two neighbouring columns of every eight, in two rows that are 8 apart.

#pragma once

#include "common.cuh"

constexpr int FRAGMENT_ROWS = 16;
// The elements in 16 bytes.
constexpr int CHUNK = 16 / sizeof(T);

#if __CUDA_ARCH__ >= 800 && defined(MMA_TYPE)
#define HAS_MMA 1
#else
#define HAS_MMA 0
#endif

// Starts to copy a value into shared memory, or zeros unless it `is_there`. The pointer must be valid all the same.
template <class Value> DEVICE void start_copy(Value* to, const Value* from, bool is_there) {
#if __CUDA_ARCH__ >= 800
    unsigned place = __cvta_generic_to_shared(to);
    size_t source = __cvta_generic_to_global(from);
    int bytes = is_there ? sizeof(Value) : 0;
    // Only copies of 16 bytes can go past the L1 cache.
    if constexpr (sizeof(Value) == 16) {
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(place), "l"(source), "r"(bytes) : "memory");
    } else {
        asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(place), "l"(source), "n"(sizeof(Value)), "r"(bytes)
                     : "memory");
    }
#else
    *to = is_there ? *from : Value{};
#endif
}

// Waits for the copies that the threads of the block have started.
DEVICE void await_copies() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.wait_all;" ::: "memory");
#endif
    __syncthreads();
}

// Calls `use(step, buffer)` for each step, while `fetch(step, buffer)` fills the other of two buffers for the next.
template <class Fetch, class Use> DEVICE void double_buffered(int steps, Fetch fetch, Use use) {
#pragma unroll 1
    for (int step = -1; step < steps; step++) {
        if (step + 1 < steps) fetch(step + 1, (step + 1) & 1);
        if (step >= 0) use(step, step & 1);
        await_copies();
    }
}

// A matrix in global memory.
struct Rows {
    T* first;
    int stride;
    int rows;
    int cols;
};

template <int ROWS, int COLS> struct Tile {
    // The spare chunk puts eight rows into different banks.
    T at[ROWS][COLS + CHUNK];

    // The whole block starts to copy a matrix in, and fills the rest with zeros.
    DEVICE void start_filling(Rows from) {
        bool is_aligned = (from.cols | from.stride) % CHUNK == 0 && size_t(from.first) % 16 == 0;
#pragma unroll 1
        for (int chunk = threadIdx.x; chunk < ROWS * COLS / CHUNK; chunk += blockDim.x) {
            int row = chunk / (COLS / CHUNK);
            int col = chunk % (COLS / CHUNK) * CHUNK;
            bool is_inside = row < from.rows && col < from.cols;
            const T* source = from.first + (is_inside ? row * from.stride + col : 0);
            if (is_aligned) {
                start_copy(reinterpret_cast<uint4*>(&at[row][col]), reinterpret_cast<const uint4*>(source), is_inside);
            } else {
                UNROLLED(i, CHUNK) at[row][col + i] = is_inside && col + i < from.cols ? source[i] : T(0.f);
            }
        }
    }
};

DEVICE int lane() {
    return threadIdx.x % WARP;
}

// The row, within its block's tile, of the `side` (0 or 1) of this lane's part of a fragment.
DEVICE int fragment_row(int side) {
    return threadIdx.x / WARP * FRAGMENT_ROWS + lane() / 4 + 8 * side;
}

template <int COLS> struct Fragment {
    // By eight columns, side, and member of the pair.
    float at[COLS / 8][2][2] = {};

    // Calls `visit(value, other_value, side, col)` for each of this lane's elements.
    template <class Visit> DEVICE void zip(Fragment& other, Visit visit) {
        UNROLLED(eight, COLS / 8) UNROLLED(side, 2) UNROLLED(member, 2) {
            int col = 8 * eight + 2 * (lane() % 4) + member;
            visit(at[eight][side][member], other.at[eight][side][member], side, col);
        }
    }

    // Calls `visit(value, side, col)` for each of them.
    template <class Visit> DEVICE void for_each(Visit visit) {
        zip(*this, [&](float& value, float, int side, int col) { visit(value, side, col); });
    }

    // Writes the part of the block's matrix that lies within `to`.
    DEVICE void write(Rows to) {
        for_each([&](float value, int side, int col) {
            if (fragment_row(side) < to.rows && col < to.cols) {
                to.first[fragment_row(side) * to.stride + col] = value;
            }
        });
    }
};

// Combines the values of the four lanes that hold one row.
template <class Combine> DEVICE float over_fragment_row(float value, Combine combine) {
    value = combine(value, __shfl_xor_sync(WHOLE_WARP, value, 1));
    return combine(value, __shfl_xor_sync(WHOLE_WARP, value, 2));
}

#if HAS_MMA

// Four matrices of 8 by 8, whose rows each eight lanes point to.
struct Matrices {
    unsigned at[4];
};

#define LOAD_MATRICES(name, modifier) \
    DEVICE Matrices name(const T* row) { \
        Matrices loaded; \
        asm volatile("ldmatrix.sync.aligned.m8n8.x4" modifier ".shared.b16 {%0, %1, %2, %3}, [%4];" \
                     : "=r"(loaded.at[0]), "=r"(loaded.at[1]), "=r"(loaded.at[2]), "=r"(loaded.at[3]) \
                     : "r"(unsigned(__cvta_generic_to_shared(row))) \
                     : "memory"); \
        return loaded; \
    }

LOAD_MATRICES(load_matrices, "")
LOAD_MATRICES(load_transposed_matrices, ".trans")

#define QUOTED(text) #text
#define MMA(type) "mma.sync.aligned.m16n8k16.row.col.f32." QUOTED(type) "." QUOTED(type) ".f32"
#define CVT(type) "cvt.rn." QUOTED(type) "x2.f32"

// Adds the product of two matrices of 16 by 16 to the columns of `sums` from 16 · `sixteen` on.
template <int COLS> DEVICE void multiply_add(Fragment<COLS>& sums, int sixteen, Matrices a, Matrices b) {
    UNROLLED(half, 2) {
        auto& sum = sums.at[2 * sixteen + half];
        asm(MMA(MMA_TYPE) " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
            : "+f"(sum[0][0]), "+f"(sum[0][1]), "+f"(sum[1][0]), "+f"(sum[1][1])
            : "r"(a.at[0]), "r"(a.at[1]), "r"(a.at[2]), "r"(a.at[3]), "r"(b.at[2 * half]), "r"(b.at[2 * half + 1]));
    }
}

DEVICE unsigned packed(const float (&pair)[2]) {
    unsigned bits;
    asm(CVT(MMA_TYPE) " %0, %1, %2;" : "=r"(bits) : "f"(pair[1]), "f"(pair[0]));
    return bits;
}

// This warp's rows of a · bᵀ.
template <int A_ROWS, int B_ROWS, int DEPTH>
DEVICE Fragment<B_ROWS> times_transposed(const Tile<A_ROWS, DEPTH>& a, const Tile<B_ROWS, DEPTH>& b) {
    Fragment<B_ROWS> sums;
    UNROLLED(k, DEPTH / 16) {
        Matrices left = load_matrices(&a.at[threadIdx.x / WARP * FRAGMENT_ROWS + lane() % 16][16 * k + lane() / 16 * 8]);
        UNROLLED(n, B_ROWS / 16) {
            Matrices right = load_matrices(&b.at[16 * n + lane() / 16 * 8 + lane() % 8][16 * k + lane() / 8 % 2 * 8]);
            multiply_add(sums, n, left, right);
        }
    }
    return sums;
}

// sums += a · b.
template <int ROWS, int COLS>
DEVICE void add_product(Fragment<COLS>& sums, const Fragment<ROWS>& a, const Tile<ROWS, COLS>& b) {
    UNROLLED(k, ROWS / 16) {
        Matrices left;
        UNROLLED(i, 4) left.at[i] = packed(a.at[2 * k + i / 2][i % 2]);
        UNROLLED(n, COLS / 16) {
            multiply_add(sums, n, left, load_transposed_matrices(&b.at[16 * k + lane() % 16][16 * n + lane() / 16 * 8]));
        }
    }
}

#else

template <int A_ROWS, int B_ROWS, int DEPTH>
DEVICE Fragment<B_ROWS> times_transposed(const Tile<A_ROWS, DEPTH>& a, const Tile<B_ROWS, DEPTH>& b) {
    Fragment<B_ROWS> sums;
#pragma unroll 1
    for (int k = 0; k < DEPTH; k += PACK) {
        sums.for_each([&](float& sum, int side, int col) {
            Packed<T> left = reinterpret_cast<const Packed<T>&>(a.at[fragment_row(side)][k]);
            Packed<T> right = reinterpret_cast<const Packed<T>&>(b.at[col][k]);
            UNROLLED(i, PACK) sum += float(left.at[i]) * float(right.at[i]);
        });
    }
    return sums;
}

template <int ROWS, int COLS>
DEVICE void add_product(Fragment<COLS>& sums, const Fragment<ROWS>& a, const Tile<ROWS, COLS>& b) {
    // Each of the four lanes of a row shows its elements to the others in turn.
#pragma unroll 1
    for (int holder = 0; holder < 4; holder++) {
        UNROLLED(eight, ROWS / 8) UNROLLED(member, 2) {
            float left[2];
            UNROLLED(side, 2) left[side] = __shfl_sync(WHOLE_WARP, a.at[eight][side][member], holder, 4);
            const T* right = b.at[8 * eight + 2 * holder + member];
            sums.for_each([&](float& sum, int side, int col) { sum += left[side] * float(right[col]); });
        }
    }
}

#endif
