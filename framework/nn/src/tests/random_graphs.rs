//! Random graphs of Candle's ops and ours, with shared inputs, strides, broadcasts and frozen parts:
//! their first and second derivatives against finite differences.

use std::cell::RefCell;

use candle_core::{DType, Device, Module, ModuleT, Result, Tensor};
use proptest::prelude::*;
use rand::Rng as _;

use super::{assert_close, cases, values};
use crate::Rng;
use crate::autograd::{Function, Grad};
use crate::*;

const CPU: &Device = &Device::Cpu;
/// How many random ops surround the one that a graph is for.
const OTHER_OPS: usize = 4;

/// Builds a graph. The same seed makes the same choices, whatever the leaves hold.
struct Builder<'a> {
    rng: Rng,
    pool: Vec<Tensor>,
    /// What was computed without gradients at the unmoved leaves, which finite differences hold fixed.
    constants: &'a RefCell<Vec<Tensor>>,
    constants_used: usize,
}

impl Builder<'_> {
    fn below(&mut self, bound: usize) -> usize {
        self.rng.random_range(0..bound)
    }

    fn size(&mut self) -> usize {
        1 + self.below(3)
    }

    fn dims(&mut self) -> Vec<usize> {
        (0..self.size()).map(|_| self.size()).collect()
    }

    fn noise(&mut self, dims: &[usize]) -> Result<Tensor> {
        self.rng.randn(dims, CPU)?.to_dtype(DType::F64)
    }

    /// A contiguous tensor of the elements of an earlier one, often the latest.
    fn dense(&mut self, dims: &[usize]) -> Result<Tensor> {
        let choice = self.below(2 * self.pool.len()).min(self.pool.len() - 1);
        let flat = self.pool[choice].flatten_all()?;
        let len: usize = dims.iter().product();
        let repeated = flat.repeat((len + 1).div_ceil(flat.elem_count()))?;
        // The noise keeps repeated elements from tying.
        let dense = repeated.narrow(0, self.below(2), len)?.reshape(dims)?;
        dense + (self.noise(dims)? * 0.3)?
    }

    /// [`Self::dense`] in any layout.
    fn any(&mut self, dims: &[usize]) -> Result<Tensor> {
        let axis = self.below(dims.len());
        let mut stored = dims.to_vec();
        match self.below(4) {
            0 => {
                stored.reverse();
                self.dense(&stored)?.permute((0..dims.len()).rev().collect::<Vec<_>>())
            }
            1 => {
                stored[axis] += 2;
                self.dense(&stored)?.narrow(axis, 1, dims[axis])
            }
            2 => {
                stored[axis] = 1;
                self.dense(&stored)?.broadcast_as(dims)
            }
            _ => self.dense(dims),
        }
    }

    fn x(&mut self) -> Result<Tensor> {
        let dims = self.dims();
        self.any(&dims)
    }

    fn positive(&mut self) -> Result<Tensor> {
        self.x()?.sqr()? + 0.5
    }

    fn pair(&mut self, op: fn(&Tensor, &Tensor) -> Result<Tensor>) -> Result<Tensor> {
        let a = self.x()?;
        let b = if self.below(5) == 0 { a.clone() } else { self.any(a.dims())? };
        op(&a, &b)
    }

    fn along(&mut self, op: fn(&Tensor, usize) -> Result<Tensor>) -> Result<Tensor> {
        let x = self.x()?;
        op(&x, self.below(x.rank()))
    }

    fn image(&mut self) -> Result<Tensor> {
        let dims = [self.size(), 2, 2 + self.size(), 3 + self.size()];
        self.any(&dims)
    }

    fn volume(&mut self) -> Result<Tensor> {
        let dims = [1 + self.below(2), 2, 1 + self.size(), 2, 3];
        self.any(&dims)
    }

    fn ids(&mut self, dims: &[usize], bound: usize) -> Result<Tensor> {
        let ids: Vec<_> = (0..dims.iter().product()).map(|_| self.below(bound) as u32).collect();
        Tensor::from_vec(ids, dims, CPU)
    }

    /// A base, an axis, and indices and a source that differ from the base along that axis.
    fn scattering(
        &mut self,
        op: fn(&Tensor, &Tensor, &Tensor, usize) -> Result<Tensor>,
    ) -> Result<Tensor> {
        let base = self.x()?;
        let axis = self.below(base.rank());
        let mut dims = base.dims().to_vec();
        dims[axis] = self.size();
        op(&base, &self.ids(&dims, base.dims()[axis])?, &self.dense(&dims)?, axis)
    }

    fn constant(&mut self, cut: fn(&Tensor) -> Result<Tensor>) -> Result<Tensor> {
        let x = self.x()?;
        let computed = cut(&x)?;
        let mut constants = self.constants.borrow_mut();
        if constants.len() == self.constants_used {
            constants.push(computed);
        }
        self.constants_used += 1;
        &constants[self.constants_used - 1] * x
    }
}

