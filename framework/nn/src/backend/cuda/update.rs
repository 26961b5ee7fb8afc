//! Sums, norms and optimizers, each for many contiguous f32 tensors of one device in a launch.

use candle_core::{DType, Device, Result, Tensor};

use super::gpu::{self, empty};
use super::launch::{Argument, Arguments, Struct};
use super::readings::Reading;
use super::source;
use super::work::{Grid, Source};
use crate::backend::cpu::update::{AdamRule, RmsPropRule, SgdRule};
use crate::runtime::Half;

static KERNELS: Source = source!("update");

const THREADS: usize = 256;
const BLOCK_ELEMENTS: usize = 2048;
const MAX_PARTS: usize = 48;
const PART_BYTES: usize = 80;

/// The kernels' `Part`. Its first tensor is present.
struct Part<'a> {
    tensors: [Option<&'a Tensor>; 5],
    numbers: [f64; 8],
}

impl<'a> Part<'a> {
    fn new(tensors: &[Option<&'a Tensor>], numbers: &[f64]) -> Self {
        Self {
            tensors: std::array::from_fn(|index| tensors.get(index).copied().flatten()),
            numbers: std::array::from_fn(|index| numbers.get(index).copied().unwrap_or(0.)),
        }
    }

    fn first(&self) -> &Tensor {
        self.tensors[0].expect("a part has a tensor")
    }

    fn blocks(&self) -> usize {
        self.first().elem_count().div_ceil(BLOCK_ELEMENTS)
    }
}

/// The kernels' `Parts`.
struct Parts<'a>(&'a [Part<'a>]);

impl Parts<'_> {
    fn blocks(&self) -> usize {
        self.0.iter().map(Part::blocks).sum()
    }

    fn launch(&self, kernel: &'static str, rest: Arguments) -> Result<()> {
        let arguments = [&[self as &dyn Argument], rest].concat();
        let grid = Grid::new(self.blocks(), [THREADS, 1]);
        KERNELS.launch(kernel, self.0[0].first(), grid, &arguments)
    }
}

impl Argument for Parts<'_> {
    fn write(&self, bytes: &mut Vec<u8>) {
        let end = bytes.len() + MAX_PARTS * PART_BYTES;
        let mut first_block = 0;
        for part in self.0 {
            let len = part.first().elem_count();
            Struct(&[&&part.tensors[..], &len, &first_block, &&part.numbers[..]]).write(bytes);
            first_block += part.blocks();
        }
        bytes.resize(end, 0);
        (self.0.len() as i64).write(bytes);
    }
}

fn launch_all(kernel: &'static str, parts: &[Part], rest: Arguments) -> Result<()> {
    parts.chunks(MAX_PARTS).try_for_each(|parts| Parts(parts).launch(kernel, rest))
}

/// `sum = kept · sum + share · term`, in place. If nothing is kept, the sum need not hold numbers.
pub struct Blend {
    /// It is written to.
    pub sum: Tensor,
    /// Its factor.
    pub kept: f64,
    /// With as many elements.
    pub term: Option<Tensor>,
    /// Its factor.
    pub share: f64,
}

impl Blend {
    /// Overwrites `to` with `from`.
    pub fn copy(from: &Tensor, to: &Tensor) -> Self {
        Self { sum: to.clone(), kept: 0., term: Some(from.clone()), share: 1. }
    }

    /// Multiplies `sum` by `factor`, or with 0 clears it.
    pub fn scale(sum: &Tensor, factor: f64) -> Self {
        Self { sum: sum.clone(), kept: factor, term: None, share: 0. }
    }

    /// Adds `term` to `sum`.
    pub fn add(term: &Tensor, sum: &Tensor) -> Self {
        Self { kept: 1., ..Self::copy(term, sum) }
    }

    fn part(&self) -> Part<'_> {
        Part::new(&[Some(&self.sum), self.term.as_ref()], &[self.kept, self.share])
    }
}

/// Makes all the `blends`, which are on one device.
pub(crate) fn blend_all(blends: &[Blend]) -> Result<()> {
    let parts: Vec<_> = blends.iter().map(Blend::part).collect();
    launch_all("combine", &parts, &[&None::<&Tensor>])
}

/// The Euclidean norm of a gradient. While it is not finite, optimizers leave everything as it is.
#[derive(Clone, Debug)]
pub struct Norm {
    pub(crate) on_device: Tensor,
    /// The same, for the host.
    pub reading: Reading,
}

/// [`blend_all`], which also finds the norm of all the sums. It is NaN if an `earlier` one was not finite.
pub(crate) fn blend_and_measure(
    blends: &[Blend],
    earlier: Option<&Norm>,
    device: &Device,
) -> Result<Norm> {
    let parts: Vec<_> = blends.iter().map(Blend::part).collect();
    let blocks = Parts(&parts).blocks();
    let squares = empty(blocks, DType::F64, device)?;
    let mut done = 0;
    for parts in parts.chunks(MAX_PARTS).map(Parts) {
        parts.launch("combine", &[&squares.narrow(0, done, parts.blocks())?])?;
        done += parts.blocks();
    }
    let on_device = empty((), DType::F32, device)?;
    let earlier = earlier.map(|norm| gpu::bring(&norm.on_device, device)).transpose()?;
    let earlier = earlier.as_ref();
    let [reading] = Reading::written_by(device, |slots| {
        let grid = Grid::new(1, [1024, 1]);
        let arguments: Arguments = &[&squares, &blocks, &earlier, &on_device, &slots.values];
        KERNELS.launch("finish_norm", &on_device, grid, arguments)
    })?;
    Ok(Norm { on_device, reading })
}

