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

// A label that is out of range gives NaN, so that nothing is learned from its batch.
KERNEL cross_entropy(
    const T* x, const float* class_weights, float* losses, float* weights, Sample* kept, Labels labels,
    float smoothing, int from_logits
) {
    int sample = own_row();
    if (sample >= labels.samples) {
        return;
    }
    int classes = labels.classes;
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

// `dy_stride` is 0 for the gradient of a sum, and `divisor` is present for that of a mean. The `cols` after
// the `classes` get zeros.
KERNEL cross_entropy_backward(
    const T* x, const float* class_weights, const Sample* kept, const float* dy, int dy_stride, const float* divisor,
    T* dx, float smoothing, int from_logits, int samples, int classes, int cols
) {
    Cell cell = own_cell(cols);
    if (cell.row >= samples) {
        return;
    }
    Sample own = kept[cell.row];
    Quad gradients = splat(own.label == IGNORED ? 0 : CUDART_NAN_F);
    if (own.label >= 0) {
        float factor = dy[cell.row * dy_stride] / (divisor ? *divisor : 1);
        Quad values = load(x + cell.at, cell.count);
        Quad weights = load_or(1, class_weights, cell.col, classes - cell.col);
        UNROLLED(i, QUAD) {
            float peak = cell.col + i == own.label ? 1 - smoothing : 0;
            float target = weights.at[i] * (peak + smoothing / classes);
            float probability = from_logits ? expf(own.normaliser.log_probability(values.at[i])) : 0;
            gradients.at[i] = cell.col + i < classes ? factor * (probability * own.target_sum - target) : 0;
        }
    }
    store(dx + cell.at, gradients, cell.count);
}

// Whether each sample's label has one of the `k` highest scores. Ties go to the lower class.
KERNEL top_k_hits(const T* scores, float* hits, float* weights, Labels labels, int k) {
    int sample = own_row();
    if (sample >= labels.samples) {
        return;
    }
    const T* row = scores + sample * labels.row_stride;
    int label = class_of(labels, sample);
    float own = label >= 0 ? float(row[label]) : CUDART_NAN_F;
    int ahead = 0;
    for (int col = threadIdx.x; col < labels.classes; col += blockDim.x) {
        float score = row[col];
        ahead += score > own || (score == own && col < label);
    }
    ahead = row_sum(ahead);
    if (threadIdx.x == 0) {
        hits[sample] = ahead < k && !isnan(own);
        weights[sample] = label >= 0;
    }
}