/// a · b + c · d, of more inputs than a custom op of Candle's can have.
struct TwoProducts;

impl Function for TwoProducts {
    fn forward(&self, x: &[Tensor]) -> Result<Tensor> {
        (&x[0] * &x[1])? + (&x[2] * &x[3])?
    }

    fn backward(&self, x: &[Tensor], _: &Tensor, dy: &Tensor) -> Result<Vec<Option<Tensor>>> {
        [1, 0, 3, 2].iter().map(|&other| (dy * &x[other]).map(Some)).collect()
    }

    fn is_twice_differentiable(&self) -> bool {
        true
    }
}

type Op = fn(&mut Builder) -> Result<Tensor>;

const CANDLES: &[Op] = &[
    |b| b.pair(Tensor::add),
    |b| b.pair(Tensor::sub),
    |b| b.pair(Tensor::mul),
    |b| b.pair(|x, y| x / (y.sqr()? + 0.5)?),
    |b| b.pair(|x, y| x.maximum(y)),
    |b| b.pair(|x, y| x.minimum(y)),
    |b| b.pair(|x, y| x.gt(0.1)?.where_cond(x, y)),
    |b| b.pair(|x, y| x.lt(y)?.to_dtype(DType::F64)? * y),
    |b| b.x()?.clamp(-0.5, 0.7),
    |b| b.x()?.tanh()?.exp(),
    |b| b.positive()?.log(),
    |b| b.x()?.sin(),
    |b| b.x()?.cos(),
    |b| b.x()?.abs(),
    |b| b.x()?.neg(),
    |b| b.positive()?.recip(),
    |b| b.positive()?.sqrt(),
    |b| b.x()?.gelu(),
    |b| b.x()?.gelu_erf(),
    |b| b.x()?.erf(),
    |b| b.x()?.relu(),
    |b| b.x()?.silu(),
    |b| b.pair(|x, y| ((x.floor()? + x.ceil()?)? + (x.round()? + x.sign()?)?)? * y),
    |b| b.x()?.elu(0.7),
    |b| b.positive()?.powf(-1.3),
    |b| b.x()?.affine(0., 1.)?.affine(2., 0.5),
    |b| b.x()?.norm(),
    |b| candle_nn::ops::sigmoid(&b.x()?),
    |b| b.x()?.copy()?.to_device(CPU),
    |b| b.along(|x, axis| x.sum(axis)),
    |b| b.any(&[2, 3, 2, 3])?.mean_keepdim((0, 2)),
    |b| b.along(|x, axis| x.max(axis)),
    |b| b.along(|x, axis| x.min_keepdim(axis)),
    |b| b.along(|x, axis| x.contiguous()?.gather(&x.argmin_keepdim(axis)?, axis)),
    |b| b.along(|x, axis| x.log_sum_exp(axis)),
    |b| b.along(|x, axis| x.unsqueeze(axis)?.transpose(0, axis + 1)),
    |b| b.along(|x, axis| x.pad_with_zeros(axis, 1, 2)?.pad_with_same(0, 1, 0)),
    |b| b.along(|x, axis| x.contiguous()?.flip(&[axis])),
    |b| b.any(&[3, 1, 2])?.broadcast_as((2, 3, 4, 2)),
    |b| b.any(&[2, 3, 4])?.permute((2, 0, 1))?.reshape((6, 4)),
    |b| b.dense(&[3, 2])?.cumsum(1),
    |b| Tensor::cat(&[b.any(&[2, 1, 3])?, b.any(&[2, 3, 3])?], 1),
    |b| b.any(&[4, 5])?.slice_scatter(&b.any(&[4, 2])?, 1, 2),
    |b| b.any(&[4, 6, 3])?.unfold(b.below(3), b.size(), b.size()),
    |b| b.dense(&[3, 4, 2])?.index_select(&b.ids(&[5], 2)?, b.below(3)),
    |b| b.any(&[3, 4])?.index_add(&b.ids(&[5], 4)?, &b.dense(&[3, 5])?, 1),
    |b| b.dense(&[3, 4, 3])?.gather(&b.ids(&[2, 5, 2], 4)?, 1),
    |b| b.scattering(|x, ids, _, axis| x.contiguous()?.gather(ids, axis)),
    |b| b.scattering(|x, ids, source, axis| x.scatter(ids, source, axis)),
    |b| b.scattering(|x, ids, source, axis| x.scatter_add(ids, source, axis)),
    |b| b.any(&[3, 4])?.matmul(&b.any(&[4, 2])?),
    |b| b.dense(&[2, 3, 4])?.matmul(&b.any(&[2, 4, 5])?),
    |b| b.any(&[2, 3, 4])?.matmul(&b.dense(&[2, 5, 4])?.t()?),
    |b| b.dense(&[2, 1, 3, 4])?.broadcast_matmul(&b.any(&[3, 4, 2])?),
    |b| b.any(&[2, 4, 6])?.conv1d(&b.dense(&[4, 2, 2])?, b.below(3), b.size(), b.size(), 2),
    |b| b.image()?.conv2d(&b.any(&[3, 2, 2, 3])?, 1 + b.below(2), b.size(), 1 + b.below(2), 1),
    |b| b.any(&[2, 2, 4])?.conv_transpose1d(&b.any(&[2, 3, 3])?, 1, b.below(2), 2, b.size(), 1),
    |b| b.image()?.conv_transpose2d(&b.any(&[2, 3, 2, 3])?, b.below(2), b.below(2), b.size(), 2),
    |b| b.image()?.max_pool2d_with_stride((b.size(), b.size()), (b.size(), b.size())),
    |b| b.image()?.avg_pool2d_with_stride((b.size(), b.size()), (b.size(), b.size())),
    |b| b.any(&[2, 2, 5])?.upsample_nearest1d(1 + b.below(12)),
    |b| b.image()?.upsample_nearest2d(1 + b.below(9), 1 + b.below(9)),
    |b| b.image()?.upsample_bilinear2d(1 + b.below(9), 7 + b.below(3), b.below(2) == 0),
    |b| b.constant(|x| Ok(x.sin()?.detach())),
    |b| b.constant(|x| context::no_grad(|| ops::tanh(x)?.sin()? + x)),
];

