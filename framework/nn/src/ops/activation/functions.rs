//! The functions of one element that users call.

use candle_core::{Result, Tensor};

use super::{Pointwise, apply};

/// max(x, 0), with a gradient of 0 at 0.
pub fn relu(x: &Tensor) -> Result<Tensor> {
    apply("relu", Pointwise::Relu, x)
}

/// x above zero, and `negative_slope` · x below.
pub fn leaky_relu(x: &Tensor, negative_slope: f64) -> Result<Tensor> {
    apply("leaky_relu", Pointwise::LeakyRelu(negative_slope), x)
}

/// x above zero, and `alpha` · (eˣ - 1) below.
pub fn elu(x: &Tensor, alpha: f64) -> Result<Tensor> {
    apply("elu", Pointwise::Elu { alpha, scale: 1. }, x)
}

/// `gamma` · [`elu`].
pub fn selu(x: &Tensor, alpha: f32, gamma: f32) -> Result<Tensor> {
    apply("selu", Pointwise::Elu { alpha: alpha.into(), scale: gamma.into() }, x)
}

/// GELU's tanh approximation, as `Tensor::gelu` is.
pub fn gelu(x: &Tensor) -> Result<Tensor> {
    apply("gelu", Pointwise::GeluTanh, x)
}

/// The exact GELU, PyTorch's default.
pub fn gelu_erf(x: &Tensor) -> Result<Tensor> {
    apply("gelu_erf", Pointwise::Gelu, x)
}

/// x · σ(x).
pub fn silu(x: &Tensor) -> Result<Tensor> {
    apply("silu", Pointwise::Silu, x)
}

/// 1 / (1 + e⁻ˣ).
pub fn sigmoid(x: &Tensor) -> Result<Tensor> {
    apply("sigmoid", Pointwise::Sigmoid, x)
}

/// (x + 3) / 6, clamped to 0..=1.
pub fn hard_sigmoid(x: &Tensor) -> Result<Tensor> {
    apply("hard_sigmoid", Pointwise::HardSigmoid, x)
}

/// The hyperbolic tangent.
pub fn tanh(x: &Tensor) -> Result<Tensor> {
    apply("tanh", Pointwise::Tanh, x)
}

/// x · tanh([`softplus`]).
pub fn mish(x: &Tensor) -> Result<Tensor> {
    apply("mish", Pointwise::Mish, x)
}

/// ln(1 + eˣ).
pub fn softplus(x: &Tensor) -> Result<Tensor> {
    apply("softplus", Pointwise::Softplus, x)
}

/// |x|, with a gradient of 0 at 0.
pub fn abs(x: &Tensor) -> Result<Tensor> {
    apply("abs", Pointwise::Abs, x)
}

/// eˣ.
pub fn exp(x: &Tensor) -> Result<Tensor> {
    apply("exp", Pointwise::Exp, x)
}

/// The natural logarithm.
pub fn log(x: &Tensor) -> Result<Tensor> {
    apply("log", Pointwise::Log, x)
}

/// The sine.
pub fn sin(x: &Tensor) -> Result<Tensor> {
    apply("sin", Pointwise::Sin, x)
}

/// The cosine.
pub fn cos(x: &Tensor) -> Result<Tensor> {
    apply("cos", Pointwise::Cos, x)
}

/// The error function.
pub fn erf(x: &Tensor) -> Result<Tensor> {
    apply("erf", Pointwise::Erf, x)
}

/// x².
pub fn sqr(x: &Tensor) -> Result<Tensor> {
    apply("sqr", Pointwise::SQUARE, x)
}

/// The square root.
pub fn sqrt(x: &Tensor) -> Result<Tensor> {
    apply("sqrt", Pointwise::Sqrt, x)
}

/// 1 / x.
pub fn recip(x: &Tensor) -> Result<Tensor> {
    apply("recip", Pointwise::Recip, x)
}

/// -x.
pub fn neg(x: &Tensor) -> Result<Tensor> {
    apply("neg", Pointwise::NEGATION, x)
}

/// x to the power of `exponent`.
pub fn powf(x: &Tensor, exponent: f64) -> Result<Tensor> {
    apply("powf", Pointwise::Power(exponent), x)
}

/// `mul` · x + `add`.
pub fn affine(x: &Tensor, mul: f64, add: f64) -> Result<Tensor> {
    apply("affine", Pointwise::Affine { factor: mul, term: add }, x)
}

/// x, but at least `min` and at most `max`. At either bound its slope is still 1.
pub fn clamp(x: &Tensor, min: f64, max: f64) -> Result<Tensor> {
    apply("clamp", Pointwise::Clamp { min, max }, x)
}
