#include "resizing.cuh"

// `down` and `across` have the source positions behind each position of the result, of which a dilated
// window steps over some. The first of equals wins, and so does a NaN.
KERNEL max_pool(const T* x, const Range* down, const Range* across, T* y, int* winners, int row_step, int col_step, Resizing sizes) {
    Pixel own(sizes);
    if (own.sample >= sizes.samples) {
        return;
    }
    Range rows = down[own.row];
    Range cols = across[own.col];
    Pack best = splat(-CUDART_INF_F);
    int winner[PACK];
    UNROLLED(i, PACK) winner[i] = rows.start * sizes.from_width + cols.start;
    for (int row = rows.start; row < rows.end; row += row_step) {
        for (int col = cols.start; col < cols.end; col += col_step) {
            Pack values = load(x + own.source(sizes, row, col), own.cell.count);
            UNROLLED(i, PACK) if (values.at[i] > best.at[i] || isnan(values.at[i])) {
                best.at[i] = values.at[i];
                winner[i] = row * sizes.from_width + col;
            }
        }
    }
    store(y + own.cell.at, best, own.cell.count);
    UNROLLED(i, PACK) if (i < own.cell.count) winners[own.cell.at + i] = winner[i];
}

// `down` and `across` have the windows that may cover each position of the input.
KERNEL max_pool_backward(const T* dy, const Range* down, const Range* across, const int* winners, T* dx, Resizing sizes) {
    Pixel own(sizes);
    if (own.sample >= sizes.samples) {
        return;
    }
    Range rows = down[own.row];
    Range cols = across[own.col];
    Pack sums = splat(0);
    for (int row = rows.start; row < rows.end; row++) {
        for (int col = cols.start; col < cols.end; col++) {
            int at = own.source(sizes, row, col);
            Pack gradients = load(dy + at, own.cell.count);
            UNROLLED(i, PACK) if (i < own.cell.count && winners[at + i] == own.row * sizes.to_width + own.col) {
                sums.at[i] += gradients.at[i];
            }
        }
    }
    store(dx + own.cell.at, sums, own.cell.count);
}
