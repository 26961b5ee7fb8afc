// Cross-entropy and accuracy, of scores against labels that the host never sees.

#include "indices.cuh"
#include "row_sums.cuh"

struct Labels {
    const void* labels;
    Fault* fault;
    long long ignore_index;
    int type;
    int samples;
    int classes;
    // Of the scores.
    int row_stride;
};

constexpr int IGNORED = -1;
constexpr int OUT_OF_RANGE = -2;

DEVICE int class_of(Labels labels, int sample) {
    long long label = index_at(labels.labels, labels.type, sample);
    if (label == labels.ignore_index || (labels.type == U32 && label == 0xffffffff)) {
        return IGNORED;
    }
    if (label < 0 || label >= labels.classes) {
        report(labels.fault, BAD_LABEL, label, labels.classes);
        return OUT_OF_RANGE;
    }
    return label;
}

// What the backward pass needs of a sample. Its target is a spread over all classes plus a peak at its label.
struct Sample {
    Normaliser normaliser;
    float target_sum;
    int label;
};

DEVICE float weight_of(const float* class_weights, int label) {
    return class_weights ? class_weights[label] : 1;
}

struct Options {
    const float* class_weights;
    float smoothing;
    int from_logits;
    int classes;
    // Of a row of scores. Those after the classes are padding, whose gradient is zero.
    int cols;
};

// The gradient of `factor` times a sample's loss, for the pack of its `row` at `col`.
DEVICE Pack gradient_of(Sample own, const T* row, int col, float factor, Options options) {
    if (own.label < 0) {
        return splat(own.label == IGNORED ? 0 : CUDART_NAN_F);
    }
    Pack values = load(row + col, options.cols - col);
    Pack weights = load_or(1, options.class_weights, col, options.classes - col);
    UNROLLED(i, PACK) {
        float peak = col + i == own.label ? 1 - options.smoothing : 0;
        float target = weights.at[i] * (peak + options.smoothing / options.classes);
        float probability = options.from_logits ? expf(own.normaliser.log_probability(values.at[i])) : 0;
        values.at[i] = col + i < options.classes ? factor * (probability * own.target_sum - target) : 0;
    }
    return values;
}

// One block adds up the weights of the labels that count.
KERNEL weigh_labels(const float* class_weights, float* total, Labels labels) {
    double sum = 0;
    for (int sample = threadIdx.x; sample < labels.samples; sample += blockDim.x) {
        int label = class_of(labels, sample);
        sum += label >= 0 ? weight_of(class_weights, label) : 0;
    }
    sum = row_sum(sum);
    if (threadIdx.x == 0) *total = sum;
}

// A label that is out of range gives NaN, so that nothing is learned from its batch. `dx`, if present, gets the
// gradient of the sum of the losses over any `divisor`, while the row is still in the cache.
ROW_KERNEL cross_entropy(
    const T* x, float* losses, float* weights, Sample* kept, T* dx, const float* divisor, Labels labels, Options options
) {
    int sample = own_row();
    if (sample >= labels.samples) {
        return;
    }
    auto [class_weights, smoothing, from_logits, classes, cols] = options;
    const T* row = x + sample * labels.row_stride;
    Sample own = {{0, 0}, 0, class_of(labels, sample)};
    float loss = own.label == IGNORED ? 0 : CUDART_NAN_F;
    float weight = loss;
    if (own.label >= 0) {
        if (from_logits) {
            own.normaliser = normaliser_of(row, classes);
        }
        weight = weight_of(class_weights, own.label);
        own.target_sum = weight * (1 - smoothing);
        loss = -own.target_sum * own.normaliser.log_probability(row[own.label]);
    }
    if (own.label >= 0 && smoothing > 0) {
        float spread = 0;
        float spread_loss = 0;
        for (int col = threadIdx.x; col < classes; col += blockDim.x) {
            float target = weight_of(class_weights, col) * smoothing / classes;
            spread += target;
            spread_loss -= target * own.normaliser.log_probability(row[col]);
        }
        own.target_sum += row_sum(spread);
        loss += row_sum(spread_loss);
    }
    if (threadIdx.x == 0) {
        losses[sample] = loss;
        weights[sample] = weight;
        kept[sample] = own;
    }
    if (dx) {
        float factor = 1 / (divisor ? *divisor : 1);
        OWN_PACKS(col, cols) store(dx + sample * cols + col, gradient_of(own, row, col, factor, options), cols - col);
    }
}

// One block adds up the samples' values and weights. `total` may be their quotient instead, and
// `both` gets the two sums for the host. Each result may be absent.
KERNEL sum_samples(const float* values, const float* weights, float* total, float* divisor, double* both, int samples) {
    double sum = 0;
    double weight = 0;
    for (int sample = threadIdx.x; sample < samples; sample += blockDim.x) {
        sum += values[sample];
        weight += weights[sample];
    }
    sum = row_sum(sum);
    weight = row_sum(weight);
    if (threadIdx.x > 0) {
        return;
    }
    if (total) *total = divisor ? sum / weight : sum;
    if (divisor) *divisor = weight;
    if (both) {
        both[0] = sum;
        both[1] = weight;
    }
}

// `dy_stride` is 0 for the gradient of a sum, and `divisor` is present for that of a mean. `is_written` says
// that `dx` is right already if `dy` is 1.
KERNEL cross_entropy_backward(
    const T* x, const Sample* kept, const float* dy, int dy_stride, const float* divisor, T* dx, int is_written,
    int samples, Options options
) {
    Cell cell = own_cell(options.cols);
    if (cell.row >= samples || (is_written && *dy == 1)) {
        return;
    }
    float factor = dy[cell.row * dy_stride] / (divisor ? *divisor : 1);
    store(dx + cell.at, gradient_of(kept[cell.row], x + cell.row * options.cols, cell.col, factor, options), cell.count);
}

// Whether each sample's label has one of the `k` highest scores. Ties go to the lower class.
ROW_KERNEL top_k_hits(const T* scores, float* hits, float* weights, Labels labels, int k) {
    int sample = own_row();
    if (sample >= labels.samples) {
        return;
    }
    const T* row = scores + sample * labels.row_stride;
    int label = class_of(labels, sample);
    float own = label >= 0 ? float(row[label]) : CUDART_NAN_F;
    int ahead = 0;
    OWN_PACKS(col, labels.classes) {
        Pack others = load(row + col, labels.classes - col);
        UNROLLED(i, PACK) if (col + i < labels.classes) {
            ahead += others.at[i] > own || (others.at[i] == own && col + i < label);
        }
    }
    ahead = row_sum(ahead);
    if (threadIdx.x == 0) {
        hits[sample] = ahead < k && !isnan(own);
        weights[sample] = label >= 0;
    }
}
