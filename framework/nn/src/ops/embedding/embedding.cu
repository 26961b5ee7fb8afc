// Looking rows up, and adding their gradients back without atomics.

#include "indices.cuh"

struct Ids {
    const void* ids;
    Fault* fault;
    int type;
    int count;
    int table_rows;
    int width;
};

// An id that is out of range gives NaN, so that nothing is learned from its batch.
template <class Stored> DEVICE void look_up(const Stored* table, T* y, Ids ids) {
    Cell cell = own_cell(ids.width);
    if (cell.row >= ids.count) {
        return;
    }
    long long id = index_at(ids.ids, ids.type, cell.row);
    Pack values = splat(CUDART_NAN_F);
    if (0 <= id && id < ids.table_rows) {
        values = load(table + id * ids.width + cell.col, cell.count);
    } else {
        report(ids.fault, BAD_ID, id, ids.table_rows);
    }
    store(y + cell.at, values, cell.count);
}

KERNEL look_up_in_f32(const float* table, T* y, Ids ids) {
    look_up(table, y, ids);
}

KERNEL look_up_in_same(const T* table, T* y, Ids ids) {
    look_up(table, y, ids);
}

// Adds the gradients of the positions `start..end` to the table's. Each position has a warp for each
// 32 packs, and the first position with an id adds up all that have it, in their order.
KERNEL add_rows(const T* dy, float* table, Ids ids, long long skipped_id, int start, int end) {
    int position = start + blockIdx.x * blockDim.y + threadIdx.y;
    if (position >= end) {
        return;
    }
    long long id = index_at(ids.ids, ids.type, position);
    if (id < 0 || id >= ids.table_rows || id == skipped_id) {
        return;
    }
    int col = PACK * (blockIdx.y * WARP + threadIdx.x);
    int count = ids.width - col;
    Pack sums = splat(0);
    for (int first = start; first < end; first += WARP) {
        int candidate = first + threadIdx.x;
        unsigned matches = __ballot_sync(WHOLE_WARP, candidate < end && index_at(ids.ids, ids.type, candidate) == id);
        for (; matches != 0; matches &= matches - 1) {
            int match = first + __ffs(matches) - 1;
            if (match < position) {
                return;
            }
            add_to(sums, load(dy + match * ids.width + col, count));
        }
    }
    float* row = table + id * ids.width + col;
    add_to(sums, load(row, count));
    store(row, sums, count);
}
