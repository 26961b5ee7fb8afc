//! The inputs on which Candle's own passes go wrong, through the Trainer. Expected values are PyTorch's.

use std::sync::{Arc, Mutex, OnceLock};

use candle_lightning::TrainerBuilder;
use candle_lightning::candle::{self, CpuStorage, CustomOp1, Layout, Shape, Var};
use candle_lightning::nn::{autograd, context, ops, parallel};
use candle_lightning::prelude::*;
use candle_lightning::trainer::Accelerator;
use serde::{Deserialize, Serialize};

use crate::support::*;

type Function = dyn Fn(&Tensor, &Var) -> candle::Result<Tensor> + Send + Sync;

/// A function of one tensor and one buffer, and the point at which to differentiate its sum.
#[derive(Clone, Serialize, Deserialize)]
struct Case {
    point: Vec<f32>,
    dims: Vec<usize>,
    #[serde(skip)]
    function: Option<Arc<Function>>,
}

/// Its parameter starts at zero and is added to the point, so one update leaves minus the gradient.
struct Shifted {
    shift: Tensor,
    buffer: Var,
    case: Case,
}

impl LightningModule for Shifted {
    type Config = Case;
    type Batch = Tensor;

    fn new(case: &Case, vb: VarBuilder) -> Result<Self> {
        let buffer = nn::buffer(&vb, &case.dims[..], "buffer", nn::Init::Const(3.))?;
        Ok(Self { shift: vb.get(case.point.len(), "shift")?, buffer, case: case.clone() })
    }

    fn training_step(&self, _: &Tensor, _: &mut Step) -> Result<Tensor> {
        let x = (&self.shift + Tensor::new(&self.case.point[..], CPU)?)?
            .reshape(&self.case.dims[..])?;
        let output = self.case.function.as_ref().unwrap()(&x, &self.buffer)?;
        Ok(output.to_dtype(DType::F32)?.sum_all()?)
    }

    fn configure_optimizers(_: &Case) -> Optimizers {
        Sgd::new(1.).into()
    }
}

fn at(
    point: &[f32],
    dims: &[usize],
    function: impl Fn(&Tensor) -> candle::Result<Tensor> + Send + Sync + 'static,
) -> Case {
    with_buffer(point, dims, move |x, _| function(x))
}

fn with_buffer(
    point: &[f32],
    dims: &[usize],
    function: impl Fn(&Tensor, &Var) -> candle::Result<Tensor> + Send + Sync + 'static,
) -> Case {
    Case { point: point.to_vec(), dims: dims.to_vec(), function: Some(Arc::new(function)) }
}

impl Case {
    fn gradient(&self, builder: TrainerBuilder) -> Result<Vec<f64>> {
        let fitted = builder.max_steps(1).build()?.fit::<Shifted>(self, &numbers(0..2, 1))?;
        Ok(values(&fitted.model.shift.neg()?))
    }

    #[track_caller]
    fn has_gradient(&self, expected: &[f64]) {
        let found = Notes::default();
        on_every_strategy(2, |strategy| found.push(self.gradient(strategy(quiet()))));
        found.push(self.gradient(quiet().accelerator(Accelerator::Generic)));
        for gradient in found.take() {
            assert_close("gradient", &gradient.unwrap(), expected, 1e-6);
        }
    }

    #[track_caller]
    fn is_refused(&self, parts: &[&str]) {
        assert_fails(self.gradient(quiet()), parts);
    }

    /// Refused with these `parts` and the way to opt out, which works.
    #[track_caller]
    fn is_refused_unless_asked(&self, parts: &[&str]) {
        self.is_refused(&[parts, &["trainer.check_forward=false"]].concat());
        self.gradient(quiet().check_forward(false)).unwrap();
    }
}

fn tensor(values: &[f32], dims: &[usize]) -> Tensor {
    Tensor::from_slice(values, dims, CPU).unwrap()
}

