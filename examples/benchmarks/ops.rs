//! Times each `Tensor` method beside its counterpart in `nn::ops`, forward and backward.
//!
//! It prints the method's time over ours, for tensors of several sizes. The profiler's advice rests on that.

use std::time::{Duration, Instant};

use candle_lightning::candle::{D, Var};
use candle_lightning::nn::{Rng, autograd, ops};
use candle_lightning::prelude::*;

type Call = fn(&Tensor, &Tensor) -> candle_core::Result<Tensor>;

/// Of (1, channels, side, side).
const SIZES: [[usize; 2]; 5] = [[4, 8], [16, 16], [16, 32], [16, 64], [128, 128]];

const PAIRS: &[(&str, Call, Call)] = &[
    ("add", |a, b| a + b, ops::add),
    ("sub", |a, b| a - b, ops::sub),
    ("mul", |a, b| a * b, ops::mul),
    ("div", |a, b| a / b, ops::div),
    (
        "add, a row",
        |a, b| a.broadcast_add(&b.narrow(1, 0, 1)?),
        |a, b| ops::add(a, &b.narrow(1, 0, 1)?),
    ),
    (
        "mul, a column",
        |a, b| a.broadcast_mul(&b.narrow(3, 0, 1)?),
        |a, b| ops::mul(a, &b.narrow(3, 0, 1)?),
    ),
    ("maximum", |a, b| a.maximum(b), ops::maximum),
    ("minimum", |a, b| a.minimum(b), ops::minimum),
    ("affine", |x, _| x.affine(2., 1.), |x, _| ops::affine(x, 2., 1.)),
    ("abs", |x, _| x.abs(), |x, _| ops::abs(x)),
    ("neg", |x, _| x.neg(), |x, _| ops::neg(x)),
    ("sqr", |x, _| x.sqr(), |x, _| ops::sqr(x)),
    ("sqrt", |x, _| x.sqrt(), |x, _| ops::sqrt(x)),
    ("recip", |x, _| x.recip(), |x, _| ops::recip(x)),
    ("powf", |x, _| x.powf(1.5), |x, _| ops::powf(x, 1.5)),
    ("exp", |x, _| x.exp(), |x, _| ops::exp(x)),
    ("log", |x, _| x.log(), |x, _| ops::log(x)),
    ("sin", |x, _| x.sin(), |x, _| ops::sin(x)),
    ("cos", |x, _| x.cos(), |x, _| ops::cos(x)),
    ("erf", |x, _| x.erf(), |x, _| ops::erf(x)),
    ("tanh", |x, _| x.tanh(), |x, _| ops::tanh(x)),
    ("relu", |x, _| x.relu(), |x, _| ops::relu(x)),
    ("elu", |x, _| (x - 1.)?.elu(1.), |x, _| ops::elu(&(x - 1.)?, 1.)),
    ("silu", |x, _| x.silu(), |x, _| ops::silu(x)),
    ("gelu", |x, _| x.gelu(), |x, _| ops::gelu(x)),
    ("gelu_erf", |x, _| x.gelu_erf(), |x, _| ops::gelu_erf(x)),
    ("sum", |x, _| x.sum(1), |x, _| ops::sum(x, 1)),
    ("sum, last axis", |x, _| x.sum(D::Minus1), |x, _| ops::sum(x, D::Minus1)),
    ("max", |x, _| x.max(1), |x, _| ops::max(x, 1)),
    ("max, last axis", |x, _| x.max(D::Minus1), |x, _| ops::max(x, D::Minus1)),
    ("matmul", |a, b| a.matmul(b), ops::matmul),
    ("avg_pool2d", |x, _| x.avg_pool2d(2), |x, _| ops::avg_pool2d(x, 2)),
    ("max_pool2d", |x, _| x.max_pool2d(2), |x, _| ops::max_pool2d(x, 2)),
    (
        "upsample_nearest2d",
        |x, _| x.upsample_nearest2d(2 * x.dim(2)?, 2 * x.dim(3)?),
        |x, _| ops::upsample_nearest2d(x, 2 * x.dim(2)?, 2 * x.dim(3)?),
    ),
];

/// The least time that each of two calls takes with its derivatives of this `order`. They take turns.
fn times(calls: [Call; 2], [a, b]: &[Var; 2], order: usize) -> Result<[Duration; 2]> {
    let (started, mut least) = (Instant::now(), [Duration::MAX; 2]);
    while started.elapsed() < Duration::from_millis(60) {
        for (call, least) in calls.iter().zip(&mut least) {
            let start = Instant::now();
            let mut y = call(a, b)?;
            if order == 2 {
                [y] = autograd::Grad::of(&ops::sqr(&y)?).create_graph(true).wrt([a])?;
            }
            autograd::backward(&ops::sum_all(&y)?)?;
            *least = start.elapsed().min(*least);
        }
    }
    Ok(least)
}

fn main() -> Result<()> {
    nn::tune_process();
    let mut rng = Rng::new(0);
    let mut inputs = Vec::new();
    for [channels, side] in SIZES {
        let mut draw =
            || Var::from_tensor(&(rng.rand((1, channels, side, side), &Device::Cpu)? + 0.5)?);
        inputs.push([draw()?, draw()?]);
    }
    let sizes: Vec<_> = inputs.iter().map(|[a, _]| a.elem_count().to_string()).collect();
    println!("| Elements | {} | Second derivative |", sizes.join(" | "));
    println!("|---|{}", "---:|".repeat(sizes.len() + 1));
    for &(name, method, ours) in PAIRS {
        print!("| {name} |");
        for (pair, order) in inputs.iter().map(|pair| (pair, 1)).chain([(&inputs[3], 2)]) {
            let [theirs, ours] = times([method, ours], pair, order)?;
            print!(" {:.2} |", theirs.div_duration_f64(ours));
        }
        println!();
    }
    Ok(())
}
