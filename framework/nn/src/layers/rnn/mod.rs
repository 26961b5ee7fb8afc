//! Recurrent layers, with PyTorch's formulas, initialisers and names of weights.
//!
//! [`LSTM`] and [`GRU`] are single layers under candle-nn's names. [`Stacked`] has several, both
//! directions, and sequences of different lengths. Inputs are (batch, time, features).
//!
//! ```
//! use candle_lightning_nn::rnn::{StackedConfig, stacked_lstm};
//! use candle_lightning_nn::{self as nn, candle::*};
//!
//! let config = StackedConfig::new().layers(2).bidirectional(true);
//! let lstm = nn::ParamStore::new(0).build(|vb| stacked_lstm(3, 8, config, vb))?;
//! let x = Tensor::ones((2, 5, 3), DType::F32, &Device::Cpu)?;
//! let lengths = Tensor::new(&[5u32, 2], &Device::Cpu)?;
//! let result = lstm.forward(&x, Some(&lengths), true)?;
//! assert_eq!(result.outputs.dims(), [2, 5, 16]);
//! assert_eq!(result.last_states.len(), 4);
//! # Ok::<(), Error>(())
//! ```

mod cells;
mod layer;
mod stacked;

pub use candle_nn::rnn::{Direction, GRUState, LSTMState, RNN};
pub use cells::{Cell, GRU, GRUConfig, LSTM, gru, lstm};
pub use layer::{DEFAULT_INIT, LSTMConfig};
pub use stacked::{Stacked, StackedConfig, StackedOutput, stacked_gru, stacked_lstm};
