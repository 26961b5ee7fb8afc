#include "mask.cuh"

KERNEL drop_out(const T* x, T* y, DropMask mask, int len) {
    int at = QUAD * thread_number();
    if (at >= len) {
        return;
    }
    Quad values = load(x + at, len - at);
    UNROLLED(i, QUAD) values.at[i] *= mask.factor(at + i);
    store(y + at, values, len - at);
}
