// Windows over channels-last images: the patches of a convolution, pooling and resampling. Backward
// kernels gather for each input pixel, so they need no atomics.

#include "common.cuh"

// Along one axis.
struct Window {
    int input;
    int output;
    int size;
    int stride;
    int padding;
    int dilation;

    // The input position under a `tap` of the window at `place`, or -1 in the padding.
    DEVICE int position(int place, int tap) const {
        int at = place * stride + tap * dilation - padding;
        return 0 <= at && at < input ? at : -1;
    }

    // The place at which a `tap` is over this input position, or -1 if there is none.
    DEVICE int place(int position, int tap) const {
        int start = position + padding - tap * dilation;
        return start >= 0 && start % stride == 0 && start / stride < output ? start / stride : -1;
    }
};

// The matrix of patches is (samples, output rows, output columns) by (groups, taps, channels of a group).
struct Patches {
    Window down;
    Window across;
    int samples;
    int groups;
    int group_channels;
};

KERNEL unfold(const T* x, T* matrix, Patches patches) {
    Cell cell = own_cell(patches.group_channels);
    int sample = cell.row;
    int tap_col = take_digit(sample, patches.across.size);
    int tap_row = take_digit(sample, patches.down.size);
    int group = take_digit(sample, patches.groups);
    int col = patches.across.position(take_digit(sample, patches.across.output), tap_col);
    int row = patches.down.position(take_digit(sample, patches.down.output), tap_row);
    if (sample >= patches.samples) {
        return;
    }
    int pixel = (sample * patches.down.input + row) * patches.across.input + col;
    const T* from = x + (pixel * patches.groups + group) * patches.group_channels + cell.col;
    store(matrix + cell.at, row < 0 || col < 0 ? splat(0) : load(from, cell.count), cell.count);
}

// The transpose of `unfold`.
KERNEL fold(const T* matrix, T* x, Patches patches) {
    Cell cell = own_cell(patches.group_channels);
    int sample = cell.row;
    int group = take_digit(sample, patches.groups);
    int col = take_digit(sample, patches.across.input);
    int row = take_digit(sample, patches.down.input);
    if (sample >= patches.samples) {
        return;
    }
    Quad sums = splat(0);
    for (int tap_row = 0; tap_row < patches.down.size; tap_row++) {
        int output_row = patches.down.place(row, tap_row);
        for (int tap_col = 0; output_row >= 0 && tap_col < patches.across.size; tap_col++) {
            int output_col = patches.across.place(col, tap_col);
            if (output_col >= 0) {
                int pixel = (sample * patches.down.output + output_row) * patches.across.output + output_col;
                int tap = ((pixel * patches.groups + group) * patches.down.size + tap_row) * patches.across.size + tap_col;
                add_to(sums, load(matrix + tap * patches.group_channels + cell.col, cell.count));
            }
        }
    }
    store(x + cell.at, sums, cell.count);
}

// From images of one size to images of another.
struct Resizing {
    int samples;
    int channels;
    int from_height;
    int from_width;
    int to_height;
    int to_width;
};

// A thread's channels of one pixel of the result.
struct Pixel {
    Cell cell;
    int sample;
    int row;
    int col;

    DEVICE explicit Pixel(Resizing sizes) {
        cell = own_cell(sizes.channels);
        sample = cell.row;
        col = take_digit(sample, sizes.to_width);
        row = take_digit(sample, sizes.to_height);
    }

    // Where the same channels of another pixel are in the source.
    DEVICE int source(Resizing sizes, int source_row, int source_col) const {
        return ((sample * sizes.from_height + source_row) * sizes.from_width + source_col) * sizes.channels + cell.col;
    }
};

struct Range {
    int start;
    int end;
};

// `down` and `across` have the source positions behind each position of the result. The first of equals
// wins, and so does a NaN.
KERNEL max_pool(const T* x, const Range* down, const Range* across, T* y, int* winners, Resizing sizes) {
    Pixel own(sizes);
    if (own.sample >= sizes.samples) {
        return;
    }
    Range rows = down[own.row];
    Range cols = across[own.col];
    Quad best = splat(-CUDART_INF_F);
    int winner[QUAD];
    UNROLLED(i, QUAD) winner[i] = rows.start * sizes.from_width + cols.start;
    for (int row = rows.start; row < rows.end; row++) {
        for (int col = cols.start; col < cols.end; col++) {
            Quad values = load(x + own.source(sizes, row, col), own.cell.count);
            UNROLLED(i, QUAD) if (values.at[i] > best.at[i] || isnan(values.at[i])) {
                best.at[i] = values.at[i];
                winner[i] = row * sizes.from_width + col;
            }
        }
    }
    store(y + own.cell.at, best, own.cell.count);
    UNROLLED(i, QUAD) if (i < own.cell.count) winners[own.cell.at + i] = winner[i];
}

// `down` and `across` have the windows that cover each position of the input.
KERNEL max_pool_backward(const T* dy, const Range* down, const Range* across, const int* winners, T* dx, Resizing sizes) {
    Pixel own(sizes);
    if (own.sample >= sizes.samples) {
        return;
    }
    Range rows = down[own.row];
    Range cols = across[own.col];
    Quad sums = splat(0);
    for (int row = rows.start; row < rows.end; row++) {
        for (int col = cols.start; col < cols.end; col++) {
            int at = own.source(sizes, row, col);
            Quad gradients = load(dy + at, own.cell.count);
            UNROLLED(i, QUAD) if (i < own.cell.count && winners[at + i] == own.row * sizes.to_width + own.col) {
                sums.at[i] += gradients.at[i];
            }
        }
    }
    store(dx + own.cell.at, sums, own.cell.count);
}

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
    Quad sums = splat(0);
    for (int row = rows.start; row < rows.end; row++) {
        for (int col = cols.start; col < cols.end; col++) {
            int at = own.source(sizes, terms[row].position, terms[col].position);
            add_to(sums, load(x + at, own.cell.count), terms[row].weight * terms[col].weight);
        }
    }
    store(y + own.cell.at, sums, own.cell.count);
}