const OURS: &[Op] = &[
    |b| Linear::new(b.any(&[3, 4])?, Some(b.any(&[3])?)).forward(&b.any(&[2, 2, 4])?),
    |b| Linear::transposed(b.any(&[4, 3])?, None).forward(&b.any(&[2, 4])?),
    |b| ops::matmul(&b.any(&[2, 1, 3, 4])?, &b.any(&[2, 4, 2])?),
    |b| ops::matmul(&b.any(&[2, 3, 4])?, &b.any(&[4, 2])?),
    |b| {
        let config = Conv2dConfig {
            padding: 1,
            stride: b.size(),
            groups: 1 + b.below(2),
            ..Default::default()
        };
        Conv2d::new(b.any(&[2, 2 / config.groups, 2, 3])?, Some(b.any(&[2])?), config)
            .forward(&b.image()?)
    },
    |b| {
        let config = Conv1dConfig { dilation: b.size(), groups: 2, ..Default::default() };
        Conv1d::new(b.any(&[4, 2, 2])?, None, config).forward(&b.any(&[2, 4, 5])?)
    },
    |b| {
        let config =
            ConvTranspose2dConfig { stride: 2, output_padding: b.below(2), ..Default::default() };
        ConvTranspose2d::new(b.any(&[2, 3, 2, 2])?, Some(b.any(&[3])?), config).forward(&b.image()?)
    },
    |b| {
        ConvTranspose1d::new(b.any(&[2, 3, 2])?, None, Default::default())
            .forward(&b.any(&[2, 2, 3])?)
    },
    |b| ops::layer_norm(&b.dense(&[3, 5])?, &b.any(&[5])?, &b.any(&[5])?, 0.1),
    |b| ops::rms_norm(&b.any(&[3, 5])?, &b.any(&[5])?, 0.1),
    |b| b.along(ops::softmax),
    |b| b.along(ops::log_softmax),
    |b| b.along(ops::mean),
    |b| b.along(ops::max),
    |b| b.along(ops::cumsum),
    |b| ops::index_select(&b.any(&[3, 4, 2])?, &b.ids(&[5], 2)?, b.below(3)),
    |b| Ok(ops::topk(&b.dense(&[3, 4, 3])?, b.size(), b.below(3))?.values),
    |b| ops::masked_fill(&b.any(&[2, 3, 2])?, &b.ids(&[3, 1], 2)?, 0.5),
    |b| {
        ops::einsum(
            "bii,...jk,bj->kb",
            &[&b.any(&[2, 3, 3])?, &b.any(&[2, 3, 4])?, &b.any(&[1, 3])?],
        )
    },
    |b| {
        b.scattering(|x, ids, source, axis| {
            ops::scatter_reduce(x, ids, source, axis, ops::Combine::Max, true)
        })
    },
    |b| {
        ops::scatter_reduce(
            &b.any(&[2, 3])?,
            &b.ids(&[4], 3)?,
            &b.any(&[2, 4])?,
            1,
            ops::Combine::Mean,
            false,
        )
    },
    |b| ops::segment_softmax(&b.any(&[5, 2])?, &b.ids(&[5], 3)?, 3),
    |b| {
        let mode = [crate::BagMode::Sum, crate::BagMode::Mean, crate::BagMode::Max][b.below(3)];
        let layer = crate::EmbeddingBag::new(b.dense(&[4, 3])?, mode).padding_idx(Some(0));
        layer.forward(&b.ids(&[3, 2], 4)?)
    },
    |b| {
        let layer = crate::EmbeddingBag::new(b.any(&[4, 3])?, crate::BagMode::Sum);
        let offsets = Tensor::new(&[0u32, 2, 2], CPU)?;
        layer.forward_bags(&b.ids(&[5], 4)?, Some(&offsets), Some(&b.any(&[5])?))
    },
    |b| {
        let x = b.any(&[2, 3, 4])?;
        let store = crate::ParamStore::new(0).with_dtype(x.dtype());
        let config = crate::TransformerConfig::new(4, 2).dim_feedforward(3);
        store.build(|vb| crate::transformer_encoder_layer(config, vb))?.forward_t(&x, false)
    },
    |b| loss::kl_div(&b.any(&[2, 3])?, &ops::softmax(&b.any(&[2, 3])?, 1)?),
    |b| {
        let (labels, frames) = (b.ids(&[2, 2], 2)?, Tensor::new(&[4u32, 3], CPU)?);
        loss::Ctc::new().blank(2).forward(&b.any(&[2, 4, 3])?, &labels, &frames, &b.ids(&[2], 3)?)
    },
    |b| ops::relu(&b.x()?),
    |b| super::ACTIVATIONS[b.below(13)].forward(&(b.any(&[3, 4])? * 3.)?),
    |b| b.pair(|x, y| (ops::tanh(x)? + ops::softplus(y)?)? + ops::abs(x)?),
    |b| PReLU::new(b.any(&[2])?, false).forward(&b.image()?),
    |b| ops::add(&b.any(&[2, 3, 2])?, &b.any(&[3, 2])?),
    |b| b.pair(ops::add),
    |b| ops::transpose(&b.image()?),
    |b| ops::dropout(&b.x()?, 0.3),
    |b| AvgPool2d::new(2).padding(1).forward(&b.image()?),
    |b| ops::upsample_bilinear2d(&b.image()?, 4, 7, false),
    |b| {
        let [q, k, v] = ops::split_heads(&b.any(&[2, 3, 12])?, 2)?;
        ops::merge_heads(&ops::Attention::new().causal(true).dropout(0.2).forward(&q, &k, &v)?)
    },
    |b| {
        let weights = [
            ("in_proj_weight".to_owned(), b.any(&[6, 2])?),
            ("in_proj_bias".to_owned(), b.any(&[6])?),
            ("out_proj.weight".to_owned(), b.any(&[2, 2])?),
            ("out_proj.bias".to_owned(), b.any(&[2])?),
        ];
        let layer = multihead_attention(
            2,
            2,
            0.2,
            VarBuilder::from_tensors(weights.into(), DType::F64, CPU),
        )?;
        let memory = b.any(&[2, 3, 2])?;
        let query = if b.below(2) == 0 { memory.clone() } else { b.any(&[2, 1, 2])? };
        layer.forward(&query, &memory, &memory, &ops::Attention::new(), true)
    },
    |b| loss::cross_entropy(&b.any(&[3, 4])?, &b.ids(&[3], 4)?),
    |b| {
        let head = Linear::new(b.any(&[4, 3])?, Some(b.any(&[4])?));
        loss::linear_cross_entropy_by(2, &b.any(&[5, 3])?, &head, &b.ids(&[5], 4)?)
    },
    |b| b.pair(loss::binary_cross_entropy_with_logit),
    |b| b.pair(|x, y| loss::huber(x, y, 0.5)),
    |b| {
        let x = b.any(&[2, 3])?;
        autograd::apply(TwoProducts, &[&x, &b.any(&[2, 3])?, &b.noise(&[2, 3])?, &x])
    },
    |b| {
        let captured = b.any(&[2, 3])?;
        let x = b.any(&[2, 3])?;
        let block = Block::new("block", captured);
        let run = || {
            block.call([&x], |captured, [x]| Ok([(ops::silu(x)? * captured)?, x.clone(), x.cos()?]))
        };
        let [first, second, _] =
            block::with_scheduler(std::sync::Arc::new(block::RecomputeAll), run)?;
        first * second
    },
    |b| MaxPool2d::new(2).stride(1).forward(&b.image()?),
    |b| GroupNorm::new(b.any(&[2])?, b.any(&[2])?, 2, 1, 0.1)?.forward(&b.image()?),
    |b| {
        let zeros = Tensor::zeros(2, DType::F64, CPU)?;
        BatchNorm::new(2, zeros.clone(), zeros, b.any(&[2])?, b.any(&[2])?, 0.1)?
            .forward_t(&b.image()?, true)
    },
    |b| Embedding::new(b.any(&[4, 3])?, 3).forward(&b.ids(&[2, 3], 4)?),
    |b| rotary_emb::rope(&b.any(&[2, 2, 3, 4])?, &b.noise(&[3, 2])?, &b.noise(&[3, 2])?),
    |b| {
        let lstm = rnn::stacked_lstm(2, 3, Default::default(), recurrent_weights(b, 12)?)?;
        let state = rnn::LSTMState::new(b.any(&[3, 3])?, b.any(&[3, 3])?);
        let found =
            lstm.forward_from(&b.any(&[3, 4, 2])?, Some(&b.ids(&[3], 5)?), &[state], true)?;
        found.outputs.sum(1)? * &found.last_states[0].c
    },
    |b| {
        let gru = gru(2, 3, Default::default(), recurrent_weights(b, 9)?)?;
        let state = rnn::GRUState { h: b.any(&[2, 3])? };
        let steps = b.size();
        gru.states_to_tensor(&gru.seq_init(&b.any(&[2, steps, 2])?, &state)?)
    },
    |b| {
        let config =
            ConvConfig::new().stride((b.size(), 1)).padding((0, 2)).dilation((1, b.size()));
        ops::conv2d(&b.image()?, &b.any(&[3, 2, 2, 3])?, None, config)
    },
    |b| {
        let config = ConvConfig::new().stride((b.size(), 1, 2)).padding((1, 0, 1)).groups(2);
        ops::conv3d(&b.volume()?, &b.any(&[2, 1, 3, 2, 1])?, Some(&b.any(&[2])?), config)
    },
    |b| {
        let config =
            ConvTransposeConfig::new().stride((2, 1, 1)).output_padding((b.below(2), 0, 0));
        ops::conv_transpose3d(&b.volume()?, &b.any(&[2, 1, 2, 1, 2])?, None, config)
    },
    |b| MaxPool3d::new(2).stride((1, b.size(), 1)).dilation((1, 1, 2)).forward(&b.volume()?),
    |b| AvgPool3d::new((2, 1, 2)).stride(b.size()).padding((1, 0, 0)).forward(&b.volume()?),
    |b| AdaptiveAvgPool3d::new(b.size()).forward(&b.volume()?),
    |b| ops::instance_norm(&b.volume()?, Some((&b.any(&[2])?, &b.any(&[2])?)), 0.1),
    |b| ops::weight_norm(&b.dense(&[3, 2, 3])?, &b.any(&[1, 2, 1])?, 1),
    |b| {
        let weights = [
            ("original", (b.any(&[2, 3])?.sqr()? + 1.)?),
            ("0._u", Tensor::new(&[0.6, 0.8], CPU)?),
            ("0._v", Tensor::new(&[0.6, 0., 0.8], CPU)?),
        ];
        let weights =
            weights.map(|(name, values)| (format!("parametrizations.weight.{name}"), values));
        let vb = VarBuilder::from_tensors(weights.into(), DType::F64, CPU);
        spectral_norm(Default::default(), vb, |vb| linear_no_bias(3, 2, vb))?
            .forward_t(&b.any(&[2, 3])?, false)
    },
];

