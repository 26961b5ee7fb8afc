#include "row_sums.cuh"

struct Statistics {
    float mean;
    float inverse_std;

    DEVICE float standardised(float x) const {
        return (x - mean) * inverse_std;
    }

    DEVICE Pack standardised(Pack x) const {
        UNROLLED(i, PACK) x.at[i] = standardised(x.at[i]);
        return x;
    }
};

ROW_KERNEL row_norm(
    const T* x, const float* gain, const float* shift, T* y, Statistics* statistics, float eps, int removes_mean,
    int rows, int cols
) {
    int start = own_row() * cols;
    if (own_row() >= rows) {
        return;
    }
    float mean = 0;
    if (removes_mean) {
        OWN_PACKS(col, cols) {
            Pack values = load(x + start + col, cols - col);
            UNROLLED(i, PACK) mean += values.at[i];
        }
        mean = row_sum(mean) / cols;
    }
    float squares = 0;
    OWN_PACKS(col, cols) {
        Pack values = load(x + start + col, cols - col);
        UNROLLED(i, PACK) if (col + i < cols) squares += (values.at[i] - mean) * (values.at[i] - mean);
    }
    Statistics own = {mean, rsqrtf(row_sum(squares) / cols + eps)};
    if (threadIdx.x == 0) {
        statistics[own_row()] = own;
    }
    OWN_PACKS(col, cols) {
        Pack standard = own.standardised(load(x + start + col, cols - col));
        Pack gains = load(gain + col, cols - col);
        Pack values = load_or(0, shift, col, cols - col);
        UNROLLED(i, PACK) values.at[i] += standard.at[i] * gains.at[i];
        store(y + start + col, values, cols - col);
    }
}

// `carried`, if present, is the gradient that has reached x another way, as by a residual connection.
DEVICE void write_row_gradient(
    const T* x, const float* gain, Statistics own, const T* dy, const T* carried, T* dx, int removes_mean, int cols
) {
    int start = own_row() * cols;
    auto standard_at = [&](int col) { return own.standardised(load(x + start + col, cols - col)); };
    auto gradient_at = [&](int col) {
        Pack gradients = load(dy + start + col, cols - col);
        Pack gains = load(gain + col, cols - col);
        UNROLLED(i, PACK) gradients.at[i] *= gains.at[i];
        return gradients;
    };
    float mean = 0;
    float moment = 0;
    OWN_PACKS(col, cols) {
        Pack standard = standard_at(col);
        Pack gradients = gradient_at(col);
        UNROLLED(i, PACK) {
            mean += gradients.at[i];
            moment += gradients.at[i] * standard.at[i];
        }
    }
    mean = removes_mean ? row_sum(mean) / cols : 0;
    moment = row_sum(moment) / cols;
    OWN_PACKS(col, cols) {
        Pack standard = standard_at(col);
        Pack gradients = gradient_at(col);
        Pack sums = load_or(0, carried, start + col, cols - col);
        UNROLLED(i, PACK) sums.at[i] += own.inverse_std * (gradients.at[i] - mean - standard.at[i] * moment);
        store(dx + start + col, sums, cols - col);
    }
}

// Each block leaves in `of_bands` what its rows add to the gradients of the gain and of the shift. It has just read
// those rows, so they come from the cache. Either result may be absent.
ROW_KERNEL row_norm_backward(
    const T* x, const float* gain, const Statistics* statistics, const T* dy, const T* carried, T* dx, float* of_bands,
    int removes_mean, int rows, int cols
) {
    if (dx && own_row() < rows) {
        write_row_gradient(x, gain, statistics[own_row()], dy, carried, dx, removes_mean, cols);
    }
    if (!of_bands) {
        return;
    }
    int first = blockIdx.x * blockDim.y;
    int end = min(rows, first + blockDim.y);
    for (int col = threadIdx.y * blockDim.x + threadIdx.x; col < cols; col += blockDim.x * blockDim.y) {
        float of_gain = 0;
        float of_shift = 0;
        for (int row = first; row < end; row++) {
            float gradient = dy[row * cols + col];
            of_gain += gradient * statistics[row].standardised(float(x[row * cols + col]));
            of_shift += gradient;
        }
        of_bands[size_t(blockIdx.x) * cols + col] = of_gain;
        of_bands[size_t(gridDim.x + blockIdx.x) * cols + col] = of_shift;
    }
}
