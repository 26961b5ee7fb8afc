// What all kernels share. Each file is compiled once for each type `T` of activations.
//
// Values are computed with in f32 whatever they are stored in. A thread works on a pack: the neighbouring
// elements in 16 bytes of `T`, which it moves in one access where they are aligned. No tensor has 2^31 elements.

#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <math_constants.h>

using T = ELEMENT;

#define KERNEL extern "C" __global__ void
#define DEVICE __device__ __forceinline__
// The loop is unrolled, so that arrays which it indexes can stay in registers.
#define UNROLLED(index, count) _Pragma("unroll") for (int index = 0; index < (count); index++)

constexpr int WARP = 32;
constexpr unsigned WHOLE_WARP = 0xffffffff;
constexpr int ACCESS_BYTES = 16;
constexpr int PACK = ACCESS_BYTES / sizeof(T);

template <class Element>
struct alignas(sizeof(Element) < sizeof(T) ? PACK * sizeof(Element) : ACCESS_BYTES) Packed {
    Element at[PACK];
};

using Pack = Packed<float>;

DEVICE Pack splat(float value) {
    Pack values;
    UNROLLED(i, PACK) values.at[i] = value;
    return values;
}

template <class Element> DEVICE bool is_whole_pack(const Element* start, int count, int stride) {
    return count >= PACK && stride == 1 && size_t(start) % alignof(Packed<Element>) == 0;
}

// The first `count` elements of a pack, and zeros for the rest.
template <class Element> DEVICE Pack load(const Element* from, int count, int stride = 1) {
    Pack values = splat(0);
    if (is_whole_pack(from, count, stride)) {
        Packed<Element> stored = *reinterpret_cast<const Packed<Element>*>(from);
        UNROLLED(i, PACK) values.at[i] = float(stored.at[i]);
    } else {
        UNROLLED(i, PACK) if (i < count) values.at[i] = float(from[i * stride]);
    }
    return values;
}

// From a tensor that may be absent, and then holds `absent` everywhere.
template <class Element> DEVICE Pack load_or(float absent, const Element* tensor, int at, int count) {
    return tensor ? load(tensor + at, count) : splat(absent);
}

template <class Element> DEVICE void store(Element* to, Pack values, int count, int stride = 1) {
    if (is_whole_pack(to, count, stride)) {
        Packed<Element> stored;
        UNROLLED(i, PACK) stored.at[i] = Element(values.at[i]);
        *reinterpret_cast<Packed<Element>*>(to) = stored;
    } else {
        UNROLLED(i, PACK) if (i < count) to[i * stride] = Element(values.at[i]);
    }
}

DEVICE void add_to(Pack& sums, Pack terms, float factor = 1) {
    UNROLLED(i, PACK) sums.at[i] += factor * terms.at[i];
}

DEVICE int thread_number() {
    return blockIdx.x * blockDim.x + threadIdx.x;
}

// Takes the lowest digit off a `number` in a mixed radix.
DEVICE int take_digit(int& number, int radix) {
    unsigned rest = unsigned(number) / unsigned(radix);
    int digit = number - rest * radix;
    number = rest;
    return digit;
}

// A thread's elements, where each row of a matrix is cut into packs.
struct Cell {
    int row;
    int col;
    // The elements from there to the end of the row.
    int count;
    // In the whole matrix.
    int at;
};

// Its row is beyond the matrix for the spare threads of the last block.
DEVICE Cell own_cell(int cols) {
    int row = thread_number();
    int col = PACK * take_digit(row, (cols + PACK - 1) / PACK);
    return {row, col, cols - col, row * cols + col};
}
