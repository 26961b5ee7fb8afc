#include "function.cuh"

// y = function(x + bias). The bias may be absent, and `y` may be `x`.
KERNEL activate(const T* x, const float* bias, T* y, Function function, int rows, int cols) {
    Cell cell = own_cell(cols);
    if (cell.row >= rows) {
        return;
    }
    Quad values = load(x + cell.at, cell.count);
    add_to(values, load_or(0, bias, cell.col, cell.count));
    UNROLLED(i, QUAD) values.at[i] = evaluate(function, values.at[i]).value;
    store(y + cell.at, values, cell.count);
}

// `x` is the result for a function whose slope comes from that.
KERNEL activate_backward(const T* x, const float* bias, const T* dy, T* dx, Function function, int rows, int cols) {
    Cell cell = own_cell(cols);
    if (cell.row >= rows) {
        return;
    }
    Quad inputs = load(x + cell.at, cell.count);
    add_to(inputs, load_or(0, bias, cell.col, cell.count));
    Quad gradients = load(dy + cell.at, cell.count);
    UNROLLED(i, QUAD) {
        float slope = slope_from(function, inputs.at[i]);
        // As in PyTorch, a ReLU that is off stops an infinite gradient too.
        gradients.at[i] = function.kind == RELU && slope == 0 ? 0 : gradients.at[i] * slope;
    }
    store(dx + cell.at, gradients, cell.count);
}
