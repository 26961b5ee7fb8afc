// Attention that never holds the score matrix, after Dao's FlashAttention-2.
//
// A block owns 64 queries or keys of one head, and streams the other side past them in tiles. The
// backward pass computes the scores again, once for the queries and once for the keys, so that it needs
// no atomics. Depths are padded with zeros to 32, 64 or 128.

#include "../dropout/mask.cuh"
#include "tiles.cuh"

constexpr int OWNED = 64;
constexpr int THREADS = OWNED / FRAGMENT_ROWS * WARP;

// The rows of a streamed tile: fewer where registers or shared memory would run out.
template <int DEPTH> constexpr int STREAMED = sizeof(T) == 4 || DEPTH > 64 ? 32 : 64;

// What turns a query's scores into weights.
struct Softmax {
    float max;
    // Zero for a query that sees no key.
    float inverse_sum;

    DEVICE float weight(float score) const {
        return __expf(score - max) * inverse_sum;
    }
};

// Heads are numbered over the whole batch.
struct Attention {
    const T* q;
    const T* k;
    const T* v;
    // Added to the scores, if present.
    const float* bias;
    T* y;
    Softmax* softmaxes;
    int heads;
    // The heads of the queries that share one head of the keys.
    int group;
    int queries;
    int keys;
    int depth;
    int value_depth;
    // For samples, heads and queries.
    int bias_strides[3];
    int is_causal;
    int has_dropout;
    float scale;
    DropMask mask;

    // A causal mask lines the last query up with the last key.
    DEVICE int keys_seen_by(int query) const {
        return is_causal ? min(keys, query + 1 + keys - queries) : keys;
    }

    DEVICE float score(float product, int head, int query, int key) const {
        if (query >= queries || key >= keys_seen_by(query)) {
            return -CUDART_INF_F;
        }
        if (!bias) {
            return product * scale;
        }
        int row = head / heads * bias_strides[0] + head % heads * bias_strides[1] + query * bias_strides[2];
        return product * scale + bias[row + key];
    }

    DEVICE float dropout_factor(int head, int query, int key) const {
        return has_dropout ? mask.factor(unsigned(head * queries + query) * keys + key) : 1;
    }

    template <class Into> DEVICE void fetch_keys(int head, int first, Into& key_tile, Into& value_tile) const {
        key_tile.fill(k + (head * keys + first) * depth, keys - first, depth);
        value_tile.fill(v + (head * keys + first) * value_depth, keys - first, value_depth);
    }
};

struct Gradients {
    const T* dy;
    // For each query, the sum of dy · y: the mean gradient of its weights.
    float* means;
    T* dq;
    T* dk;
    T* dv;
};

// The head and the first of the `len` rows that this block owns.
struct Share {
    int head;
    int first;

    DEVICE explicit Share(int len) {
        head = blockIdx.x;
        first = OWNED * take_digit(head, (len + OWNED - 1) / OWNED);
    }
};

// The same bytes for every kernel of one depth. The forward pass leaves one owned tile unused.
template <int DEPTH> struct Tiles {
    Tile<OWNED, DEPTH> owned[2];
    Tile<STREAMED<DEPTH>, DEPTH> streamed[2];
    Softmax softmaxes[STREAMED<DEPTH>];
    float means[STREAMED<DEPTH>];
};

template <int DEPTH> DEVICE Tiles<DEPTH>& shared_tiles() {
    extern __shared__ uint4 bytes[];
    return *reinterpret_cast<Tiles<DEPTH>*>(bytes);
}

DEVICE float plus(float a, float b) {
    return a + b;
}

template <int DEPTH> DEVICE void forward(const Attention& call) {
    Tiles<DEPTH>& tiles = shared_tiles<DEPTH>();
    auto& [keys, values] = tiles.streamed;
    Share own(call.queries);
    int start = own.head * call.queries + own.first;
    int rows = call.queries - own.first;
    tiles.owned[0].fill(call.q + start * call.depth, rows, call.depth);

    Fragment<DEPTH> y;
    float maxima[2] = {-CUDART_INF_F, -CUDART_INF_F};
    float shifts[2] = {};
    float sums[2] = {};
    for (int first = 0; first < call.keys_seen_by(own.first + OWNED - 1); first += STREAMED<DEPTH>) {
        __syncthreads();
        call.fetch_keys(own.head / call.group, first, keys, values);
        __syncthreads();
        auto weights = times_transposed(tiles.owned[0], keys);
        float earlier[2] = {maxima[0], maxima[1]};
        weights.for_each([&](float& score, int side, int col) {
            score = call.score(score, own.head, own.first + fragment_row(side), first + col);
            maxima[side] = fmaxf(maxima[side], score);
        });
        float decays[2];
        UNROLLED(side, 2) {
            maxima[side] = over_fragment_row(maxima[side], [](float a, float b) { return fmaxf(a, b); });
            // A query that has seen no key yet must not subtract one infinity from another.
            shifts[side] = maxima[side] == -CUDART_INF_F ? 0 : maxima[side];
            decays[side] = __expf(earlier[side] - shifts[side]);
            sums[side] *= decays[side];
        }
        y.for_each([&](float& sum, int side, int) { sum *= decays[side]; });
        weights.for_each([&](float& weight, int side, int col) {
            weight = __expf(weight - shifts[side]);
            sums[side] += weight;
            weight *= call.dropout_factor(own.head, own.first + fragment_row(side), first + col);
        });
        add_product(y, weights, values);
    }

    float inverses[2];
    UNROLLED(side, 2) {
        float sum = over_fragment_row(sums[side], plus);
        inverses[side] = sum == 0 ? 0 : 1 / sum;
        if (lane() % 4 == 0 && fragment_row(side) < rows) {
            call.softmaxes[start + fragment_row(side)] = {shifts[side], inverses[side]};
        }
    }
    y.for_each([&](float& sum, int side, int) { sum *= inverses[side]; });
    y.write(call.y + start * call.value_depth, rows, call.value_depth);
}

