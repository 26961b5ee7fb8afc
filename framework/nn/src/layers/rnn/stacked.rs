//! Several layers, in one or both directions, over sequences of different lengths.

use std::marker::PhantomData;

use candle_core::{Result, Tensor, bail};
use candle_nn::VarBuilder;
use candle_nn::rnn::Direction;

use super::cells::{Cell, GRU, LSTM};
use super::layer::{LSTMConfig, Layer};
use crate::backend::host::to_indices;
use crate::ops;
use crate::ops::permute::permute;
use crate::ops::recurrence::Cell as Kind;

/// The options of a [`Stacked`] layer.
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct StackedConfig {
    layers: usize,
    bidirectional: bool,
    dropout: f32,
    bias: bool,
}

impl Default for StackedConfig {
    fn default() -> Self {
        Self { layers: 1, bidirectional: false, dropout: 0., bias: true }
    }
}

impl StackedConfig {
    /// One forward layer with biases.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the number of layers.
    pub fn layers(self, layers: usize) -> Self {
        Self { layers, ..self }
    }

    /// Gives each layer a twin that reads each sequence from its own end.
    pub fn bidirectional(self, bidirectional: bool) -> Self {
        Self { bidirectional, ..self }
    }

    /// Drops elements between two layers with this probability, in training.
    pub fn dropout(self, dropout: f32) -> Self {
        Self { dropout, ..self }
    }

    /// Whether the layers have biases.
    pub fn bias(self, bias: bool) -> Self {
        Self { bias, ..self }
    }
}

/// PyTorch's `LSTM` or `GRU` with `batch_first`, on what `pack_padded_sequence` would pack.
#[derive(Clone, Debug)]
pub struct Stacked<C> {
    /// By layer, then by direction.
    layers: Vec<Vec<Layer>>,
    dropout: f32,
    cell: PhantomData<C>,
}

/// What a [`Stacked`] layer gives.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct StackedOutput<S> {
    /// The last layer's hidden states, as (batch, time, directions · hidden). They are zero at padding.
    pub outputs: Tensor,
    /// The state of each layer and direction at the end of each sequence, in the order of PyTorch's `h_n`.
    pub last_states: Vec<S>,
}

/// Stacked [`LSTM`] layers.
pub fn stacked_lstm(
    in_dim: usize,
    hidden_dim: usize,
    config: StackedConfig,
    vb: VarBuilder,
) -> Result<Stacked<LSTM>> {
    Stacked::new(Kind::Lstm, in_dim, hidden_dim, config, vb)
}

/// Stacked [`GRU`] layers.
pub fn stacked_gru(
    in_dim: usize,
    hidden_dim: usize,
    config: StackedConfig,
    vb: VarBuilder,
) -> Result<Stacked<GRU>> {
    Stacked::new(Kind::Gru, in_dim, hidden_dim, config, vb)
}

impl<C: Cell> Stacked<C> {
    fn new(
        cell: Kind,
        inputs: usize,
        hidden: usize,
        config: StackedConfig,
        vb: VarBuilder,
    ) -> Result<Self> {
        let StackedConfig { layers, bidirectional, dropout, bias } = config;
        if layers == 0 || !(0.0..=1.0).contains(&dropout) || (dropout > 0. && layers == 1) {
            bail!(
                "{}: it needs at least 1 layer and a dropout within 0..=1, which acts only between 2 or more; \
                 got {layers} and {dropout}",
                cell.name()
            )
        }
        let directions =
            &[Direction::Forward, Direction::Backward][..1 + usize::from(bidirectional)];
        let layer = |layer_idx, direction| {
            let biases = if bias { LSTMConfig::default() } else { LSTMConfig::default_no_bias() };
            let config = LSTMConfig { layer_idx, direction, ..biases };
            let inputs = if layer_idx == 0 { inputs } else { directions.len() * hidden };
            Layer::new(cell, inputs, hidden, config, vb.clone())
        };
        let twins = |index| directions.iter().map(|&direction| layer(index, direction)).collect();
        let layers = (0..layers).map(twins).collect::<Result<_>>()?;
        Ok(Self { layers, dropout, cell: PhantomData })
    }