fn ones(dims: &[usize]) -> Tensor {
    Tensor::ones(dims, DType::F32, CPU).unwrap()
}

fn ids(values: &[u32], dims: &[usize]) -> Tensor {
    Tensor::from_slice(values, dims, CPU).unwrap()
}

const COUNTING: [f32; 8] = [1., 2., 3., 4., 5., 6., 7., 8.];

#[test]
fn convolutions() {
    let pair = || tensor(&[1., 2.], &[2, 1, 1]);
    let first_channel =
        |x: &Tensor, filters: &Tensor| x.conv1d(filters, 0, 1, 1, 1)?.narrow(1, 0, 1);
    at(&[1., 2.], &[2, 1, 1], move |w| first_channel(&pair(), w)).has_gradient(&[3., 0.]);
    at(&[1., 2.], &[2, 1, 1], move |x| first_channel(x, &pair())).has_gradient(&[1., 1.]);

    // The stride leaves unequal remainders. Each pixel counts the windows that cover it.
    let covers =
        [1., 2., 1., 2., 1., 1.].map(|row| [1., 2., 1., 2., 1., 2., 1.].map(|col| row * col));
    at(&[0.; 42], &[1, 1, 6, 7], |x| x.conv2d(&ones(&[1, 1, 3, 3]), 1, 2, 1, 1))
        .has_gradient(covers.as_flattened());
    at(&[1., 2.], &[1, 1, 2], |x| {
        x.conv_transpose1d(&tensor(&[1., 3.], &[1, 1, 2]), 0, 0, 1, 1, 1)
    })
    .has_gradient(&[4., 4.]);
    at(&[1.; 4], &[1, 1, 2, 2], |x| x.conv_transpose2d(&ones(&[1, 1, 2, 2]), 0, 1, 1, 2))
        .has_gradient(&[4.; 4]);
}

#[test]
fn pooling() {
    let square = [1, 1, 2, 2];
    at(&[1., 2., 3., 4.], &square, |x| x.max_pool2d(2)).has_gradient(&[0., 0., 0., 1.]);
    at(&[1.; 4], &square, |x| x.max_pool2d(2)).has_gradient(&[1., 0., 0., 0.]);
    at(&[0., 1., 5., 0., 0., 0., 0., 0., 0., 0.], &[1, 1, 2, 5], |x| x.max_pool2d(2))
        .has_gradient(&[0., 1., 1., 0., 0., 0., 0., 0., 0., 0.]);
    at(&[1.; 9], &[1, 1, 3, 3], |x| x.avg_pool2d(2))
        .has_gradient(&[0.25, 0.25, 0., 0.25, 0.25, 0., 0., 0., 0.]);
    let row = [0., 1., 5., 2., 3.];
    at(&row, &[1, 1, 1, 5], |x| x.max_pool2d_with_stride((1, 3), (1, 2)))
        .has_gradient(&[0., 0., 2., 0., 0.]);
    at(&row, &[1, 1, 1, 5], |x| x.avg_pool2d_with_stride((1, 3), (1, 2))? * 3.)
        .has_gradient(&[1., 1., 2., 1., 1.]);
}

#[test]
fn upsampling() {
    at(&[1.], &[1, 1, 1, 1], |x| x.upsample_nearest2d(2, 2)?.sum_all()? + x.sum_all()?)
        .has_gradient(&[5.]);
    at(&[1.], &[1, 1, 1], |x| x.sum_all()? + x.upsample_nearest1d(4)?.sum_all()?)
        .has_gradient(&[5.]);
    at(&[1., 2.], &[1, 1, 1, 2], |x| x.upsample_nearest2d(2, 3)).has_gradient(&[4., 2.]);
    at(&[1., 2.], &[1, 1, 1, 2], |x| x.upsample_bilinear2d(1, 4, false)?.narrow(3, 1, 1))
        .has_gradient(&[0.75, 0.25]);
    at(&[1., 2., 4.], &[1, 1, 1, 3], |x| x.upsample_bilinear2d_with_scale(1., 1.5, false))
        .is_refused(&["upsample_bilinear2d_with_scale", "call upsample_bilinear2d"]);
}