fn recurrent_weights(builder: &mut Builder, gates: usize) -> Result<VarBuilder<'static>> {
    let weights = [
        ("weight_ih_l0".to_owned(), builder.any(&[gates, 2])?),
        ("weight_hh_l0".to_owned(), builder.any(&[gates, 3])?),
        ("bias_ih_l0".to_owned(), builder.any(&[gates])?),
        ("bias_hh_l0".to_owned(), builder.any(&[gates])?),
    ];
    Ok(VarBuilder::from_tensors(weights.into(), DType::F64, CPU))
}

struct RandomGraph {
    seed: u64,
    ops: Vec<Op>,
    /// Its last parameter is frozen.
    store: ParamStore,
    leaves: Vec<Tensor>,
    constants: RefCell<Vec<Tensor>>,
}

impl RandomGraph {
    fn new(ops: Vec<Op>, seed: u64) -> Result<Self> {
        let store = ParamStore::new(seed).with_dtype(DType::F64);
        let init = Init::Randn { mean: 0., stdev: 0.7 };
        let leaf = |vb: &VarBuilder, name| vb.get_with_hints(23, name, init);
        let leaves = store.build(|vb| {
            ["a", "b", "frozen"].iter().map(|name| leaf(&vb, name)).collect::<Result<_>>()
        })?;
        store.parameters()[2].set_trainable(false);
        Ok(Self { seed, ops, store, leaves, constants: RefCell::default() })
    }

