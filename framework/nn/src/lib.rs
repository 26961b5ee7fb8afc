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

// Imports between these modules point one way. From the bottom:
//
// 1. plain data: random, rounding, storage, stored
// 2. what a thread knows: context, survey, precision, ties, targets
// 3. threads: parallel, process
// 4. arithmetic on slices and on a GPU: kernels, cuda
// 5. tensors and their history: data, narrow, frozen, resize, graph, traps, op, block
// 6. parameters, and the layers, from axes and image up to conv, rnn and sequential
// 7. the backward pass, whose rules use the layers: autograd, gradients
// 8. the losses, of which one takes gradients itself, and optim

pub mod activation;
pub mod attention;
pub mod autograd;
mod axes;
pub mod batch_norm;
pub mod block;
pub mod context;
pub mod conv;
mod cuda;
mod data;
pub mod device;
pub mod embedding;
pub mod frozen;
mod gradients;
mod graph;
pub mod group_norm;
mod image;
pub mod init;
mod kernels;
pub mod layer_norm;
pub mod linear;
mod lookup;
pub mod lora;
pub mod loss;
#[doc(hidden)]
pub mod memory;
pub mod moe;
mod narrow;
mod op;
pub mod ops;
pub mod optim;
pub mod parallel;
mod params;
pub mod pool;
pub mod precision;
mod process;
mod random;
mod resize;
pub mod rnn;
pub mod rotary_emb;
mod rounding;
pub mod sequential;
mod storage;
mod stored;
mod survey;
mod targets;
#[cfg(test)]
mod tests;
mod ties;
mod traps;

pub use activation::{Activation, PReLU, prelu};
pub use batch_norm::{BatchNorm, BatchNormConfig, batch_norm};
pub use block::{Block, BlockT};
pub use candle_core as candle;
pub use candle_core::{Module, ModuleT};
pub use candle_nn::{
    Func, FuncT, Init, VarBuilder, VarMap, encoding, func, func_t, kv_cache, sampling, var_builder,
    var_map,
};
pub use conv::{
    Conv1d, Conv1dConfig, Conv2d, Conv2dConfig, ConvTranspose1d, ConvTranspose1dConfig,
    ConvTranspose2d, ConvTranspose2dConfig, conv_transpose1d, conv_transpose1d_no_bias,
    conv_transpose2d, conv_transpose2d_no_bias, conv1d, conv1d_no_bias, conv2d, conv2d_no_bias,
};
pub use data::{with_slice, with_slices_mut};
pub use embedding::{Embedding, embedding, embedding_with, embedding_with_padding};
pub use gradients::{Accumulation, Gradients, SumWatcher};
pub use group_norm::{GroupNorm, group_norm};
#[doc(hidden)]
pub use kernels::update;
pub use layer_norm::{
    LayerNorm, LayerNormConfig, RmsNorm, layer_norm, layer_norm_no_bias, rms_norm,
};
pub use linear::{
    Linear, LinearConfig, linear, linear_b, linear_no_bias, linear_transposed, linear_with,
};
pub use lora::{Lora, LoraConfig, lora};
pub use ops::Dropout;
pub use optim::{AdamW, Optimizer, ParamsAdamW, SGD};
#[doc(hidden)]
pub use params::BufferKind;
pub use params::{ParamStore, Parameter, buffer, replica_buffer, snapshot};
pub use pool::{
    AdaptiveAvgPool2d, AdaptiveMaxPool2d, AvgPool2d, Interpolation, MaxPool2d, Upsample2d,
};
pub use process::tune_process;
#[doc(hidden)]
pub use process::{Workload, tune_process_for};
pub use random::Rng;
pub use resize::resizing_vocabulary;
pub use rnn::{GRU, GRUConfig, LSTM, LSTMConfig, RNN, gru, lstm};
pub use sequential::{Flatten, Residual, Sequential, SequentialT, seq, seq_t};
#[doc(hidden)]
pub use stored::{Role, Stored};
