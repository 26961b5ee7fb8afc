#include "column_sums.cuh"
#include "row_sums.cuh"

struct Statistics {
    float mean;
    float inverse_std;

    DEVICE Quad standardised(Quad x) const {
        UNROLLED(i, QUAD) x.at[i] = (x.at[i] - mean) * inverse_std;
        return x;
    }
};

KERNEL row_norm(
    const T* x, const float* gain, const float* shift, T* y, Statistics* statistics, float eps, int removes_mean,
    int rows, int cols
) {
    int start = own_row() * cols;
    if (own_row() >= rows) {
        return;
    }
    float mean = 0;
    if (removes_mean) {
        OWN_QUADS(col, cols) {
            Quad values = load(x + start + col, cols - col);
            UNROLLED(i, QUAD) mean += values.at[i];
        }
        mean = row_sum(mean) / cols;
    }
    float squares = 0;
    OWN_QUADS(col, cols) {
        Quad values = load(x + start + col, cols - col);
        UNROLLED(i, QUAD) if (col + i < cols) squares += (values.at[i] - mean) * (values.at[i] - mean);
    }
    Statistics own = {mean, rsqrtf(row_sum(squares) / cols + eps)};
    if (threadIdx.x == 0) {
        statistics[own_row()] = own;
    }
    OWN_QUADS(col, cols) {
        Quad standard = own.standardised(load(x + start + col, cols - col));
        Quad gains = load(gain + col, cols - col);
        Quad values = load_or(0, shift, col, cols - col);
        UNROLLED(i, QUAD) values.at[i] += standard.at[i] * gains.at[i];
        store(y + start + col, values, cols - col);
    }
}

// `carried`, if present, is the gradient that has reached x another way, as by a residual connection.
KERNEL row_norm_backward(
    const T* x, const float* gain, const Statistics* statistics, const T* dy, const T* carried, T* dx,
    int removes_mean, int rows, int cols
) {
    int start = own_row() * cols;
    if (own_row() >= rows) {
        return;
    }
    Statistics own = statistics[own_row()];
    auto standard_at = [&](int col) { return own.standardised(load(x + start + col, cols - col)); };
    auto gradient_at = [&](int col) {
        Quad gradients = load(dy + start + col, cols - col);
        Quad gains = load(gain + col, cols - col);
        UNROLLED(i, QUAD) gradients.at[i] *= gains.at[i];
        return gradients;
    };
    float mean = 0;
    float moment = 0;
    OWN_QUADS(col, cols) {
        Quad standard = standard_at(col);
        Quad gradients = gradient_at(col);
        UNROLLED(i, QUAD) {
            mean += gradients.at[i];
            moment += gradients.at[i] * standard.at[i];
        }
    }
    mean = removes_mean ? row_sum(mean) / cols : 0;
    moment = row_sum(moment) / cols;
    OWN_QUADS(col, cols) {
        Quad standard = standard_at(col);
        Quad gradients = gradient_at(col);
        Quad sums = load_or(0, carried, start + col, cols - col);
        UNROLLED(i, QUAD) sums.at[i] += own.inverse_std * (gradients.at[i] - mean - standard.at[i] * moment);
        store(dx + start + col, sums, cols - col);
    }
}

KERNEL row_norm_parameters(
    const T* x, const Statistics* statistics, const T* dy, float* d_gain, float* d_shift, Columns columns
) {
    Strip strip = own_strip(columns.cols);
    Quad sums[2];
    auto add_row = [&](int row, int at) {
        Quad standard = statistics[row].standardised(load(x + at, strip.count));
        Quad gradients = load(dy + at, strip.count);
        UNROLLED(i, QUAD) sums[0].at[i] += gradients.at[i] * standard.at[i];
        add_to(sums[1], gradients);
    };
    if (sum_columns(columns, strip, sums, add_row)) {
        store(d_gain + strip.col, sums[0], strip.count);
        store(d_shift + strip.col, sums[1], strip.count);
    }
}
