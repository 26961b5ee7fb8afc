//! Several linear layers on one input, which some models store as one.

use candle_lightning::candle::{D, Result, Tensor};
use candle_lightning::nn::{self, Linear, LinearConfig, VarBuilder};

pub(crate) enum Projections<const N: usize> {
    Apart(Box<[Linear; N]>),
    /// With the outputs of each.
    Joined(Linear, [usize; N]),
}

impl<const N: usize> Projections<N> {
    /// With one of the `names` for each of the `outputs`, or with one for all.
    pub fn new(
        inputs: usize,
        outputs: [usize; N],
        names: &[&str],
        options: LinearConfig,
        vb: &VarBuilder,
    ) -> Result<Self> {
        let layer = |name, outputs| nn::linear_with(inputs, outputs, options, vb.pp(name));
        if let [name] = names {
            return Ok(Self::Joined(layer(name, outputs.iter().sum())?, outputs));
        }
        let layers = names.iter().zip(outputs).map(|(name, outputs)| layer(name, outputs));
        Ok(Self::Apart(layers.collect::<Result<Vec<_>>>()?.try_into().expect("each has a name")))
    }

    pub fn forward(&self, x: &Tensor) -> Result<[Tensor; N]> {
        let parts: Result<Vec<_>> = match self {
            Self::Apart(layers) => layers.iter().map(|layer| x.apply(layer)).collect(),
            Self::Joined(layer, outputs) => {
                let all = x.apply(layer)?;
                let part =
                    |index| all.narrow(D::Minus1, outputs[..index].iter().sum(), outputs[index]);
                (0..N).map(part).collect()
            }
        };
        Ok(parts?.try_into().expect("there is one for each"))
    }
}
