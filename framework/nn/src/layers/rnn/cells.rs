//! Single layers, under candle-nn's names.

use candle_core::{Result, Tensor};
use candle_nn::rnn::{GRUState, LSTMState, RNN};
use candle_nn::{Init, VarBuilder};

use self::sealed::Parts;
use super::layer::{DEFAULT_INIT, LSTMConfig, Layer};
use crate::ops::recurrence::Cell as Kind;

/// [`LSTM`] or [`GRU`].
pub trait Cell: RNN + sealed::Parts {}

impl Cell for LSTM {}

impl Cell for GRU {}

pub(super) mod sealed {
    use super::{RNN, Tensor};

    /// Converts between a state and the list that a layer takes.
    pub trait Parts: RNN {
        fn to_parts(state: &Self::State) -> Vec<Tensor>;

        fn from_parts(parts: Vec<Tensor>) -> Self::State;
    }
}

/// The options of a [`GRU`].
#[derive(Clone, Copy, Debug)]
pub struct GRUConfig {
    /// Of the input's weight.
    pub w_ih_init: Init,
    /// Of the hidden state's weight.
    pub w_hh_init: Init,
    /// Of the input's bias, if there is to be one.
    pub b_ih_init: Option<Init>,
    /// Of the hidden state's bias, if there is to be one.
    pub b_hh_init: Option<Init>,
}

impl Default for GRUConfig {
    fn default() -> Self {
        Self {
            b_ih_init: Some(DEFAULT_INIT),
            b_hh_init: Some(DEFAULT_INIT),
            ..Self::default_no_bias()
        }
    }
}

impl GRUConfig {
    /// The default without biases.
    pub fn default_no_bias() -> Self {
        Self { w_ih_init: DEFAULT_INIT, w_hh_init: DEFAULT_INIT, b_ih_init: None, b_hh_init: None }
    }
}

/// A long short-term memory layer. On the CPU, `seq` runs a whole sequence as one op, and is several
/// times faster than a loop over `step`.
#[derive(Clone, Debug)]
pub struct LSTM {
    layer: Layer,
    config: LSTMConfig,
}

impl LSTM {
    /// The same as [`lstm`].
    pub fn new(
        in_dim: usize,
        hidden_dim: usize,
        config: LSTMConfig,
        vb: VarBuilder,
    ) -> Result<Self> {
        Ok(Self { layer: Layer::new(Kind::Lstm, in_dim, hidden_dim, config, vb)?, config })
    }

    /// Its options.
    pub fn config(&self) -> &LSTMConfig {
        &self.config
    }
}

/// An [`LSTM`].
pub fn lstm(in_dim: usize, hidden_dim: usize, config: LSTMConfig, vb: VarBuilder) -> Result<LSTM> {
    LSTM::new(in_dim, hidden_dim, config, vb)
}

impl Parts for LSTM {
    fn to_parts(state: &LSTMState) -> Vec<Tensor> {
        vec![state.h.clone(), state.c.clone()]
    }

    fn from_parts(parts: Vec<Tensor>) -> LSTMState {
        LSTMState::new(parts[0].clone(), parts[1].clone())
    }
}

/// A gated recurrent unit layer, which is fused as an [`LSTM`] is.
#[derive(Clone, Debug)]
pub struct GRU {
    layer: Layer,
    config: GRUConfig,
}

impl GRU {
    /// The same as [`gru`].
    pub fn new(
        in_dim: usize,
        hidden_dim: usize,
        config: GRUConfig,
        vb: VarBuilder,
    ) -> Result<Self> {
        let GRUConfig { w_ih_init, w_hh_init, b_ih_init, b_hh_init } = config;
        let options =
            LSTMConfig { w_ih_init, w_hh_init, b_ih_init, b_hh_init, ..Default::default() };
        Ok(Self { layer: Layer::new(Kind::Gru, in_dim, hidden_dim, options, vb)?, config })
    }

    /// Its options.
    pub fn config(&self) -> &GRUConfig {
        &self.config
    }
}

/// A [`GRU`].
pub fn gru(in_dim: usize, hidden_dim: usize, config: GRUConfig, vb: VarBuilder) -> Result<GRU> {
    GRU::new(in_dim, hidden_dim, config, vb)
}

impl Parts for GRU {
    fn to_parts(state: &GRUState) -> Vec<Tensor> {
        vec![state.h.clone()]
    }

    fn from_parts(parts: Vec<Tensor>) -> GRUState {
        GRUState { h: parts[0].clone() }
    }
}

macro_rules! impl_rnn {
    ($cell:ty, $state:ty) => {
        impl RNN for $cell {
            type State = $state;

            fn zero_state(&self, batch_dim: usize) -> Result<$state> {
                self.layer.zero_state(batch_dim).map(Self::from_parts)
            }

            fn step(&self, input: &Tensor, state: &$state) -> Result<$state> {
                self.layer.step(input, &Self::to_parts(state)).map(Self::from_parts)
            }

            fn seq_init(&self, input: &Tensor, init_state: &$state) -> Result<Vec<$state>> {
                let states = self.layer.unroll(input, &Self::to_parts(init_state))?;
                Ok(states.into_iter().map(Self::from_parts).collect())
            }

            /// The hidden states, as (batch, time, hidden).
            fn states_to_tensor(&self, states: &[$state]) -> Result<Tensor> {
                Tensor::stack(&states.iter().map(|state| &state.h).collect::<Vec<_>>(), 1)
            }
        }
    };
}

impl_rnn!(LSTM, LSTMState);

impl_rnn!(GRU, GRUState);
