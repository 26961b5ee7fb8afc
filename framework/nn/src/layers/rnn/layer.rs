//! What an LSTM and a GRU have in common: their weights, and a run over a sequence.

use candle_core::{Module, Result, Tensor, bail};
use candle_nn::init::{FanInOut, NonLinearity, NormalOrUniform};
use candle_nn::rnn::Direction;
use candle_nn::{Init, VarBuilder};

use crate::graph::operand;
use crate::layers::linear::Linear;
use crate::ops::permute::permute;
use crate::ops::recurrence::{self, Cell, Recurrence};
use crate::params::init;

/// 1/√3, which makes Kaiming's uniform bound 1/√fan.
const DEFAULT_GAIN: f64 = 0.577_350_269_189_625_8;

/// In the config of a recurrent layer, PyTorch's initialiser: uniform within ±1/√hidden.
pub const DEFAULT_INIT: Init = Init::Kaiming {
    dist: NormalOrUniform::Uniform,
    fan: FanInOut::FanIn,
    non_linearity: NonLinearity::ExplicitGain(DEFAULT_GAIN),
};

/// The options of an [`LSTM`](super::LSTM).
#[derive(Clone, Copy, Debug)]
pub struct LSTMConfig {
    /// Of the input's weight.
    pub w_ih_init: Init,
    /// Of the hidden state's weight.
    pub w_hh_init: Init,
    /// Of the input's bias, if there is to be one.
    pub b_ih_init: Option<Init>,
    /// Of the hidden state's bias, if there is to be one.
    pub b_hh_init: Option<Init>,
    /// The number in the names of the weights.
    pub layer_idx: usize,
    /// A backward layer reads a sequence from its end. Its states are still listed in the order of time.
    pub direction: Direction,
}

impl Default for LSTMConfig {
    fn default() -> Self {
        Self {
            b_ih_init: Some(DEFAULT_INIT),
            b_hh_init: Some(DEFAULT_INIT),
            ..Self::default_no_bias()
        }
    }
}

impl LSTMConfig {
    /// The default without biases.
    pub fn default_no_bias() -> Self {
        Self {
            w_ih_init: DEFAULT_INIT,
            w_hh_init: DEFAULT_INIT,
            b_ih_init: None,
            b_hh_init: None,
            layer_idx: 0,
            direction: Direction::Forward,
        }
    }
}

/// One layer in one direction. Its state is a list: the hidden state, then an LSTM's cell state.
#[derive(Clone, Debug)]
pub(super) struct Layer {
    cell: Cell,
    input: Linear,
    recurrent: Linear,
    is_reversed: bool,
}

impl Layer {
    /// An LSTM's options cover those of a GRU.
    pub fn new(
        cell: Cell,
        inputs: usize,
        hidden: usize,
        config: LSTMConfig,
        vb: VarBuilder,
    ) -> Result<Self> {
        let (name, layer_idx) = (cell.name(), config.layer_idx);
        if inputs == 0 || hidden == 0 {
            bail!("{name}: it needs at least 1 input and 1 hidden unit, got {inputs} and {hidden}")
        }
        let is_reversed = matches!(config.direction, Direction::Backward);
        let suffix = if is_reversed { "_reverse" } else { "" };
        let width = hidden.saturating_mul(cell.gates());
        let get = |dims: &[usize], name: &str, init: Init| {
            let init = match init {
                Init::Kaiming {
                    non_linearity: NonLinearity::ExplicitGain(DEFAULT_GAIN), ..
                } => init::fan_in_uniform(hidden),
                other => other,
            };
            vb.get_with_hints(dims, &format!("{name}_l{layer_idx}{suffix}"), init)
        };
        let w_ih = get(&[width, inputs], "weight_ih", config.w_ih_init)?;
        let w_hh = get(&[width, hidden], "weight_hh", config.w_hh_init)?;
        let b_ih = config.b_ih_init.map(|init| get(&[width], "bias_ih", init)).transpose()?;
        let b_hh = config.b_hh_init.map(|init| get(&[width], "bias_hh", init)).transpose()?;
        let (input, recurrent) = (Linear::new(w_ih, b_ih), Linear::new(w_hh, b_hh));
        Ok(Self { cell, input, recurrent, is_reversed })
    }

    pub fn name(&self) -> &'static str {
        self.cell.name()
    }

    fn hidden(&self) -> usize {
        self.recurrent.weight().dims()[1]
    }

    pub fn zero_state(&self, batch: usize) -> Result<Vec<Tensor>> {
        let like = self.recurrent.weight();
        let zeros = || Tensor::zeros((batch, self.hidden()), like.dtype(), like.device());
        (0..self.cell.states()).map(|_| zeros()).collect()
    }

    /// From (batch, time, features) to the (time, batch, features) that [`Self::run`] takes.
    pub fn time_first(&self, x: &Tensor) -> Result<Tensor> {
        let features = self.input.weight().dims()[1];
        if !matches!(*x.dims(), [_, _, found] if found == features) {
            bail!("{}: input {:?} is not (batch, time, {features})", self.name(), x.dims())
        }
        permute(self.name(), x, vec![1, 0, 2])
    }

    /// The state after each step, in the order of time whatever the direction.
    pub fn unroll(&self, x: &Tensor, initial: &[Tensor]) -> Result<Vec<Vec<Tensor>>> {
        let x = self.time_first(x)?;
        let (steps, batch, _) = x.dims3()?;
        if steps == 0 {
            return Ok(Vec::new());
        }
        let states = self.run(&x, initial, vec![steps; batch])?;
        (0..steps).map(|step| states.iter().map(|state| state.get(step)).collect()).collect()
    }

    /// The state after one step on (batch, features).
    pub fn step(&self, x: &Tensor, state: &[Tensor]) -> Result<Vec<Tensor>> {
        let features = self.input.weight().dims()[1];
        let (name, dims) = (self.name(), x.dims());
        let &[batch, _] = dims else {
            bail!("{name}: the input {dims:?} of one step is not (batch, {features})")
        };
        self.check_state(state, batch)?;
        let state: Vec<_> = state.iter().map(operand).collect();
        recurrence::step(self.cell, &self.input.forward(x)?, self.recurrent.affine(), &state)
    }

    /// Each part of the state, as (time, batch, hidden). There is at least one step.
    pub fn run(&self, x: &Tensor, initial: &[Tensor], lengths: Vec<usize>) -> Result<Vec<Tensor>> {
        let (steps, batch, _) = x.dims3()?;
        self.check_state(initial, batch)?;
        let Self { cell, is_reversed, .. } = *self;
        let sizes = Recurrence { cell, steps, batch, hidden: self.hidden(), is_reversed, lengths };
        sizes.run(x, self.input.affine(), self.recurrent.affine(), initial)
    }

    /// The state that a [`Self::run`] ended with.
    pub fn last(&self, states: &[Tensor]) -> Result<Vec<Tensor>> {
        let step = if self.is_reversed { 0 } else { states[0].dim(0)? - 1 };
        states.iter().map(|state| state.get(step)).collect()
    }

    fn check_state(&self, state: &[Tensor], batch: usize) -> Result<()> {
        let like = self.recurrent.weight();
        for part in state {
            let fits = part.dims() == [batch, self.hidden()]
                && part.dtype() == like.dtype()
                && part.device().same_device(like.device());
            if !fits {
                bail!(
                    "{}: a state of {:?} and {:?} is not ({batch}, {}) of {:?} on the layer's device",
                    self.name(),
                    part.dims(),
                    part.dtype(),
                    self.hidden(),
                    like.dtype()
                )
            }
        }
        Ok(())
    }
}
