#include "../activation/function.cuh"

KERNEL gate(const T* gates, const T* x, T* y, Function function, int len) {
    int at = PACK * thread_number();
    if (at >= len) {
        return;
    }
    Pack inputs = load(gates + at, len - at);
    Pack values = load(x + at, len - at);
    UNROLLED(i, PACK) values.at[i] *= evaluate(function, inputs.at[i]).value;
    store(y + at, values, len - at);
}

KERNEL gate_backward(const T* gates, const T* x, const T* dy, T* d_gates, T* dx, Function function, int len) {
    int at = PACK * thread_number();
    if (at >= len) {
        return;
    }
    Pack inputs = load(gates + at, len - at);
    Pack values = load(x + at, len - at);
    Pack gradients = load(dy + at, len - at);
    UNROLLED(i, PACK) {
        Point point = evaluate(function, inputs.at[i]);
        values.at[i] *= gradients.at[i] * point.slope;
        gradients.at[i] *= point.value;
    }
    store(d_gates + at, values, len - at);
    store(dx + at, gradients, len - at);
}