    fn loss(&self, trained: &[Tensor]) -> Result<Tensor> {
        let pool = [&self.leaves[2..], trained].concat();
        let mut builder = Builder {
            rng: Rng::new(self.seed),
            pool,
            constants: &self.constants,
            constants_used: 0,
        };
        let mut loss = (&trained[0] * &trained[1])?.sum_all()?;
        for op in &self.ops {
            let output = context::with_rng(Rng::new(self.seed), || op(&mut builder))?;
            // The sine bounds the values, and makes each output's gradient depend on the leaves.
            let bounded = (&output * 0.5)?.sin()?;
            loss = (loss + (&bounded * builder.noise(output.dims())?)?.sum_all()?)?;
            builder.pool.push(bounded);
        }
        Ok(loss)
    }

    fn directions(&self, purpose: &str) -> Result<Vec<Tensor>> {
        let mut rng = Rng::keyed(self.seed, purpose, [0, 0]);
        (0..2).map(|_| rng.randn(23, CPU)?.to_dtype(DType::F64)).collect()
    }

    /// The slope of the loss at `leaves` along fixed directions.
    fn slope(&self, leaves: &[Tensor], create_graph: bool) -> Result<Tensor> {
        let gradients = Grad::of(&self.loss(leaves)?)
            .create_graph(create_graph)
            .wrt([&leaves[0], &leaves[1]])?;
        dot(&gradients, &self.directions("first")?)
    }

