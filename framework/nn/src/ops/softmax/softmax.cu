#include "row_sums.cuh"

ROW_KERNEL softmax(const T* x, T* y, int is_log, int rows, int cols) {
    int start = own_row() * cols;
    if (own_row() >= rows) {
        return;
    }
    Normaliser normaliser = normaliser_of(x + start, cols);
    OWN_PACKS(col, cols) {
        Pack values = load(x + start + col, cols - col);
        UNROLLED(i, PACK) {
            float logarithm = normaliser.log_probability(values.at[i]);
            values.at[i] = is_log ? logarithm : expf(logarithm);
        }
        store(y + start + col, values, cols - col);
    }
}

ROW_KERNEL softmax_backward(const T* y, const T* dy, T* dx, int is_log, int rows, int cols) {
    int start = own_row() * cols;
    if (own_row() >= rows) {
        return;
    }
    float total = 0;
    OWN_PACKS(col, cols) {
        Pack values = load(y + start + col, cols - col);
        Pack gradients = load(dy + start + col, cols - col);
        UNROLLED(i, PACK) total += is_log ? gradients.at[i] : gradients.at[i] * values.at[i];
    }
    total = row_sum(total);
    OWN_PACKS(col, cols) {
        Pack values = load(y + start + col, cols - col);
        Pack gradients = load(dy + start + col, cols - col);
        UNROLLED(i, PACK) {
            float value = values.at[i];
            gradients.at[i] = is_log ? gradients.at[i] - expf(value) * total : value * (gradients.at[i] - total);
        }
        store(dx + start + col, gradients, cols - col);
    }
}
