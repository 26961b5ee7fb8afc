// Norms of channels-last images. A batch norm has one matrix of all pixels by channels, and
// a group norm has one for each sample. Tables have a value for each channel of each matrix.

#include "column_sums.cuh"

KERNEL channel_moments(const T* x, float* means, float* variances, Columns columns) {
    constexpr int SAMPLED_ROWS = 8;
    Strip strip = own_strip(columns.cols);
    // Measuring from near the mean keeps the variance from being a small difference of large sums.
    Pack origin = splat(0);
    for (int sample = 0; sample < SAMPLED_ROWS; sample++) {
        int row = strip.matrix * columns.rows + (2 * sample + 1) * size_t(columns.rows) / (2 * SAMPLED_ROWS);
        add_to(origin, load(x + row * columns.cols + strip.col, strip.count), 1.f / SAMPLED_ROWS);
    }
    Pack sums[2];
    auto add_row = [&](int, int at) {
        Pack distances = load(x + at, strip.count);
        add_to(distances, origin, -1);
        add_to(sums[0], distances);
        UNROLLED(i, PACK) sums[1].at[i] += distances.at[i] * distances.at[i];
    };
    if (!sum_columns(columns, strip, sums, add_row)) {
        return;
    }
    UNROLLED(i, PACK) if (i < strip.count) {
        int at = strip.matrix * columns.cols + strip.col + i;
        float offset = sums[0].at[i] / columns.rows;
        float variance = sums[1].at[i] / columns.rows - offset * offset;
        means[at] = origin.at[i] + offset;
        variances[at] = variance < 0 ? 0 : variance;
    }
}

struct Norm {
    int matrices;
    int rows;
    int channels;
    int group_size;
    int removes_mean;
    int has_relu;
    float eps;
    // The share of the batch in the running statistics.
    float momentum;
};

// From each channel's moments to those of its group. Any running statistics are moved towards them.
KERNEL group_statistics(
    const float* means, const float* variances, float* group_means, float* inverse_stds, float* running_means,
    float* running_variances, Norm norm
) {
    int at = thread_number();
    if (at >= norm.matrices * norm.channels) {
        return;
    }
    int first = at - at % norm.group_size;
    float mean = 0;
    for (int member = first; norm.removes_mean && member < first + norm.group_size; member++) {
        mean += means[member] / norm.group_size;
    }
    float variance = 0;
    for (int member = first; member < first + norm.group_size; member++) {
        variance += (variances[member] + (means[member] - mean) * (means[member] - mean)) / norm.group_size;
    }
    group_means[at] = mean;
    inverse_stds[at] = rsqrtf(variance + norm.eps);
    if (running_variances) {
        float unbiased = variance * norm.rows / (norm.rows - 1);
        running_variances[at] = (1 - norm.momentum) * running_variances[at] + norm.momentum * unbiased;
        if (norm.removes_mean) {
            running_means[at] = (1 - norm.momentum) * running_means[at] + norm.momentum * mean;
        }
    }
}

// The gain and the shift may be absent.
struct Tables {
    const float* means;
    const float* inverse_stds;
    const float* gain;
    const float* shift;
};

// What a norm does to four channels.
struct Mapping {
    Pack mean;
    Pack inverse_std;
    Pack gain;
    Pack shift;

    DEVICE Mapping(Tables tables, Norm norm, int matrix, int col) {
        int count = norm.channels - col;
        mean = load(tables.means + matrix * norm.channels + col, count);
        inverse_std = load(tables.inverse_stds + matrix * norm.channels + col, count);
        gain = load_or(1, tables.gain, col, count);
        shift = load_or(0, tables.shift, col, count);
    }

    DEVICE float standardised(Pack x, int i) const {
        return (x.at[i] - mean.at[i]) * inverse_std.at[i];
    }

    // Fused by hand, so that both passes agree on where the ReLU is off.
    DEVICE float normalised(Pack x, int i) const {
        return fmaf(standardised(x, i), gain.at[i], shift.at[i]);
    }

    DEVICE Pack before_relu(Norm norm, Pack x, Pack gradients) const {
        UNROLLED(i, PACK) if (norm.has_relu && normalised(x, i) <= 0) gradients.at[i] = 0;
        return gradients;
    }
};

KERNEL normalise(const T* x, T* y, Tables tables, Norm norm) {
    Cell cell = own_cell(norm.channels);
    if (cell.row >= norm.matrices * norm.rows) {
        return;
    }
    Mapping mapping(tables, norm, cell.row / norm.rows, cell.col);
    Pack values = load(x + cell.at, cell.count);
    UNROLLED(i, PACK) {
        float value = mapping.normalised(values, i);
        values.at[i] = norm.has_relu && value <= 0 ? 0 : value;
    }
    store(y + cell.at, values, cell.count);
}

// For each channel, the sum of the gradient, and of its product with the standardised input.
KERNEL channel_gradients(
    const T* x, const T* dy, float* totals, float* moments, Tables tables, Norm norm, Columns columns
) {
    Strip strip = own_strip(columns.cols);
    Mapping mapping(tables, norm, strip.matrix, strip.col);
    Pack sums[2];
    auto add_row = [&](int, int at) {
        Pack values = load(x + at, strip.count);
        Pack gradients = mapping.before_relu(norm, values, load(dy + at, strip.count));
        add_to(sums[0], gradients);
        UNROLLED(i, PACK) sums[1].at[i] += gradients.at[i] * mapping.standardised(values, i);
    };
    if (sum_columns(columns, strip, sums, add_row)) {
        store(totals + strip.matrix * columns.cols + strip.col, sums[0], strip.count);
        store(moments + strip.matrix * columns.cols + strip.col, sums[1], strip.count);
    }
}

// From those sums to what every element of a group gets for having moved its mean and its variance.
KERNEL group_gradients(
    const float* totals, const float* moments, const float* gain, float* offsets, float* slopes, Norm norm
) {
    int at = thread_number();
    if (at >= norm.matrices * norm.channels) {
        return;
    }
    int first = at - at % norm.group_size;
    float total = 0;
    float moment = 0;
    for (int member = first; member < first + norm.group_size; member++) {
        float factor = gain ? gain[member % norm.channels] : 1;
        total += factor * totals[member];
        moment += factor * moments[member];
    }
    float elements = float(norm.rows) * norm.group_size;
    offsets[at] = norm.removes_mean ? total / elements : 0;
    slopes[at] = moment / elements;
}

// The offsets and the slopes are absent where the statistics are not the input's own.
KERNEL normalise_backward(
    const T* x, const T* dy, const float* offsets, const float* slopes, T* dx, Tables tables, Norm norm
) {
    Cell cell = own_cell(norm.channels);
    if (cell.row >= norm.matrices * norm.rows) {
        return;
    }
    int matrix = cell.row / norm.rows;
    Mapping mapping(tables, norm, matrix, cell.col);
    Pack offset = load_or(0, offsets, matrix * norm.channels + cell.col, cell.count);
    Pack slope = load_or(0, slopes, matrix * norm.channels + cell.col, cell.count);
    Pack values = load(x + cell.at, cell.count);
    Pack gradients = mapping.before_relu(norm, values, load(dy + cell.at, cell.count));
    UNROLLED(i, PACK) {
        float through_statistics = offset.at[i] + slope.at[i] * mapping.standardised(values, i);
        gradients.at[i] = mapping.inverse_std.at[i] * (mapping.gain.at[i] * gradients.at[i] - through_statistics);
    }
    store(dx + cell.at, gradients, cell.count);
}