template <int DEPTH> DEVICE void query_gradients(const Attention& call, const Gradients& gradients) {
    Tiles<DEPTH>& tiles = shared_tiles<DEPTH>();
    auto& [queries, dy] = tiles.owned;
    auto& [keys, values] = tiles.streamed;
    Share own(call.queries);
    int start = own.head * call.queries + own.first;
    int rows = call.queries - own.first;
    queries.fill(call.q + start * call.depth, rows, call.depth);
    dy.fill(gradients.dy + start * call.value_depth, rows, call.value_depth);
    __syncthreads();

    Softmax softmaxes[2] = {};
    float means[2] = {};
    UNROLLED(side, 2) {
        int row = fragment_row(side);
        for (int col = lane() % 4; row < rows && col < call.value_depth; col += 4) {
            means[side] += float(dy.at[row][col]) * float(call.y[(start + row) * call.value_depth + col]);
        }
        means[side] = over_fragment_row(means[side], plus);
        if (row < rows) {
            softmaxes[side] = call.softmaxes[start + row];
            gradients.means[start + row] = means[side];
        }
    }

    Fragment<DEPTH> dq;
    for (int first = 0; first < call.keys_seen_by(own.first + OWNED - 1); first += STREAMED<DEPTH>) {
        __syncthreads();
        call.fetch_keys(own.head / call.group, first, keys, values);
        __syncthreads();
        auto products = times_transposed(queries, keys);
        auto d_scores = times_transposed(dy, values);
        d_scores.zip(products, [&](float& gradient, float product, int side, int col) {
            int query = own.first + fragment_row(side);
            float weight = softmaxes[side].weight(call.score(product, own.head, query, first + col));
            gradient = weight * (gradient * call.dropout_factor(own.head, query, first + col) - means[side]);
        });
        add_product(dq, d_scores, keys);
    }
    dq.for_each([&](float& sum, int, int) { sum *= call.scale; });
    dq.write(gradients.dq + start * call.depth, rows, call.depth);
}

// It runs after `query_gradients`, and works on the transposed scores.
template <int DEPTH> DEVICE void key_gradients(const Attention& call, const Gradients& gradients) {
    Tiles<DEPTH>& tiles = shared_tiles<DEPTH>();
    auto& [keys, values] = tiles.owned;
    auto& [queries, dy] = tiles.streamed;
    Share own(call.keys);
    call.fetch_keys(own.head, own.first, keys, values);
    int first_query = call.is_causal ? max(0, own.first + call.queries - call.keys) : 0;

    Fragment<DEPTH> dk;
    Fragment<DEPTH> dv;
    for (int head = own.head * call.group; head < (own.head + 1) * call.group; head++) {
        for (int first = first_query; first < call.queries; first += STREAMED<DEPTH>) {
            int start = head * call.queries + first;
            int rows = call.queries - first;
            __syncthreads();
            queries.fill(call.q + start * call.depth, rows, call.depth);
            dy.fill(gradients.dy + start * call.value_depth, rows, call.value_depth);
            if (int row = threadIdx.x; row < STREAMED<DEPTH>) {
                tiles.softmaxes[row] = row < rows ? call.softmaxes[start + row] : Softmax{};
                tiles.means[row] = row < rows ? gradients.means[start + row] : 0;
            }
            __syncthreads();
            auto weights = times_transposed(keys, queries);
            auto d_scores = times_transposed(values, dy);
            d_scores.zip(weights, [&](float& gradient, float& weight, int side, int col) {
                int key = own.first + fragment_row(side);
                float factor = call.dropout_factor(head, first + col, key);
                weight = tiles.softmaxes[col].weight(call.score(weight, head, first + col, key));
                gradient = weight * (gradient * factor - tiles.means[col]);
                weight *= factor;
            });
            add_product(dv, weights, dy);
            add_product(dk, d_scores, queries);
        }
    }
    int start = own.head * call.keys + own.first;
    dk.for_each([&](float& sum, int, int) { sum *= call.scale; });
    dk.write(gradients.dk + start * call.depth, call.keys - own.first, call.depth);
    dv.write(gradients.dv + start * call.value_depth, call.keys - own.first, call.value_depth);
}

#define KERNELS_OF_DEPTH(DEPTH) \
    KERNEL __launch_bounds__(THREADS, 1) attend_##DEPTH(Attention call) { \
        forward<DEPTH>(call); \
    } \
    KERNEL __launch_bounds__(THREADS, 1) query_gradients_##DEPTH(Attention call, Gradients gradients) { \
        query_gradients<DEPTH>(call, gradients); \
    } \
    KERNEL __launch_bounds__(THREADS, 1) key_gradients_##DEPTH(Attention call, Gradients gradients) { \
        key_gradients<DEPTH>(call, gradients); \
    }

KERNELS_OF_DEPTH(32)
KERNELS_OF_DEPTH(64)
KERNELS_OF_DEPTH(128)
