//! Layers and losses for Candle that train correctly, under candle-nn's names and signatures.
//!
//! On the CPU and on CUDA each layer is a kernel with a backward pass of its own. On other devices it is
//! composed of Candle's ops. [`autograd`] differentiates both, and whatever else a model does with
//! `Tensor` methods. What candle-nn already gets right is re-exported.
//!
//! ```
//! use candle_lightning_nn::{self as nn, Module, candle::*};
//!
//! let store = nn::ParamStore::new(0);
//! let norm = store.build(|vb| nn::layer_norm(4, 1e-5, vb))?;
//! let x = nn::Rng::new(0).randn((2, 4), &Device::Cpu)?;
//! let gradients = nn::autograd::backward(&norm.forward(&x)?.sum_all()?)?;
//! assert_eq!(gradients.get(norm.bias().unwrap()).unwrap().to_vec1::<f32>()?, [2.; 4]);
//! # Ok::<(), Error>(())
//! ```

// Each of these imports only those above it.
mod runtime;

mod backend;

mod graph;

mod inspect;

pub mod ops;

pub mod autograd;

mod params;

mod layers;

#[doc(hidden)]
pub mod internal;
#[cfg(test)]
mod tests;

pub use autograd::optim::Optimizer;
pub use backend::host::{with_slice, with_slices_mut};
pub use candle_core as candle;
pub use candle_core::{Module, ModuleT};
pub use candle_nn::{
    AdamW, Func, FuncT, Init, ParamsAdamW, SGD, VarBuilder, VarMap, encoding, func, func_t,
    kv_cache, sampling, var_builder, var_map,
};
pub use layers::activation::{Activation, PReLU, prelu};
pub use layers::batch_norm::{BatchNorm, BatchNormConfig, batch_norm};
pub use layers::block::{Block, BlockT};
pub use layers::conv::*;
pub use layers::embedding::{Embedding, embedding, embedding_with, embedding_with_padding};
pub use layers::embedding_bag::{BagMode, EmbeddingBag, embedding_bag};
pub use layers::group_norm::{GroupNorm, group_norm};
pub use layers::instance_norm::{
    InstanceNorm, InstanceNormConfig, instance_norm1d, instance_norm2d, instance_norm3d,
};
pub use layers::layer_norm::{
    LayerNorm, LayerNormConfig, RmsNorm, layer_norm, layer_norm_no_bias, rms_norm,
};
pub use layers::linear::{
    Linear, LinearConfig, linear, linear_b, linear_no_bias, linear_transposed, linear_with,
};
pub use layers::lora::{Lora, lora};
pub use layers::parametrizations::{
    SpectralNorm, SpectralNormConfig, WeightNorm, spectral_norm, weight_norm,
};
pub use layers::rnn::{GRU, GRUConfig, LSTM, LSTMConfig, RNN, gru, lstm};
pub use layers::sequential::{Flatten, Residual, Sequential, SequentialT, seq, seq_t};
pub use layers::transformer::{
    MultiheadAttention, TransformerConfig, TransformerEncoderLayer, multihead_attention,
    transformer_encoder_layer,
};
pub use layers::{
    activation, attention, batch_norm, conv, embedding, group_norm, instance_norm, layer_norm,
    linear, loss, moe, parametrizations, rnn, sequential, transformer,
};
pub use ops::{Dropout, PerAxis};
pub use params::adapters::LoraConfig;
pub use params::{
    Gradients, ParamStore, Parameter, buffer, frozen, init, replica_buffer, resizing_vocabulary,
    snapshot,
};
pub use pool::*;
pub use runtime::process::tune_process;
pub use runtime::{Rng, memory};

pub mod block {
    //! Named parts of a model, which a strategy can place on devices or compute again.
    //!
    //! A block is a plain call unless a [`Scheduler`] says otherwise. What follows a block, up to the
    //! next one, runs where that block does. Blocks inside a block are always plain calls.
    //!
    //! ```
    //! use candle_lightning_nn::{self as nn, Block, Module, candle::*};
    //!
    //! let block = nn::ParamStore::new(0).build(|vb| nn::linear(4, 2, vb).map(|fc| Block::new("head", fc)))?;
    //! let x = Tensor::ones((3, 4), DType::F32, &Device::Cpu)?;
    //! assert_eq!(block.forward(&x)?.dims(), [3, 2]);
    //!
    //! let [sum] = block.call([&x, &x], |fc, [a, b]| Ok([(fc.forward(a)? + fc.forward(b)?)?]))?;
    //! assert_eq!(sum.dims(), [3, 2]);
    //! # Ok::<(), Error>(())
    //! ```

