#include "mask.cuh"

KERNEL drop_out(const T* x, T* y, DropMask mask, int len) {
    int at = PACK * thread_number();
    if (at >= len) {
        return;
    }
    Pack values = load(x + at, len - at);
    UNROLLED(i, PACK) values.at[i] *= mask.factor(at + i);
    store(y + at, values, len - at);
}
