// Labels and ids of any integer type, and telling the host of one that is out of range.

#pragma once

#include "common.cuh"

enum IndexType { U8, U32, I16, I32, I64 };

DEVICE long long index_at(const void* indices, int type, int position) {
    switch (type) {
    case U8: return static_cast<const unsigned char*>(indices)[position];
    case U32: return static_cast<const unsigned*>(indices)[position];
    case I16: return static_cast<const short*>(indices)[position];
    case I32: return static_cast<const int*>(indices)[position];
    default: return static_cast<const long long*>(indices)[position];
    }
}

enum FaultKind { NO_FAULT, BAD_LABEL, BAD_ID };

// The host reads it with the next values that it asks for.
struct Fault {
    double kind;
    double index;
    double limit;
};

// Threads may race here, and whichever wins reports a true fault.
DEVICE void report(Fault* fault, FaultKind kind, long long index, int limit) {
    if (fault->kind == NO_FAULT) {
        *fault = {double(kind), double(index), double(limit)};
    }
}
