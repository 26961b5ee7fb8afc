#include "column_sums.cuh"

KERNEL column_sums(const T* x, float* y, float factor, Columns columns) {
    Strip strip = own_strip(columns.cols);
    Pack sums[1];
    if (sum_columns(columns, strip, sums, [&](int, int at) { add_to(sums[0], load(x + at, strip.count)); })) {
        UNROLLED(i, PACK) sums[0].at[i] *= factor;
        store(y + strip.matrix * columns.cols + strip.col, sums[0], strip.count);
    }
}
