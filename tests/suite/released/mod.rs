//! Code that a user wrote against release 0.1.0. It must go on compiling and passing as it is.
//!
//! These files are never edited, and `.ci/run` checks their hashes. If a change breaks them, it breaks
//! users: mend the library. They take nothing from the rest of the suite, and their type tags start
//! with `released_`, since the whole test binary shares one registry.

#![allow(deprecated, clippy::all, reason = "later releases and lints must not force an edit")]

mod program;
mod strategy;

/// The paths that lead into another crate, which a comparison of one crate's API does not follow.
#[allow(unused_imports, reason = "only the paths are checked")]
mod reexports {
    use candle_lightning::candle::Tensor;
    use candle_lightning::nn::batch_norm::BatchNormConfig as _;
    use candle_lightning::nn::candle::Var;
    use candle_lightning::nn::conv::{
        Conv1dConfig as _, Conv2dConfig as _, ConvTranspose1dConfig as _,
        ConvTranspose2dConfig as _,
    };
    use candle_lightning::nn::init::{
        DEFAULT_KAIMING_NORMAL, DEFAULT_KAIMING_UNIFORM, FanInOut, Init as _, NonLinearity,
        NormalOrUniform, ONE, ZERO,
    };
    use candle_lightning::nn::layer_norm::LayerNormConfig as _;
    use candle_lightning::nn::ops::{Identity, pixel_shuffle, pixel_unshuffle, replication_pad2d};
    use candle_lightning::nn::rnn::{
        Direction, GRU as _, GRUConfig as _, GRUState, LSTM as _, LSTMConfig as _, LSTMState,
        RNN as _, gru as _, lstm as _,
    };
    use candle_lightning::nn::{
        AdamW, BatchNormConfig, Conv1dConfig, Conv2dConfig, ConvTranspose1dConfig,
        ConvTranspose2dConfig, Func, FuncT, GRU, GRUConfig, Init, LSTM, LSTMConfig,
        LayerNormConfig, Module, ModuleT, Optimizer, ParamsAdamW, RNN, SGD, VarBuilder, VarMap,
        encoding, func, func_t, gru, kv_cache, lstm, optim, sampling, var_builder, var_map,
    };
    use candle_lightning::prelude::{
        DType, Device, Module as _, ModuleT as _, Tensor as _, VarBuilder as _, nn,
    };
    use candle_lightning::typetag::serde;
    use candle_lightning_strategies::SingleDevice;
}

/// The data is this many points on the line y = 3x + 1.
const POINTS: usize = 16;
const INITIAL_WEIGHT: f64 = 0.5;
const INITIAL_BIAS: f64 = -0.25;
const LR: f64 = 0.1;
const MOMENTUM: f64 = 0.9;

fn x_of(point: usize) -> f64 {
    point as f64 / POINTS as f64
}

fn y_of(point: usize) -> f64 {
    3. * x_of(point) + 1.
}

/// The points of each update in an epoch.
fn updates_of(size: usize) -> impl Iterator<Item = std::ops::Range<usize>> {
    (0..POINTS).step_by(size).map(move |first| first..POINTS.min(first + size))
}

/// The same training in plain arithmetic: least squares, by SGD with momentum.
struct Reference {
    /// The weight and the bias.
    parameters: [f64; 2],
    velocity: [f64; 2],
}

impl Reference {
    fn new() -> Self {
        Self { parameters: [INITIAL_WEIGHT, INITIAL_BIAS], velocity: [0.; 2] }
    }

    /// After `epochs` at the rate `LR`, with `size` points in each update.
    fn trained(epochs: usize, size: usize) -> Self {
        let mut reference = Self::new();
        for _ in 0..epochs {
            for points in updates_of(size) {
                reference.descend(reference.gradient(points), LR);
            }
        }
        reference
    }

    fn predict(&self, point: usize) -> f64 {
        let [weight, bias] = self.parameters;
        weight * x_of(point) + bias
    }

    fn error(&self, point: usize) -> f64 {
        self.predict(point) - y_of(point)
    }

    fn loss(&self, points: std::ops::Range<usize>) -> f64 {
        let count = points.len() as f64;
        points.map(|point| self.error(point).powi(2)).sum::<f64>() / count
    }

    fn gradient(&self, points: std::ops::Range<usize>) -> [f64; 2] {
        let count = points.len() as f64;
        let mut gradient = [0.; 2];
        for point in points {
            gradient[0] += 2. * self.error(point) * x_of(point) / count;
            gradient[1] += 2. * self.error(point) / count;
        }
        gradient
    }

    fn descend(&mut self, gradient: [f64; 2], lr: f64) {
        for index in 0..2 {
            self.velocity[index] = MOMENTUM * self.velocity[index] + gradient[index];
            self.parameters[index] -= lr * self.velocity[index];
        }
    }
}

/// Allows for the rounding of f32.
#[track_caller]
fn assert_close(actual: &[f64], expected: &[f64]) {
    let is_close = |(a, e): (&f64, &f64)| (a - e).abs() <= 2e-5 * e.abs().max(1.);
    assert!(
        actual.len() == expected.len() && actual.iter().zip(expected).all(is_close),
        "{actual:?} is not {expected:?}"
    );
}