#[test]
fn indexing() {
    let three = [1., 2., 3.];
    at(&three, &[3], |x| x.scatter(&ids(&[1], &[1]), &ones(&[1]), 0)).has_gradient(&[1., 0., 1.]);
    at(&three, &[3], |x| x.scatter_add(&ids(&[1, 1, 0], &[3]), &ones(&[3]), 0))
        .has_gradient(&[1.; 3]);
    at(&[1.], &[1], |x| ones(&[3]).scatter_add(&ids(&[2], &[1]), x, 0)).has_gradient(&[1.]);
    at(&[1.; 4], &[2, 2], |x| x.gather(&ids(&[1], &[1, 1]), 1)).has_gradient(&[0., 1., 0., 0.]);
    at(&[1.; 4], &[4], |x| x.unfold(0, 2, 1)).has_gradient(&[1., 2., 2., 1.]);
    at(&[1.; 4], &[2, 2], |x| x.unfold(0, 2, 2)?.narrow(2, 0, 1)).has_gradient(&[1., 1., 0., 0.]);
}

#[test]
fn kinks_and_ties() {
    at(&[2., 2., 1.], &[3], |x| x.max(0)).has_gradient(&[1., 0., 0.]);
    at(&[1., 1., 2.], &[3], |x| x.min(0)).has_gradient(&[1., 0., 0.]);
    at(&[0., 1.], &[2], |x| x.maximum(&x.zeros_like()?)).has_gradient(&[0.5, 1.]);
    for function in [Tensor::relu, Tensor::abs, Tensor::norm, Tensor::ceil, Tensor::sign] {
        at(&[0.], &[1], function).has_gradient(&[0.]);
    }
    at(&[0.], &[1], |x| x.powf(0.)).has_gradient(&[0.]);
    at(&[0.], &[1], |x| x.elu(0.5)).has_gradient(&[0.5]);
    at(&[-1.], &[1], |x| x.relu()?.sqrt()).has_gradient(&[0.]);
    at(&[-1.], &[1], |x| ops::relu(x)?.sqrt()).has_gradient(&[0.]);
}

#[test]
fn half_precision() {
    at(&[41.], &[1], |x| x.to_dtype(DType::F16)?.gelu()).has_gradient(&[1.]);
    for dtype in [DType::F16, DType::BF16] {
        at(&[0.], &[1], move |bias| bias.to_dtype(dtype)?.broadcast_as((4096, 1)))
            .has_gradient(&[4096.]);
    }
}

#[test]
fn products_of_any_layout() {
    at(&[1., 0.], &[2, 1], |w| tensor(&COUNTING, &[2, 2, 2]).matmul(&w.broadcast_left(2)?))
        .has_gradient(&[16., 20.]);
    at(&COUNTING, &[2, 2, 2], |q| q.matmul(&tensor(&COUNTING, &[2, 2, 2]).t()?))
        .has_gradient(&[4., 6., 4., 6., 12., 14., 12., 14.]);
    at(&COUNTING, &[2, 2, 2], |x| x.t()?.matmul(&ones(&[2, 2, 1]))).has_gradient(&[1.; 8]);
}

#[test]
fn a_loss_that_is_scaled_by_zero_has_a_gradient_of_zero() {
    at(&[2.], &[1], |x| x.sqr()? * 0.).has_gradient(&[0.]);
}

#[test]
fn a_custom_op_may_give_no_gradient() {
    struct Opaque;
    impl CustomOp1 for Opaque {
        fn name(&self) -> &'static str {
            "opaque"
        }

        fn cpu_fwd(
            &self,
            storage: &CpuStorage,
            layout: &Layout,
        ) -> candle::Result<(CpuStorage, Shape)> {
            Ok((storage.clone(), layout.shape().clone()))
        }

        fn bwd(&self, _: &Tensor, _: &Tensor, _: &Tensor) -> candle::Result<Option<Tensor>> {
            Ok(None)
        }
    }
    at(&[2.], &[1], |x| x.sqr()?.apply_op1(Opaque)? + x).has_gradient(&[1.]);
}

