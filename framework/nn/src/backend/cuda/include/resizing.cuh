// Kernels that make each pixel of a channels-last image from a range of pixels along each axis. Backward kernels
// gather for each input pixel, so they need no atomics.

#pragma once

#include "common.cuh"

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