    /// Runs (batch, time, features) from states of zeros. `lengths` has an integer for each sample,
    /// beyond which its sequence is padding.
    pub fn forward(
        &self,
        x: &Tensor,
        lengths: Option<&Tensor>,
        train: bool,
    ) -> Result<StackedOutput<C::State>> {
        let batch = x.dims().first().copied().unwrap_or(0);
        let zeros =
            self.layers.iter().flatten().map(|layer| layer.zero_state(batch).map(C::from_parts));
        self.forward_from(x, lengths, &zeros.collect::<Result<Vec<_>>>()?, train)
    }

    /// [`Self::forward`] from `initial` states, in the order of [`StackedOutput::last_states`].
    pub fn forward_from(
        &self,
        x: &Tensor,
        lengths: Option<&Tensor>,
        initial: &[C::State],
        train: bool,
    ) -> Result<StackedOutput<C::State>> {
        let first = &self.layers[0][0];
        let name = first.name();
        let count = self.layers.len() * self.layers[0].len();
        if initial.len() != count {
            bail!("{name}: got {} initial states for {count} layers and directions", initial.len())
        }
        let mut sequence = first.time_first(x)?;
        let lengths = check_lengths(name, x.dims(), lengths)?;
        let padding = Padding::new(&lengths, &sequence)?;
        // Padding may hold anything, and a NaN times a gradient of zero would reach the weights.
        sequence = padding.clear(sequence)?;
        let mut last_states = Vec::with_capacity(count);
        for (depth, twins) in self.layers.iter().enumerate() {
            if train && depth > 0 {
                sequence = ops::dropout(&sequence, self.dropout)?;
            }
            let mut outputs = Vec::with_capacity(twins.len());
            for layer in twins {
                let state = C::to_parts(&initial[last_states.len()]);
                let mut states = layer.run(&sequence, &state, lengths.clone())?;
                last_states.push(C::from_parts(layer.last(&states)?));
                outputs.push(states.swap_remove(0));
            }
            sequence = Tensor::cat(&outputs, 2)?;
        }
        let outputs = permute(name, &padding.clear(sequence)?, vec![1, 0, 2])?;
        Ok(StackedOutput { outputs, last_states })
    }
}

fn check_lengths(name: &str, input: &[usize], lengths: Option<&Tensor>) -> Result<Vec<usize>> {
    let batch = input[0];
    let steps = input[1];
    if steps == 0 {
        bail!("{name}: input {input:?} has no steps")
    }
    let Some(lengths) = lengths else { return Ok(vec![steps; batch]) };
    if lengths.dims() != [batch] {
        bail!("{name}: lengths {:?} are not one for each sample of input {input:?}", lengths.dims())
    }
    let check = |length: i64| match usize::try_from(length) {
        Ok(length) if length <= steps => Ok(length),
        _ => bail!(
            "{name}: a length of {length} is outside the 0..={steps} steps of input {input:?}"
        ),
    };
    to_indices(name, lengths)?.into_iter().map(check).collect()
}

/// A (time, batch, 1) mask that is 1 within a sequence; `None` if there is no padding.
struct Padding(Option<Tensor>);

impl Padding {
    fn new(lengths: &[usize], sequence: &Tensor) -> Result<Self> {
        let steps = sequence.dim(0)?;
        if lengths.iter().all(|&length| length == steps) {
            return Ok(Self(None));
        }
        let flags =
            (0..steps).flat_map(|step| lengths.iter().map(move |&length| u8::from(step < length)));
        let flags = Tensor::from_iter(flags, sequence.device())?;
        Ok(Self(Some(flags.reshape((steps, lengths.len(), 1))?)))
    }

    fn clear(&self, sequence: Tensor) -> Result<Tensor> {
        let Some(is_real) = &self.0 else { return Ok(sequence) };
        let zero = Tensor::zeros((), sequence.dtype(), sequence.device())?;
        let shape = sequence.shape();
        is_real.broadcast_as(shape)?.where_cond(&sequence, &zero.broadcast_as(shape)?)
    }
}
