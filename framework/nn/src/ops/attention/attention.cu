// Attention that never holds the score matrix, after Dao's FlashAttention-2.
//
// A block owns 64 queries or keys of one head, and streams past them in tiles what they see of the other side. The
// backward pass computes the scores again, once for the queries and once for the keys, so that it needs
// no atomics. Depths are padded with zeros to 32, 64 or 128. A kernel that `IS_PLAIN` has no bias and no dropout.

#include "../dropout/mask.cuh"
#include "tiles.cuh"

constexpr int OWNED = 64;
constexpr int THREADS = OWNED / FRAGMENT_ROWS * WARP;

// The rows of a streamed tile: fewer where registers or shared memory would run out.
template <int DEPTH> constexpr int STREAMED = (HAS_MMA ? 64 : 16) / (DEPTH > 64 ? 2 : 1);

// What turns a query's scores into weights.
struct alignas(8) Softmax {
    float max;
    // Zero for a query that sees no key.
    float inverse_sum;

    DEVICE float weight(float score) const {
        return __expf(score - max) * inverse_sum;
    }
};

// A view of (samples, heads, tokens, depth).
struct Heads {
    T* first;
    int strides[3];
    int depth;

    // The tokens of one head from `token` until `end`.
    DEVICE Rows rows(int sample, int head, int token, int end) const {
        return {first + sample * strides[0] + head * strides[1] + token * strides[2], strides[2], end - token, depth};
    }
};

// Some queries or keys.
struct alignas(8) Span {
    int start;
    int end;

    DEVICE bool has(int token) const {
        return start <= token && token < end;
    }

    DEVICE int tiles(int len) const {
        return (max(0, end - start) + len - 1) / len;
    }
};

struct Attention {
    Heads q;
    Heads k;
    Heads v;
    Heads y;
    // Added to the scores, if present.
    const float* bias;
    // If present, for each sample and key the tokens that it may meet.
    const Span* spans;
    Softmax* softmaxes;
    int heads;
    int kv_heads;
    int queries;
    int keys;
    // How many keys a query sees before its own place, and after it. The last query lines up with the last key.
    int behind;
    int ahead;
    // For samples, heads and queries.
    int bias_strides[3];
    int has_dropout;
    float scale;
    DropMask mask;

    DEVICE Span around(int sample, int place, int before, int after) const {
        Span near = {place - before, min(keys, place + after + 1)};
        if (!spans) {
            return near;
        }
        Span own = spans[sample * keys + place];
        return {max(near.start, own.start), min(near.end, own.end)};
    }

    DEVICE Span keys_of(int sample, int query) const {
        if (query >= queries) {
            return {0, 0};
        }
        Span seen = around(sample, query + keys - queries, behind, ahead);
        return {max(0, seen.start), seen.end};
    }

    DEVICE Span queries_of(int sample, int key) const {
        if (key >= keys) {
            return {0, 0};
        }
        Span seeing = around(sample, key, ahead, behind);
        return {max(0, seeing.start + queries - keys), seeing.end + queries - keys};
    }

    // Among those of all samples and heads.
    DEVICE int number_of(int sample, int head, int query) const {
        return (sample * heads + head) * queries + query;
    }

    template <bool IS_PLAIN> DEVICE float score(float product, bool is_seen, int sample, int head, int query, int key) const {
        if (!is_seen) {
            return -CUDART_INF_F;
        }
        if (IS_PLAIN || !bias) {
            return product * scale;
        }
        return product * scale + bias[sample * bias_strides[0] + head * bias_strides[1] + query * bias_strides[2] + key];
    }

    template <bool IS_PLAIN> DEVICE float dropout_factor(int sample, int head, int query, int key) const {
        return !IS_PLAIN && has_dropout ? mask.factor(unsigned(number_of(sample, head, query)) * keys + key) : 1;
    }
};

struct Gradients {
    Heads dq;
    Heads dk;
    Heads dv;
    Heads dy;
    // For each query, the sum of dy · y: the mean gradient of its weights.
    float* means;
};

// The head and the tokens that this block owns, among so many `heads` of `len` tokens.
struct Share {
    int sample;
    int head;
    int first;
    int end;

    DEVICE Share(int heads, int len) {
        sample = blockIdx.x;
        first = OWNED * take_digit(sample, (len + OWNED - 1) / OWNED);
        head = take_digit(sample, heads);
        end = min(len, first + OWNED);
    }

    DEVICE Rows of(const Heads& all) const {
        return all.rows(sample, head, first, end);
    }

    // That of one `side` of this lane's fragments.
    DEVICE int token(int side) const {
        return first + fragment_row(side);
    }
};