    fn difference(
        &self,
        purpose: &str,
        f: impl Fn(&[Tensor]) -> Result<Tensor>,
    ) -> Result<Vec<f64>> {
        const STEP: f64 = 1e-7;
        let moved = |step: f64| -> Result<Tensor> {
            let leaves = self.leaves.iter().zip(self.directions(purpose)?);
            let leaves = leaves
                .map(|(leaf, along)| autograd::requires_grad(&(leaf.detach() + (along * step)?)?));
            f(&leaves.collect::<Result<Vec<_>>>()?)
        };
        Ok(values(&((moved(STEP)? - moved(-STEP)?)? / (2. * STEP))?))
    }

    fn check(&self, what: &str) -> Result<()> {
        let trained = &self.leaves[..2];
        let store = autograd::backward(&self.loss(trained)?)?;
        assert!(store.get(&self.leaves[2]).is_none(), "{what}: the frozen leaf has a gradient");
        let gradients: Vec<_> =
            trained.iter().map(|leaf| store.get(leaf).unwrap().clone()).collect();
        let slope = values(&dot(&gradients, &self.directions("first")?)?);
        assert_close(what, &slope, &self.difference("first", |leaves| self.loss(leaves))?, 1e-5);
        let composed = context::composed(|| self.slope(trained, false))?;
        assert_close(&format!("{what}, composed"), &values(&composed), &slope, 1e-9);

        let curvature = || -> Result<Vec<f64>> {
            let first = self.slope(trained, true)?;
            assert_close(&format!("{what}, with a graph"), &values(&first), &slope, 1e-9);
            let second = autograd::grad(&first, [&trained[0], &trained[1]])?;
            Ok(values(&dot(&second, &self.directions("second")?)?))
        };
        let found = curvature()?;
        let expected = self.difference("second", |leaves| self.slope(leaves, false))?;
        assert_close(&format!("{what}, second"), &found, &expected, 1e-5);
        assert_close(
            &format!("{what}, second, composed"),
            &context::composed(curvature)?,
            &found,
            1e-9,
        );
        Ok(())
    }
}

