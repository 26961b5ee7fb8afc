#include "row_sums.cuh"

KERNEL softmax(const T* x, T* y, int is_log, int rows, int cols) {
    int start = own_row() * cols;
    if (own_row() >= rows) {
        return;
    }
    Normaliser normaliser = normaliser_of(x + start, cols);
    OWN_QUADS(col, cols) {
        Quad values = load(x + start + col, cols - col);
        UNROLLED(i, QUAD) {
            float logarithm = normaliser.log_probability(values.at[i]);
            values.at[i] = is_log ? logarithm : expf(logarithm);
        }
        store(y + start + col, values, cols - col);
    }
}

KERNEL softmax_backward(const T* y, const T* dy, T* dx, int is_log, int rows, int cols) {
    int start = own_row() * cols;
    if (own_row() >= rows) {
        return;
    }
    float total = 0;
    OWN_QUADS(col, cols) {
        Quad values = load(y + start + col, cols - col);
        Quad gradients = load(dy + start + col, cols - col);
        UNROLLED(i, QUAD) total += is_log ? gradients.at[i] : gradients.at[i] * values.at[i];
    }
    total = row_sum(total);
    OWN_QUADS(col, cols) {
        Quad values = load(y + start + col, cols - col);
        Quad gradients = load(dy + start + col, cols - col);
        UNROLLED(i, QUAD) {
            float value = values.at[i];
            gradients.at[i] = is_log ? gradients.at[i] - expf(value) * total : value * (gradients.at[i] - total);
        }
        store(dx + start + col, gradients, cols - col);
    }
}
