//! A tokenized text or pair, with what is to be predicted for it.

use std::hash::{Hash, Hasher};

use candle_lightning::data::{Collate, Padded, Sequence};
use candle_lightning::prelude::*;

#[derive(Clone)]
pub(super) struct Sample {
    pub text: Sequence,
    /// Where the second text of a pair starts, if the model is told.
    pub second: Option<usize>,
    pub target: Target,
}

#[derive(Clone)]
pub(super) enum Target {
    Class(u32),
    /// A score, or a 0 or 1 for each class.
    Values(Vec<f32>),
}

impl Sample {
    /// What the model gets.
    pub fn input(&self) -> (&[u32], Option<usize>) {
        (self.text.ids(), self.second)
    }
}

/// A single text with a class hashes as the tuple of the two, which is what checkpoints of format 1 recorded.
impl Hash for Sample {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.text.hash(state);
        self.second.iter().for_each(|second| second.hash(state));
        match &self.target {
            Target::Class(class) => class.hash(state),
            Target::Values(values) => values.iter().for_each(|value| value.to_bits().hash(state)),
        }
    }
}

/// The mask is 2 at the second text of a pair.
impl Collate for Sample {
    type Batch = (Padded, Tensor);

    fn collate(samples: Vec<Self>) -> Result<Self::Batch> {
        let mut padded =
            Sequence::collate(samples.iter().map(|sample| sample.text.clone()).collect())?;
        let mut masks = padded.mask.to_vec2::<u8>()?;
        let mut classes = Vec::new();
        let mut values = Vec::new();
        for (sample, mask) in samples.into_iter().zip(&mut masks) {
            let end = sample.text.ids().len();
            mask[sample.second.unwrap_or(end)..end].fill(2);
            match sample.target {
                Target::Class(class) => classes.push(class),
                Target::Values(row) => values.push(row),
            }
        }
        padded.mask = Collate::collate(masks)?;
        let targets =
            if values.is_empty() { Collate::collate(classes) } else { Collate::collate(values) };
        Ok((padded, targets?))
    }
}
