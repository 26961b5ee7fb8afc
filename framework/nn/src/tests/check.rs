//! The check of one op, on operands of random strides: its first and second derivatives against finite differences,
//! and its composed form and every instruction set against those.

use std::sync::LazyLock;

use candle_core::{DType, Device, Result, Tensor, Var};
use rand::Rng as _;

use super::{assert_close, in_bf16, values};
use crate::autograd::Grad;
use crate::runtime::parallel::{ThreadPool, with_threads};
use crate::runtime::{Isa, Rng, context};

static POOL: LazyLock<ThreadPool> = LazyLock::new(|| ThreadPool::new(2).unwrap());

/// An input, and which of a few views it is of its storage.
struct Operand {
    storage: Tensor,
    view: usize,
}

impl Operand {
    fn new(dims: &[usize], rng: &mut Rng) -> Self {
        let view = rng.random_range(0..4);
        let mut stored = dims.to_vec();
        match view {
            1 => stored.reverse(),
            2 => stored[0] += 1,
            3 => *stored.last_mut().unwrap() += 1,
            _ => {}
        }
        Self {
            storage: rng.randn(stored, &Device::Cpu).unwrap().to_dtype(DType::F64).unwrap(),
            view,
        }
    }

    fn view_of(&self, storage: &Tensor) -> Result<Tensor> {
        let without_first = |axis: usize| storage.narrow(axis, 1, storage.dims()[axis] - 1);
        match self.view {
            1 => storage.permute((0..storage.rank()).rev().collect::<Vec<_>>()),
            2 => without_first(0),
            3 => without_first(storage.rank() - 1),
            _ => Ok(storage.clone()),
        }
    }
}

/// `op` takes tensors of these `shapes`.
pub(crate) fn check(seed: u64, shapes: &[&[usize]], op: impl Fn(&[Tensor]) -> Result<Tensor>) {
    let mut rng = Rng::new(seed);
    let operands = shapes.iter().map(|dims| Operand::new(dims, &mut rng)).collect();
    Case { seed, operands, op: &op }.check(&mut rng).unwrap();
}

struct Case<'a> {
    seed: u64,
    operands: Vec<Operand>,
    op: &'a dyn Fn(&[Tensor]) -> Result<Tensor>,
}

/// The dimensions of a result, and its values followed by those of each input's gradient.
type Outcome = (Vec<usize>, Vec<Vec<f64>>);

fn noise(like: &Tensor, rng: &mut Rng) -> Result<Tensor> {
    rng.randn(like.shape(), &Device::Cpu)?.to_dtype(like.dtype())
}

fn variables(stored: &[Tensor]) -> Result<Vec<Tensor>> {
    stored.iter().map(|values| Ok(Var::from_tensor(values)?.into_inner())).collect()
}

impl Case<'_> {
    fn stored(&self, dtype: DType) -> Result<Vec<Tensor>> {
        self.operands.iter().map(|operand| operand.storage.to_dtype(dtype)).collect()
    }

    /// The result, and the same times fixed weights.
    fn forward(&self, stored: &[Tensor]) -> Result<[Tensor; 2]> {
        let views =
            self.operands.iter().zip(stored).map(|(operand, storage)| operand.view_of(storage));
        let inputs = views.collect::<Result<Vec<_>>>()?;
        let output = context::with_rng(Rng::new(self.seed), || (self.op)(&inputs))?;
        assert!(output.is_contiguous());
        let weighted = (&output * noise(&output, &mut Rng::new(1))?)?;
        Ok([output, weighted])
    }

    fn run(&self, dtype: DType) -> Result<Outcome> {
        let vars = variables(&self.stored(dtype)?)?;
        let [output, weighted] = self.forward(&vars)?;
        let loss = weighted.sum_all()?;
        let (ours, candles) = (crate::autograd::backward(&loss)?, loss.backward()?);
        let mut found = vec![values(&output)];
        for var in &vars {
            let [candles, ours] =
                [&candles, &ours].map(|store| values(store.get(var).expect("it has a gradient")));
            assert_close(
                "Tensor::backward",
                &candles,
                &ours,
                if dtype == DType::F64 { 1e-9 } else { 1e-4 },
            );
            found.push(ours);
        }
        Ok((output.dims().to_vec(), found))
    }

    /// Compares the `gradients` of `f` with its finite differences, along a random direction for each input.
    fn check_slopes(
        &self,
        what: &str,
        gradients: &[Vec<f64>],
        rng: &mut Rng,
        f: impl Fn(&[Tensor]) -> Result<Tensor>,
    ) -> Result<()> {
        let stored = self.stored(DType::F64)?;
        for (input, gradient) in gradients.iter().enumerate() {
            let direction = noise(&stored[input], rng)?;
            let at = |step: f64| {
                let mut moved = stored.clone();
                moved[input] = (&stored[input] + (&direction * step)?)?;
                f(&moved)?.sum_all()?.to_scalar::<f64>()
            };
            let claimed = gradient.iter().zip(values(&direction)).map(|(a, b)| a * b).sum();
            assert_close(
                &format!("{what} of input {input}"),
                &[claimed],
                &[(at(1e-7)? - at(-1e-7)?) / 2e-7],
                1e-5,
            );
        }
        Ok(())
    }

    /// The slope along fixed directions of a loss that is curved, so that the result's gradient has a history too.
    fn slope(&self, vars: &[Tensor], create_graph: bool) -> Result<Tensor> {
        let loss = (&self.forward(vars)?[1] * 0.1)?.sin()?;
        let gradients =
            Grad::of(&loss).create_graph(create_graph).wrt_all(&vars.iter().collect::<Vec<_>>())?;
        let along = |gradient: &Tensor| (gradient * noise(gradient, &mut Rng::new(2))?)?.sum_all();
        Tensor::stack(&gradients.iter().map(along).collect::<Result<Vec<_>>>()?, 0)
    }

    fn check(&self, rng: &mut Rng) -> Result<()> {
        let expected = with_threads(1, || {
            let expected = self.run(DType::F64)?;
            self.check_slopes("slope", &expected.1[1..], rng, |x| Ok(self.forward(x)?[1].clone()))?;
            let vars = variables(&self.stored(DType::F64)?)?;
            let second =
                Grad::of(&self.slope(&vars, true)?).wrt_all(&vars.iter().collect::<Vec<_>>())?;
            let second: Vec<_> = second.iter().map(values).collect();
            self.check_slopes("curvature", &second, rng, |x| self.slope(&variables(x)?, false))
                .map(|()| expected)
        })?;
        let compare = |what: &str, found: Outcome, tolerance| {
            assert_eq!(found.0, expected.0, "{what}");
            for (index, (found, expected)) in found.1.iter().zip(&expected.1).enumerate() {
                assert_close(&format!("{what}, result {index}"), found, expected, tolerance);
            }
        };
        compare("composed", context::composed(|| self.run(DType::F64))?, 1e-9);
        for (threads, isa) in (1 + self.seed as usize % 2..).zip(Isa::available().into_iter().rev())
        {
            let run = || context::with_isa(isa, || self.run(DType::F32));
            compare(&format!("{isa:?}"), POOL.enter(|| with_threads(threads, run))?, 1e-4);
        }
        Ok(())
    }
}