// The same bytes for every kernel of one depth. The forward pass leaves one owned tile unused.
template <int DEPTH> struct Tiles {
    Tile<OWNED, DEPTH> owned[2];
    // By buffer.
    Tile<STREAMED<DEPTH>, DEPTH> streamed[2][2];
    Softmax softmaxes[2][STREAMED<DEPTH>];
    float means[2][STREAMED<DEPTH>];
};

template <int DEPTH> DEVICE Tiles<DEPTH>& shared_tiles() {
    extern __shared__ uint4 bytes[];
    return *reinterpret_cast<Tiles<DEPTH>*>(bytes);
}

DEVICE float plus(float a, float b) {
    return a + b;
}

// Calls `use(first, keys, values)` for each tile of which a block's `own` queries see anything.
template <int DEPTH, class Use> DEVICE void stream_keys(const Attention& call, Share own, Use use) {
    auto& tiles = shared_tiles<DEPTH>().streamed;
    Span seen = {call.keys_of(own.sample, own.first).start, call.keys_of(own.sample, own.end - 1).end};
    int kv_head = own.head / (call.heads / call.kv_heads);
    auto first_of = [&](int step) { return seen.start + step * STREAMED<DEPTH>; };
    auto fetch = [&](int step, int buffer) {
        tiles[buffer][0].start_filling(call.k.rows(own.sample, kv_head, first_of(step), seen.end));
        tiles[buffer][1].start_filling(call.v.rows(own.sample, kv_head, first_of(step), seen.end));
    };
    double_buffered(seen.tiles(STREAMED<DEPTH>), fetch, [&](int step, int buffer) {
        use(first_of(step), tiles[buffer][0], tiles[buffer][1]);
    });
}

template <int DEPTH, bool IS_PLAIN> DEVICE void forward(const Attention& call) {
    auto& queries = shared_tiles<DEPTH>().owned[0];
    Share own(call.heads, call.queries);
    queries.start_filling(own.of(call.q));
    Span seen[2] = {call.keys_of(own.sample, own.token(0)), call.keys_of(own.sample, own.token(1))};

    Fragment<DEPTH> y;
    float maxima[2] = {-CUDART_INF_F, -CUDART_INF_F};
    float shifts[2] = {};
    float sums[2] = {};
    stream_keys<DEPTH>(call, own, [&](int first, const auto& keys, const auto& values) {
        auto weights = times_transposed(queries, keys);
        float earlier[2] = {maxima[0], maxima[1]};
        weights.for_each([&](float& score, int side, int col) {
            int key = first + col;
            score = call.score<IS_PLAIN>(score, seen[side].has(key), own.sample, own.head, own.token(side), key);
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
            weight *= call.dropout_factor<IS_PLAIN>(own.sample, own.head, own.token(side), first + col);
        });
        add_product(y, weights, values);
    });

    float inverses[2];
    UNROLLED(side, 2) {
        float sum = over_fragment_row(sums[side], plus);
        inverses[side] = sum == 0 ? 0 : 1 / sum;
        if (lane() % 4 == 0 && own.token(side) < own.end) {
            call.softmaxes[call.number_of(own.sample, own.head, own.token(side))] = {shifts[side], inverses[side]};
        }
    }
    y.for_each([&](float& sum, int side, int) { sum *= inverses[side]; });
    y.write(own.of(call.y));
}

template <int DEPTH, bool IS_PLAIN> DEVICE void query_gradients(const Attention& call, const Gradients& gradients) {
    auto& queries = shared_tiles<DEPTH>().owned[0];
    auto& dy = shared_tiles<DEPTH>().owned[1];
    Share own(call.heads, call.queries);
    queries.start_filling(own.of(call.q));
    dy.start_filling(own.of(gradients.dy));
    await_copies();

    Span seen[2];
    Softmax softmaxes[2] = {};
    float means[2] = {};
    Rows y = own.of(call.y);
    UNROLLED(side, 2) {
        int row = fragment_row(side);
        seen[side] = call.keys_of(own.sample, own.token(side));
        for (int col = lane() % 4; row < y.rows && col < y.cols; col += 4) {
            means[side] += float(dy.at[row][col]) * float(y.first[row * y.stride + col]);
        }
        means[side] = over_fragment_row(means[side], plus);
        if (row < y.rows) {
            int number = call.number_of(own.sample, own.head, own.token(side));
            softmaxes[side] = call.softmaxes[number];
            gradients.means[number] = means[side];
        }
    }

    Fragment<DEPTH> dq;
    stream_keys<DEPTH>(call, own, [&](int first, const auto& keys, const auto& values) {
        auto products = times_transposed(queries, keys);
        auto d_scores = times_transposed(dy, values);
        d_scores.zip(products, [&](float& gradient, float product, int side, int col) {
            int query = own.token(side);
            int key = first + col;
            float score = call.score<IS_PLAIN>(product, seen[side].has(key), own.sample, own.head, query, key);
            float factor = call.dropout_factor<IS_PLAIN>(own.sample, own.head, query, key);
            gradient = softmaxes[side].weight(score) * (gradient * factor - means[side]);
        });
        add_product(dq, d_scores, keys);
    });
    dq.for_each([&](float& sum, int, int) { sum *= call.scale; });
    dq.write(own.of(gradients.dq));
}