    pub use crate::layers::block::{Block, BlockT, survey, unscheduled};
    pub use crate::runtime::context::Visit;
    pub use crate::runtime::context::schedule::{
        Entry, RecomputeAll, Scheduler, is_recomputing, limit_scratch, with_scheduler,
    };
}

pub mod context {
    //! Thread-scoped settings that layers read, since Candle's signatures carry no context. The
    //! tasks that [`parallel`](crate::parallel) runs inherit them; a thread of your own does not.
    //!
    //! ```
    //! use candle_lightning_nn::{candle::*, context, ops};
    //!
    //! let x = Var::new(&[-1f32, 2.], &Device::Cpu)?;
    //! assert!(!context::no_grad(|| ops::relu(&x))?.track_op());
    //! # Ok::<(), Error>(())
    //! ```

    pub use crate::runtime::context::{
        Checks, composed, enable_grad, fork_rng, is_grad_enabled, no_grad, portable,
        with_batch_norm_momentum, with_checks, with_rng,
    };
}

/// Opening a GPU, and moving tensors to it.
pub mod device {
    pub use crate::backend::device::{cuda_count, moved, open_cuda};
}

pub mod flat {
    //! Contiguous buffers on any device, for a strategy that moves weights or gradients itself.
    //!
    //! ```
    //! use candle_lightning_nn::{candle::*, flat};
    //!
    //! let sums = Tensor::new(&[1f32, 2., 3.], &Device::Cpu)?;
    //! let terms = Tensor::new(&[10f32, 20.], &Device::Cpu)?;
    //! flat::blend_all(&[flat::Blend::add(&terms, &flat::view(&sums, 1..3)?)])?;
    //! assert_eq!(sums.to_vec1::<f32>()?, [1., 12., 23.]);
    //! # Ok::<(), Error>(())
    //! ```

    pub use crate::backend::flat::{
        Blend, Exchange, allocate, blend_all, copy_all, empty, release, view,
    };
    pub use crate::params::gradients::packing::Piece;
    pub use crate::runtime::storage::storage_address;
}

pub mod lora {
    //! Low-rank adaptation: training a small correction to a frozen linear layer or embedding.
    //!
    //! [`Adapters`] adapts the layers of any model by their names, and [`lora`] adapts one layer by hand.
    //!
    //! ```
    //! use candle_lightning_nn::{self as nn, LoraConfig};
    //!
    //! let model = |vb: nn::VarBuilder| -> nn::candle::Result<_> {
    //!     Ok(nn::seq().add(nn::linear(16, 16, vb.pp("query"))?).add(nn::linear(16, 2, vb.pp("head"))?))
    //! };
    //! let store = nn::ParamStore::new(0);
    //! store.build(|vb| LoraConfig::new(4).on(["query"]).add_to(|| model(vb)))?;
    //! assert_eq!(store.parameters()[2].name(), "query.lora_A");
    //! # Ok::<(), nn::candle::Error>(())
    //! ```

    pub use crate::layers::lora::{
        Lora, PARAMETERS, is_adapter, lora, merge, with_adapters, without_adapters,
    };
    pub use crate::params::adapters::{Adapters, LoraConfig};
}

pub mod optim {
    //! candle-nn's optimizers, for a loop of your own. The Trainer has its own.
    //!
    //! ```
    //! use candle_lightning_nn::{Optimizer, SGD, candle::*};
    //!
    //! let x = Var::new(&[[[[1f32, 9.], [2., 3.]]]], &Device::Cpu)?;
    //! SGD::new(vec![x.clone()], 1.)?.backward_step(&x.max_pool2d(2)?)?;
    //! assert_eq!(x.flatten_all()?.to_vec1::<f32>()?, [1., 8., 2., 3.]);
    //! # Ok::<(), Error>(())
    //! ```