/// The gradients of `op` and then its result, for inputs and a gradient in `dtype` that bf16 can hold.
fn on_short_numbers(
    seed: u64,
    shapes: &[&[usize]],
    dtype: DType,
    op: impl Fn(&[Tensor]) -> Result<Tensor>,
) -> Result<Vec<Tensor>> {
    let mut rng = Rng::new(seed);
    let mut draw =
        |dims: &[usize]| rng.randn(dims, &Device::Cpu)?.to_dtype(DType::BF16)?.to_dtype(dtype);
    let vars = variables(&shapes.iter().map(|dims| draw(dims)).collect::<Result<Vec<_>>>()?)?;
    let output = context::with_rng(Rng::new(seed), || op(&vars))?;
    assert_eq!(output.dtype(), dtype);
    let mut results = Grad::of(&output)
        .weights(&draw(output.dims())?)
        .wrt_all(&vars.iter().collect::<Vec<_>>())?;
    results.push(output);
    Ok(results)
}

/// [`check`] for a single op. On bf16 that gives what it gives on the same numbers in f32, rounded once.
pub(crate) fn check_kernel(
    seed: u64,
    shapes: &[&[usize]],
    op: impl Fn(&[Tensor]) -> Result<Tensor>,
) {
    check(seed, shapes, &op);
    let run = |dtype| -> Result<Vec<Vec<f64>>> {
        let results = on_short_numbers(seed, shapes, dtype, &op)?;
        results.iter().map(|x| Ok(values(&x.to_dtype(DType::BF16)?))).collect()
    };
    for isa in Isa::available() {
        let [found, expected] =
            [DType::BF16, DType::F32].map(|dtype| context::with_isa(isa, || run(dtype)).unwrap());
        for (found, expected) in found.iter().flatten().zip(expected.iter().flatten()) {
            // Sums in another order may round to the neighbour.
            assert!(
                (found - expected).abs() <= expected.abs() / 128. + 1e-5,
                "{isa:?}: {found} for {expected}"
            );
        }
    }
}

/// Mixed precision rounds nothing but the operands of a single product. So on numbers that bf16 can hold, `op`
/// gives what it gives in f64.
pub(crate) fn check_mixed(
    seed: u64,
    shapes: &[&[usize]],
    op: impl Fn(&[Tensor]) -> Result<Tensor>,
) {
    let expected = on_short_numbers(seed, shapes, DType::F64, &op).unwrap();
    for (threads, isa) in (1 + seed as usize % 2..).zip(Isa::available().into_iter().rev()) {
        let run = || in_bf16(true, || on_short_numbers(seed, shapes, DType::F32, &op));
        let found = POOL.enter(|| with_threads(threads, || context::with_isa(isa, run))).unwrap();
        for (found, expected) in found.iter().zip(&expected) {
            assert_close(&format!("{isa:?}"), &values(found), &values(expected), 1e-4);
        }
    }
}