// It runs after `query_gradients`, and works on the transposed scores.
template <int DEPTH, bool IS_PLAIN> DEVICE void key_gradients(const Attention& call, const Gradients& gradients) {
    Tiles<DEPTH>& tiles = shared_tiles<DEPTH>();
    auto& keys = tiles.owned[0];
    auto& values = tiles.owned[1];
    Share own(call.kv_heads, call.keys);
    keys.start_filling(own.of(call.k));
    values.start_filling(own.of(call.v));
    Span seeing[2] = {call.queries_of(own.sample, own.token(0)), call.queries_of(own.sample, own.token(1))};
    Span all = {call.queries_of(own.sample, own.first).start, call.queries_of(own.sample, own.end - 1).end};

    // A step has one tile of one of the heads that share these keys.
    int group = call.heads / call.kv_heads;
    auto head_of = [&](int step) { return own.head * group + step % group; };
    auto first_of = [&](int step) { return all.start + step / group * STREAMED<DEPTH>; };
    auto fetch = [&](int step, int buffer) {
        int head = head_of(step);
        int first = first_of(step);
        tiles.streamed[buffer][0].start_filling(call.q.rows(own.sample, head, first, all.end));
        tiles.streamed[buffer][1].start_filling(gradients.dy.rows(own.sample, head, first, all.end));
        if (int row = threadIdx.x; row < STREAMED<DEPTH>) {
            bool is_there = first + row < all.end;
            int number = call.number_of(own.sample, head, is_there ? first + row : first);
            start_copy(&tiles.softmaxes[buffer][row], call.softmaxes + number, is_there);
            start_copy(&tiles.means[buffer][row], gradients.means + number, is_there);
        }
    };

    Fragment<DEPTH> dk;
    Fragment<DEPTH> dv;
    double_buffered(group * all.tiles(STREAMED<DEPTH>), fetch, [&](int step, int buffer) {
        auto& queries = tiles.streamed[buffer][0];
        auto& dy = tiles.streamed[buffer][1];
        int head = head_of(step);
        int first = first_of(step);
        auto weights = times_transposed(keys, queries);
        auto d_scores = times_transposed(values, dy);
        d_scores.zip(weights, [&](float& gradient, float& weight, int side, int col) {
            int query = first + col;
            int key = own.token(side);
            float score = call.score<IS_PLAIN>(weight, seeing[side].has(query), own.sample, head, query, key);
            float factor = call.dropout_factor<IS_PLAIN>(own.sample, head, query, key);
            weight = tiles.softmaxes[buffer][col].weight(score);
            gradient = weight * (gradient * factor - tiles.means[buffer][col]);
            weight *= factor;
        });
        add_product(dv, weights, dy);
        add_product(dk, d_scores, queries);
    });
    dk.for_each([&](float& sum, int, int) { sum *= call.scale; });
    dk.write(own.of(gradients.dk));
    dv.write(own.of(gradients.dv));
}

#define KERNELS(suffix, DEPTH, IS_PLAIN) \
    KERNEL __launch_bounds__(THREADS, 1) attend_##suffix(Attention call) { \
        forward<DEPTH, IS_PLAIN>(call); \
    } \
    KERNEL __launch_bounds__(THREADS, 1) query_gradients_##suffix(Attention call, Gradients gradients) { \
        query_gradients<DEPTH, IS_PLAIN>(call, gradients); \
    } \
    KERNEL __launch_bounds__(THREADS, 1) key_gradients_##suffix(Attention call, Gradients gradients) { \
        key_gradients<DEPTH, IS_PLAIN>(call, gradients); \
    }

KERNELS(32, 32, false)
KERNELS(64, 64, false)
KERNELS(128, 128, false)
KERNELS(plain_32, 32, true)
KERNELS(plain_64, 64, true)
KERNELS(plain_128, 128, true)
