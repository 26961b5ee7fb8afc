#include "common.cuh"

struct Rotation {
    int rows;
    int pairs_per_row;
    int rows_per_sample;
    int rows_per_token;
    int tokens;
    int table_len;
    int is_interleaved;
    // -1 undoes 1.
    int direction;
};

// Rotary embedding, with a thread for each pack of pairs.
KERNEL rotate(const T* x, const float* cosines, const float* sines, T* y, Rotation rotation) {
    int half = rotation.pairs_per_row;
    Cell cell = own_cell(half);
    if (cell.row >= rotation.rows) {
        return;
    }
    int sample = cell.row / rotation.rows_per_sample;
    int token = cell.row / rotation.rows_per_token % rotation.tokens;
    // A table without a batch axis wraps round.
    int angle = (sample * rotation.tokens + token) * half % rotation.table_len + cell.col;
    int stride = rotation.is_interleaved ? 2 : 1;
    int first = 2 * half * cell.row + stride * cell.col;
    int second = first + (rotation.is_interleaved ? 1 : half);
    Pack cos = load(cosines + angle, cell.count);
    Pack sin = load(sines + angle, cell.count);
    Pack a = load(x + first, cell.count, stride);
    Pack b = load(x + second, cell.count, stride);
    UNROLLED(i, PACK) {
        float turn = sin.at[i] * rotation.direction;
        float turned_a = a.at[i] * cos.at[i] - b.at[i] * turn;
        b.at[i] = b.at[i] * cos.at[i] + a.at[i] * turn;
        a.at[i] = turned_a;
    }
    store(y + first, a, cell.count, stride);
    store(y + second, b, cell.count, stride);
}