#[test]
fn no_grad_stops_tensor_methods() {
    at(&[2.], &[1], |x| context::no_grad(|| x.sqr())? * x).has_gradient(&[4.]);
    at(&[2.], &[1], |x| context::no_grad(|| context::enable_grad(|| x.sqr()))? * x)
        .has_gradient(&[12.]);
    at(&[2.], &[1], |x| {
        let terms = parallel::map(0..16, |task| match task % 2 {
            0 => context::no_grad(|| (0..50).try_fold(x.clone(), |y, _| y + 0.)),
            _ => (0..50).try_fold(x.clone(), |y, _| y + 0.),
        });
        Tensor::cat(&terms.into_iter().collect::<candle::Result<Vec<_>>>()?, 0)
    })
    .has_gradient(&[8.]);
}

#[test]
fn what_an_earlier_step_made_under_no_grad_stays_constant() -> Result<()> {
    let kept = OnceLock::new();
    let script = script().train(move |weight, _, _| {
        let target = kept.get_or_init(|| context::no_grad(|| weight + 2.).unwrap());
        Ok((weight * target)?)
    });
    assert_eq!(script.fit(quiet(), &numbers(0..3, 1))?.model.weight(), -6.);
    Ok(())
}

#[test]
fn enable_grad_gives_input_gradients_in_evaluation() -> Result<()> {
    let script = script().evaluate(|weight, batch, step| {
        let x = autograd::requires_grad(batch)?;
        let output = || ops::relu(&x)?.sqr()?.broadcast_mul(weight);
        assert_fails(autograd::grad(&output()?, [&x]).map_err(Error::from), &["enable_grad"]);
        let [slope] = autograd::grad(&context::enable_grad(output)?, [&x])?;
        step.log("slope", slope).map(drop)
    });
    let fitted = script.fit(quiet(), &(numbers([2], 1), numbers([5], 1)))?;
    assert_eq!(fitted.report.metrics["slope"], -20.);
    Ok(())
}

#[test]
fn tasks_of_a_step_drop_the_same_elements_on_any_number_of_threads() -> Result<()> {
    let masks = |threads| -> Result<Vec<Vec<f64>>> {
        let seen = Arc::new(Mutex::new(Vec::new()));
        let own = seen.clone();
        let script = script().train(move |weight, batch, _| {
            for _ in 0..2 {
                let mask = |_| values(&ops::dropout(&ones(&[4096]), 0.5).unwrap());
                own.lock().unwrap().extend(parallel::map(0..8, mask));
            }
            mean_gradient(weight, batch)
        });
        script.fit(quiet().threads(threads), &numbers(0..2, 1))?;
        Ok(std::mem::take(&mut *seen.lock().unwrap()))
    };
    let mut alone = masks(1)?;
    assert_eq!(alone, masks(3)?);
    alone.sort_by(|a, b| a.partial_cmp(b).unwrap());
    alone.dedup();
    assert_eq!(alone.len(), 32);
    Ok(())
}

