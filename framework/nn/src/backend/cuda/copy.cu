// Copies between layouts and types, and sums of two tensors.

#include "common.cuh"

constexpr int MAX_AXES = 8;

// The axes of a copy, from the innermost.
struct Walk {
    int rank;
    int sizes[MAX_AXES];
    int from_strides[MAX_AXES];
    int to_strides[MAX_AXES];
};

template <class From> DEVICE void copy(const From* from, T* to, const Walk& walk, float factor, int adds) {
    Cell cell = own_cell(walk.sizes[0]);
    from += cell.col * walk.from_strides[0];
    to += cell.col * walk.to_strides[0];
    int rest = cell.row;
    for (int axis = 1; axis < walk.rank; axis++) {
        int index = take_digit(rest, walk.sizes[axis]);
        from += index * walk.from_strides[axis];
        to += index * walk.to_strides[axis];
    }
    if (rest > 0) {
        return;
    }
    Pack values = load(from, cell.count, walk.from_strides[0]);
    UNROLLED(i, PACK) values.at[i] *= factor;
    if (adds) {
        add_to(values, load(to, cell.count, walk.to_strides[0]));
    }
    store(to, values, cell.count, walk.to_strides[0]);
}

#define COPY_FROM(name, From) \
    KERNEL name(const From* from, T* to, const __grid_constant__ Walk walk, float factor, int adds) { \
        copy(from, to, walk, factor, adds); \
    }

COPY_FROM(copy_from_f32, float)
COPY_FROM(copy_from_f16, __half)
COPY_FROM(copy_from_bf16, __nv_bfloat16)

// Transposes a stack of matrices tile by tile, so that reads and writes are both along rows.
KERNEL transpose(const T* from, T* to, int rows, int cols) {
    // The spare column puts the elements of a column into different banks.
    __shared__ float tile[WARP][WARP + 1];
    int matrix = blockIdx.x;
    int left = WARP * take_digit(matrix, (cols + WARP - 1) / WARP);
    int top = WARP * take_digit(matrix, (rows + WARP - 1) / WARP);
    int x = threadIdx.x;
    for (int y = threadIdx.y; y < WARP; y += blockDim.y) {
        if (top + y < rows && left + x < cols) {
            tile[y][x] = from[(matrix * rows + top + y) * cols + left + x];
        }
    }
    __syncthreads();
    for (int y = threadIdx.y; y < WARP; y += blockDim.y) {
        if (left + y < cols && top + x < rows) {
            to[(matrix * cols + left + y) * rows + top + x] = tile[x][y];
        }
    }
}

// Each row is one channel of one picture. `constants` has a divisor and a shift for each channel.
KERNEL scale_pixels(const unsigned char* pixels, const float2* constants, T* y, int rows, int cols, int channels) {
    Cell cell = own_cell(cols);
    if (cell.row >= rows) {
        return;
    }
    float2 own = constants[cell.row % channels];
    Pack values = load(pixels + cell.at, cell.count);
    UNROLLED(i, PACK) values.at[i] = values.at[i] / own.x - own.y;
    store(y + cell.at, values, cell.count);
}

// From GGML's Q8_0 or Q4_0: blocks of 32 numbers after a scale in f16.
KERNEL dequantize(const unsigned char* blocks, T* y, int block_bytes, int rows, int cols) {
    constexpr int BLOCK_LEN = 32;
    Cell cell = own_cell(cols);
    if (cell.row >= rows) {
        return;
    }
    const unsigned char* block = blocks + size_t(cell.at / BLOCK_LEN) * block_bytes;
    float scale = *reinterpret_cast<const __half*>(block);
    const unsigned char* levels = block + sizeof(__half);
    Pack values;
    UNROLLED(i, PACK) {
        int index = cell.col % BLOCK_LEN + i;
        int level;
        if (block_bytes > BLOCK_LEN) {
            level = static_cast<signed char>(levels[index]);
        } else {
            int pair = levels[index % (BLOCK_LEN / 2)];
            level = (index < BLOCK_LEN / 2 ? pair & 15 : pair >> 4) - 8;
        }
        values.at[i] = scale * level;
    }
    store(y + cell.at, values, cell.count);
}

// Adds `b` to each row of `a`.
KERNEL add(const T* a, const T* b, T* y, int rows, int cols) {
    Cell cell = own_cell(cols);
    if (cell.row >= rows) {
        return;
    }
    Pack sums = load(a + cell.at, cell.count);
    add_to(sums, load(b + cell.col, cell.count));
    store(y + cell.at, sums, cell.count);
}

// Keeps a number for the host to fetch later.
KERNEL note(const float* values, double* for_host, int len) {
    int at = thread_number();
    if (at < len) for_host[at] = values[at];
}
