#include "column_sums.cuh"
#include "function.cuh"

// y = function(x + bias) + residual. The bias and the residual may be absent, and `y` may be `x`.
KERNEL activate(const T* x, const float* bias, const T* residual, T* y, Function function, int rows, int cols) {
    Cell cell = own_cell(cols);
    if (cell.row >= rows) {
        return;
    }
    Pack values = load(x + cell.at, cell.count);
    add_to(values, load_or(0, bias, cell.col, cell.count));
    UNROLLED(i, PACK) values.at[i] = evaluate(function, values.at[i]).value;
    if (residual) add_to(values, load(residual + cell.at, cell.count));
    store(y + cell.at, values, cell.count);
}

struct Backward {
    // The result, for a function whose slope comes from that.
    const T* x;
    const float* bias;
    const T* dy;
    T* dx;
    Function function;

    // Writes a pack of `dx`, and returns it.
    DEVICE Pack run(int at, int col, int count) const {
        Pack inputs = load(x + at, count);
        add_to(inputs, load_or(0, bias, col, count));
        Pack gradients = load(dy + at, count);
        UNROLLED(i, PACK) {
            float slope = slope_from(function, inputs.at[i]);
            // As in PyTorch, a ReLU that is off stops an infinite gradient too.
            gradients.at[i] = function.kind == RELU && slope == 0 ? 0 : gradients.at[i] * slope;
        }
        store(dx + at, gradients, count);
        return gradients;
    }
};

KERNEL activate_backward(Backward backward, int rows, int cols) {
    Cell cell = own_cell(cols);
    if (cell.row < rows) {
        backward.run(cell.at, cell.col, cell.count);
    }
}

// It also sums the columns of `dx`, which is the gradient of a bias.
KERNEL activate_and_bias_backward(Backward backward, float* d_bias, Columns columns) {
    Strip strip = own_strip(columns.cols);
    Pack sums[1];
    auto add_row = [&](int, int at) { add_to(sums[0], backward.run(at, strip.col, strip.count)); };
    if (sum_columns(columns, strip, sums, add_row)) {
        store(d_bias + strip.col, sums[0], strip.count);
    }
}