#[test]
fn wrong_layouts_are_refused() {
    let cube = [2, 2, 2];
    at(&COUNTING, &cube, |x| x.t()?.matmul(&ones(&[2, 1]).broadcast_left(2)?))
        .is_refused_unless_asked(&["Tensor::matmul of [2, 2, 2] and [2, 2, 1]", "nn::ops::matmul"]);
    at(&COUNTING, &cube, |x| x.conv_transpose1d(&ones(&[2, 1, 1]), 0, 0, 1, 1, 1))
        .is_refused_unless_asked(&["Tensor::conv_transpose1d", "nn::ConvTranspose1d"]);
    at(&COUNTING, &cube, |w| ones(&[1, 2, 2]).conv1d(&w.t()?, 0, 1, 1, 1))
        .is_refused_unless_asked(&["Tensor::conv1d", "nn::Conv1d"]);
    at(&COUNTING, &cube, |x| x.gather(&ids(&[0, 1], &[2, 1, 1]), 2))
        .is_refused_unless_asked(&["Tensor::gather", "narrow"]);
    at(&[0.; 256], &[256, 1], |table| table.embedding(&Tensor::new(&[255u8], CPU)?))
        .is_refused_unless_asked(&["Tensor::index_select", "u8 index 255"]);
    at(&[1.; 4], &[1, 1, 2, 2], |x| x.t()?.upsample_bilinear2d(2, 2, true))
        .is_refused_unless_asked(&["Tensor::upsample_bilinear2d", "nn::ops::upsample_bilinear2d"]);
}

#[test]
fn wrong_values_are_refused() {
    let with_nan = |x: &Tensor| x + tensor(&[0., f32::NAN], &[2]);
    at(&[1., 1.], &[2], move |x| with_nan(x)?.relu())
        .is_refused_unless_asked(&["Tensor::relu", "NaN"]);
    at(&[1., 1.], &[2], move |x| with_nan(x)?.max(0))
        .is_refused_unless_asked(&["Tensor::max", "NaN"]);
    at(&[1.; 4096], &[4096], |x| x.to_dtype(DType::BF16)?.sum_all()).is_refused_unless_asked(&[
        "Tensor::sum of [4096]",
        "BF16",
        "nn::ops::sum",
    ]);
    at(&[0.1, 0.1], &[2], |x| x.broadcast_left(1_000_000)?.sum(0))
        .is_refused_unless_asked(&["Tensor::sum", "F32"]);
    at(&[-2.], &[1], |x| x.pow(&tensor(&[2.], &[1]))).is_refused(&["Tensor::pow", "powf"]);
}

#[test]
fn state_that_a_step_reads_and_sets_needs_a_snapshot() {
    type Product = fn(&Tensor, &Tensor) -> candle::Result<Tensor>;
    for product in [Tensor::mul as Product, ops::matmul] {
        let carrying = |read: fn(&Var) -> candle::Result<Tensor>| {
            with_buffer(&[2.], &[1, 1], move |x, state| {
                let y = product(x, &read(state)?)?;
                state.set(&y)?;
                Ok(y)
            })
        };
        assert_eq!(carrying(nn::snapshot).gradient(quiet()).unwrap(), [3.]);
        carrying(|state| Ok(state.detach()))
            .is_refused_unless_asked(&["changed in place", "nn::snapshot"]);
    }
}

#[test]
fn a_penalty_from_candles_own_backward_pass_is_refused() {
    let slopes = |weight: &Tensor| -> candle::Result<(nn::Linear, Tensor)> {
        let layer = nn::Linear::new(weight.clone(), None);
        let x = Var::ones((1, 1), DType::F32, CPU)?;
        let slopes = layer.forward(&x)?.backward()?.remove(&x).unwrap();
        Ok((layer, slopes))
    };
    at(&[2.], &[1, 1], move |weight| slopes(weight)?.1.sqr()? + weight)
        .is_refused(&["Tensor::backward", "create_graph(true)"]);
    // An adversarial example takes the gradient as data.
    at(&[2.], &[1, 1], move |weight| {
        let (layer, slopes) = slopes(weight)?;
        layer.forward(&(slopes.sign()? * 5.)?)
    })
    .has_gradient(&[5.]);
}

#[test]
fn a_chain_of_a_million_ops_trains_from_an_ordinary_thread() {
    let chain = at(&[1.], &[1], |x| (0..1_000_000).try_fold(x.clone(), |sum, _| sum + x));
    let train = std::thread::spawn(move || chain.gradient(quiet()));
    assert_eq!(train.join().unwrap().unwrap(), [1_000_001.]);
}