/// Scales the `gradients` down to a `norm` of `limit`, or else clamps their elements to it.
pub(crate) fn clip(gradients: &[Tensor], norm: &Norm, limit: f64, is_by_value: bool) -> Result<()> {
    let Some(first) = gradients.first() else { return Ok(()) };
    let norm = gpu::bring(&norm.on_device, first.device())?;
    let parts: Vec<_> =
        gradients.iter().map(|gradient| Part::new(&[Some(gradient)], &[])).collect();
    launch_all("clip", &parts, &[&norm, &limit, &is_by_value])
}

/// On the stream of exchanges, writes the sum of the `rows` of a matrix, in their order, to `sum`.
#[cfg(feature = "cuda")]
pub(super) fn add_rows(rows: &Tensor, sum: &Tensor) -> Result<()> {
    let len = sum.elem_count();
    let arguments: Arguments = &[rows, sum, &(rows.elem_count() / len), &len];
    let stream = super::work::Stream::Exchanges;
    KERNELS.launch_on(stream, "add_rows", sum, Grid::of_cells(sum, 1, len), arguments)
}

/// How a vector is cut into rows.
pub(crate) struct Columns {
    pub width: usize,
    /// That of its first element.
    pub first: usize,
}

/// Copies between the rows of a `table` that begin at these i64 `starts`, and the `values` that have them side by side.
pub(crate) fn copy_rows(
    table: &Tensor,
    starts: &Tensor,
    columns: Columns,
    values: &Tensor,
    is_to_table: bool,
) -> Result<()> {
    let len = values.elem_count();
    let arguments: Arguments =
        &[table, starts, &columns.width, &columns.first, values, &len, &is_to_table];
    KERNELS.launch("copy_rows", values, Grid::of_threads(len), arguments)
}

/// The gradient of `scale · loss` with respect to an f32 `loss`, or NaN if that is not finite.
pub(crate) fn seed(loss: &Tensor, scale: f64) -> Result<Tensor> {
    let gradient = gpu::empty_like(loss)?;
    KERNELS.launch("seed", loss, Grid::new(1, [1, 1]), &[loss, &gradient, &scale])?;
    Ok(gradient)
}

/// An optimizer's step that has a kernel.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs, reason = "the rules have theirs")]
pub enum FusedRule {
    /// The state is any velocity.
    Sgd(SgdRule),
    /// The state is the two moments.
    Adam { rule: AdamRule, lr: f64 },
    /// The state is the mean square, then the mean if it is centred, then any velocity.
    RmsProp { rule: RmsPropRule, is_centred: bool },
}

/// A parameter, or a shard of one, that is updated in place.
pub struct Trained {
    /// How.
    pub rule: FusedRule,
    /// Its values.
    pub weights: Tensor,
    /// Their gradient.
    pub gradient: Tensor,
    /// What the rule keeps.
    pub state: Vec<Tensor>,
}

impl Trained {
    fn kernel(&self) -> &'static str {
        match self.rule {
            FusedRule::Sgd(_) => "sgd",
            FusedRule::Adam { .. } => "adam",
            FusedRule::RmsProp { .. } => "rms_prop",
        }
    }

    fn part(&self) -> Part<'_> {
        let mut tensors = vec![Some(&self.weights), Some(&self.gradient)];
        tensors.extend(self.state.iter().map(Some));
        match self.rule {
            FusedRule::Sgd(SgdRule { lr, weight_decay, momentum, dampening, nesterov }) => {
                Part::new(&tensors, &[lr, weight_decay, momentum, 1. - dampening, nesterov.into()])
            }
            FusedRule::Adam { rule, lr } => {
                let (first_kept, second_kept) = rule.betas;
                let (first_correction, second_correction) = rule.corrections;
                let numbers = [
                    lr,
                    1. - first_kept,
                    second_kept,
                    1. - second_kept,
                    second_correction.sqrt() / first_correction,
                    rule.eps * second_correction.sqrt(),
                    rule.coupled_decay,
                    rule.decoupled_decay,
                ];
                Part::new(&tensors, &numbers)
            }
            FusedRule::RmsProp { rule, is_centred } => {
                const MEAN: usize = 3;
                if !is_centred {
                    tensors.insert(MEAN, None);
                }
                let RmsPropRule { lr, weight_decay, alpha, eps, momentum } = rule;
                Part::new(&tensors, &[lr, weight_decay, alpha, 1. - alpha, eps, momentum])
            }
        }
    }
}

/// Updates all of `trained`, which are on one device, unless the gradient's `norm` is not finite. The
/// weights are rounded to any `format`.
pub fn optimize(trained: &[Trained], norm: Option<&Norm>, format: Option<Half>) -> Result<()> {
    let Some(first) = trained.first() else { return Ok(()) };
    let norm = norm.map(|norm| gpu::bring(&norm.on_device, first.weights.device())).transpose()?;
    // In the order of the kernels' `WeightFormat`.
    let format: usize = match format {
        None => 0,
        Some(Half::F16) => 1,
        Some(Half::Bf16) => 2,
    };
    for alike in trained.chunk_by(|one, next| one.kernel() == next.kernel()) {
        let parts: Vec<_> = alike.iter().map(Trained::part).collect();
        launch_all(alike[0].kernel(), &parts, &[&norm.as_ref(), &format])?;
    }
    Ok(())
}
