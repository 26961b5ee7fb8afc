#include "resizing.cuh"

struct Term {
    int position;
    float weight;
};

// `down` and `across` have, for each position of the result, its range among the `terms`.
KERNEL resample(const T* x, const Range* down, const Range* across, const Term* terms, T* y, Resizing sizes) {
    Pixel own(sizes);
    if (own.sample >= sizes.samples) {
        return;
    }
    Range rows = down[own.row];
    Range cols = across[own.col];
    Pack sums = splat(0);
    for (int row = rows.start; row < rows.end; row++) {
        for (int col = cols.start; col < cols.end; col++) {
            int at = own.source(sizes, terms[row].position, terms[col].position);
            add_to(sums, load(x + at, own.cell.count), terms[row].weight * terms[col].weight);
        }
    }
    store(y + own.cell.at, sums, own.cell.count);
}