fn dot(a: &[Tensor], b: &[Tensor]) -> Result<Tensor> {
    (Tensor::cat(a, 0)? * Tensor::cat(b, 0)?)?.sum_all()
}

fn check_each(family: &str, ops: &[Op], seed: u64) {
    let choices = [CANDLES, OURS].concat();
    for (number, &op) in ops.iter().enumerate() {
        let seed = seed.wrapping_add(number as u64);
        let mut rng = Rng::new(seed);
        let picks: Vec<_> = (0..OTHER_OPS).map(|_| rng.random_range(0..choices.len())).collect();
        let what = format!("{family} op {number} among {picks:?}");
        let mut ops: Vec<_> = picks.iter().map(|&pick| choices[pick]).collect();
        ops.insert(OTHER_OPS / 2, op);
        let graph = RandomGraph::new(ops, seed).unwrap();
        let result = graph.store.skipping_frozen(|| graph.check(&what));
        result.unwrap_or_else(|error| panic!("{what}: {error}"));
    }
}

proptest! {
    #![proptest_config(ProptestConfig { max_shrink_iters: 0, ..cases(8) })]

    #[test]
    fn candles_ops(seed: u64) {
        check_each("Candle's", CANDLES, seed);
    }

    #[test]
    fn our_ops(seed: u64) {
        check_each("our", OURS, seed);

    }
}
