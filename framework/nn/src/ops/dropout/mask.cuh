#pragma once

#include "common.cuh"

// The same bits as on the CPU.
struct DropMask {
    unsigned key[2];
    unsigned threshold;
    float scale;

    DEVICE float factor(unsigned index) const {
        unsigned hash = (index ^ key[0]) * 0x9e3779b1u;
        hash = ((hash ^ (hash >> 16)) + key[1]) * 0x85ebca6bu;
        hash = (hash ^ (hash >> 13)) * 0xc2b2ae35u;
        return hash < threshold ? 0 : scale;
    }
};
