#include "common.cuh"

struct Rotation {
    int pairs;
    int pairs_per_row;
    int rows_per_sample;
    int rows_per_token;
    int tokens;
    int table_len;
    int is_interleaved;
    // -1 undoes 1.
    int direction;
};

// Rotary embedding, with a thread for each pair.
KERNEL rotate(const T* x, const float* cosines, const float* sines, T* y, Rotation rotation) {
    int row = thread_number();
    if (row >= rotation.pairs) {
        return;
    }
    int half = rotation.pairs_per_row;
    int pair = take_digit(row, half);
    int sample = row / rotation.rows_per_sample;
    int token = row / rotation.rows_per_token % rotation.tokens;
    // A table without a batch axis wraps round.
    int angle = (sample * rotation.tokens + token) * half % rotation.table_len + pair;
    int first = 2 * half * row + (rotation.is_interleaved ? 2 * pair : pair);
    int second = first + (rotation.is_interleaved ? 1 : half);
    float cos = cosines[angle];
    float sin = sines[angle] * rotation.direction;
    float a = x[first];
    float b = x[second];
    y[first] = a * cos - b * sin;
    y[second] = b * cos + a * sin;
}
