// The patches of a convolution over channels-last images. `fold` gathers for each input pixel, so it needs no atomics.

#include "common.cuh"

// Along one axis.
struct Window {
    int input;
    // The places that the matrix has are `output` many, and are counted from this one.
    int first;
    int output;
    int size;
    int stride;
    int padding;
    int dilation;

    // The input position under a `tap` of the window at `place`, or -1 in the padding.
    DEVICE int position(int place, int tap) const {
        int at = (first + place) * stride + tap * dilation - padding;
        return 0 <= at && at < input ? at : -1;
    }

    // The place at which a `tap` is over this input position, or -1 if there is none.
    DEVICE int place(int position, int tap) const {
        int start = position + padding - tap * dilation - first * stride;
        return start >= 0 && start % stride == 0 && start / stride < output ? start / stride : -1;
    }
};

// The matrix of patches is (samples, output planes, output rows, output columns) by (groups, taps, channels of a group).
struct Patches {
    Window deep;
    Window down;
    Window across;
    int samples;
    int groups;
    int group_channels;
    // Whether other matrices have further planes of the same sample.
    int is_part;
};

KERNEL unfold(const T* x, T* matrix, Patches patches) {
    Cell cell = own_cell(patches.group_channels);
    int sample = cell.row;
    int tap_col = take_digit(sample, patches.across.size);
    int tap_row = take_digit(sample, patches.down.size);
    int tap_plane = take_digit(sample, patches.deep.size);
    int group = take_digit(sample, patches.groups);
    int col = patches.across.position(take_digit(sample, patches.across.output), tap_col);
    int row = patches.down.position(take_digit(sample, patches.down.output), tap_row);
    int plane = patches.deep.position(take_digit(sample, patches.deep.output), tap_plane);
    if (sample >= patches.samples) {
        return;
    }
    int pixel = ((sample * patches.deep.input + plane) * patches.down.input + row) * patches.across.input + col;
    const T* from = x + (pixel * patches.groups + group) * patches.group_channels + cell.col;
    store(matrix + cell.at, plane < 0 || row < 0 || col < 0 ? splat(0) : load(from, cell.count), cell.count);
}

// The transpose of `unfold`. A part of a sample adds to `x`.
KERNEL fold(const T* matrix, T* x, Patches patches) {
    Cell cell = own_cell(patches.group_channels);
    int sample = cell.row;
    int group = take_digit(sample, patches.groups);
    int col = take_digit(sample, patches.across.input);
    int row = take_digit(sample, patches.down.input);
    int plane = take_digit(sample, patches.deep.input);
    if (sample >= patches.samples) {
        return;
    }
    Pack sums = splat(0);
    bool has_terms = false;
    for (int tap_plane = 0; tap_plane < patches.deep.size; tap_plane++) {
        int output_plane = patches.deep.place(plane, tap_plane);
        for (int tap_row = 0; output_plane >= 0 && tap_row < patches.down.size; tap_row++) {
            int output_row = patches.down.place(row, tap_row);
            for (int tap_col = 0; output_row >= 0 && tap_col < patches.across.size; tap_col++) {
                int output_col = patches.across.place(col, tap_col);
                if (output_col >= 0) {
                    int line = (sample * patches.deep.output + output_plane) * patches.down.output + output_row;
                    int patch = (line * patches.across.output + output_col) * patches.groups + group;
                    int tap = ((patch * patches.deep.size + tap_plane) * patches.down.size + tap_row) * patches.across.size + tap_col;
                    add_to(sums, load(matrix + tap * patches.group_channels + cell.col, cell.count));
                    has_terms = true;
                }
            }
        }
    }
    if (patches.is_part) {
        if (!has_terms) {
            return;
        }
        add_to(sums, load(x + cell.at, cell.count));
    }
    store(x + cell.at, sums, cell.count);
}