    pub use candle_nn::optim::{AdamW, ParamsAdamW, SGD};

    pub use crate::autograd::optim::Optimizer;
}

pub mod parallel {
    //! Fork-join parallelism for steps that last a millisecond.
    //!
    //! Work runs on the [`ThreadPool`] that the calling thread has entered, or else on a process-wide
    //! one with a thread per core. How work is cut up depends on the thread budget and never on timing,
    //! so results repeat bit for bit.
    //!
    //! ```
    //! use candle_lightning_nn::parallel::{self, ThreadPool};
    //!
    //! let squares = ThreadPool::new(2)?.enter(|| parallel::map(1..4, |n| n * n));
    //! assert_eq!(squares, [1, 4, 9]);
    //! # Ok::<(), std::io::Error>(())
    //! ```

    pub use crate::runtime::parallel::{
        STACK_BYTES, ThreadPool, available_cores, for_each, map, map_concurrently, threads,
        with_threads,
    };
}

pub mod pool {
    //! Pooling and upsampling, which are faster than the `Tensor` methods of the same names.
    //!
    //! ```
    //! use candle_lightning_nn::{self as nn, candle::*};
    //!
    //! let x = Tensor::ones((1, 3, 8, 8), DType::F32, &Device::Cpu)?;
    //! assert_eq!(x.apply(&nn::MaxPool2d::new(3).stride(2).padding(1))?.dims(), [1, 3, 4, 4]);
    //! # Ok::<(), Error>(())
    //! ```

    pub use crate::ops::max_pool::{
        AdaptiveMaxPool, AdaptiveMaxPool2d, AdaptiveMaxPool3d, MaxPool, MaxPool2d, MaxPool3d,
    };
    pub use crate::ops::resample::{
        AdaptiveAvgPool, AdaptiveAvgPool2d, AdaptiveAvgPool3d, AvgPool, AvgPool2d, AvgPool3d,
        Interpolation, Upsample2d,
    };
}

pub mod precision {
    //! Computing in half precision.
    //!
    //! Few processors compute in 16 bits, so on the CPU the values stay in f32 tensors and are *rounded*:
    //! each of this crate's layers rounds its operands, its result and their gradients. A model needs no
    //! casts, and what it does with Candle's own ops runs in f32. Losses do too.
    //!
    //! On CUDA, products, convolutions and attention take their operands in 16 bits and sum in f32. Their
    //! results are f32, or 16 bits if the Trainer asks for that.

    pub use crate::runtime::Half;
    pub use crate::runtime::precision::full;
}

pub mod rotary_emb {
    //! Rotary position embeddings. `cos` and `sin` are (positions, depth / 2), or have a batch axis in
    //! front, and may hold more positions than the input.
    //!
    //! ```
    //! use candle_lightning_nn::{self as nn, candle::*};
    //!
    //! let x = Tensor::new(&[[[[1f32, 2.]]]], &Device::Cpu)?;
    //! let cos = Tensor::new(&[[0f32]], &Device::Cpu)?;
    //! let sin = Tensor::new(&[[1f32]], &Device::Cpu)?;
    //! assert_eq!(nn::rotary_emb::rope(&x, &cos, &sin)?.flatten_all()?.to_vec1::<f32>()?, [-2., 1.]);
    //! # Ok::<(), Error>(())
    //! ```

    pub use crate::ops::rotary::{
        rope, rope as rope_slow, rope_i, rope_i as rope_i_slow, rope_thd,
    };
}

pub mod sharding {
    //! What a strategy implements to divide a model's weights among devices.
    //!
    //! A [`Sharder`] takes the weights of each [`Block`](crate::Block) as that is built, so the whole model never exists.
    //! The model keeps its tensors, without their memory. Blocks, this crate's ops and the backward pass ask a [`Lease`] for
    //! those that they are about to read.
    //!
    //! ```
    //! use candle_lightning_nn::sharding::Member;
    //!
    //! assert_eq!([0, 1, 2].map(|index| Member { index, count: 3 }.share(20)), [0..8, 8..16, 16..20]);
    //! ```

    pub use crate::params::sharding::{Access, Member, Shard, Sharder};
    pub use crate::runtime::context::lease::Lease;
}
