//! Tokenized samples, and batches of them.

use candle_lightning::data::{Batch, Collate};
use candle_lightning::prelude::*;
use serde_json::Value;

use crate::Tokens;

pub(crate) const IGNORED: i64 = -100;

/// A text as tokens, and which of them the model is to learn.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Sample {
    /// The tokens.
    pub ids: Vec<u32>,
    /// For each, whether predicting it counts. Nothing predicts the first.
    pub counts: Vec<bool>,
}

impl Sample {
    /// One in which every token counts.
    pub fn whole(ids: Vec<u32>) -> Self {
        Self { counts: vec![true; ids.len()], ids }
    }

    /// The `answer` to a `prompt`, of which only the former counts.
    pub fn answering(prompt: &[u32], answer: &[u32]) -> Self {
        let counts = (0..prompt.len() + answer.len()).map(|index| index >= prompt.len());
        Self { ids: [prompt, answer].concat(), counts: counts.collect() }
    }

    /// One whose inputs are the `prompt`, since those are all of a sample but its last token.
    pub(super) fn of_prompt(prompt: Vec<u32>) -> Self {
        Self::answering(&prompt, &[0])
    }

    /// The number of predictions that count.
    pub fn counted(&self) -> usize {
        self.counts.iter().skip(1).filter(|&&counts| counts).count()
    }

    /// The runs of tokens that count or do not, each with which it is.
    pub fn stretches(&self) -> impl Iterator<Item = (&[u32], bool)> {
        let mut rest = self.ids.as_slice();
        self.counts
            .chunk_by(|a, b| a == b)
            .map_while(move |run| Some((rest.split_off(..run.len())?, run[0])))
    }

    pub(super) fn truncate(&mut self, len: usize) {
        self.ids.truncate(len);
        self.counts.truncate(len);
    }
}

/// Rows of one sample or more, as [`Decoder::loss`](crate::decoder::Decoder::loss) takes them.
///
/// It stays on the host, where the decoder lays out its attention and picks the positions that count.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TokenBatch {
    /// Each sample but its last token.
    pub inputs: Tokens,
    /// The token after each, or -100 where that does not count.
    pub next: Tensor,
    /// The number of predictions that count.
    pub counted: usize,
    /// The number of inputs that are not padding.
    pub tokens: usize,
    /// For [prompts](super::Corpus::of_prompts), the row of the file that each is from. Rewards read those.
    pub records: Vec<Value>,
}

impl TokenBatch {
    /// Puts the samples of each row one after the other, and pads the rows at their ends.
    pub fn new(rows: Vec<Vec<Sample>>) -> Result<Self> {
        let inputs_of = |sample: &Sample| sample.ids.len().saturating_sub(1);
        let lengths: Vec<usize> = rows.iter().map(|row| row.iter().map(inputs_of).sum()).collect();
        let longest = lengths.iter().copied().max().unwrap_or(0);
        let mut ids = Vec::new();
        let mut segments = Vec::new();
        let mut next = Vec::new();
        for (index, row) in rows.iter().enumerate() {
            for (segment, sample) in (1u32..).zip(row) {
                if sample.ids.len() != sample.counts.len() {
                    return Err(Error::Data("a sample needs one of `counts` for each id".into()));
                }
                for (pair, &counts) in sample.ids.windows(2).zip(sample.counts.iter().skip(1)) {
                    ids.push(pair[0]);
                    segments.push(segment);
                    next.push(if counts { pair[1].into() } else { IGNORED });
                }
            }
            let end = (index + 1) * longest;
            ids.resize(end, 0);
            segments.resize(end, 0);
            next.resize(end, IGNORED);
        }
        let shape = (rows.len(), longest);
        let inputs = Tokens::new(&Tensor::from_vec(ids, shape, &Device::Cpu)?);
        Ok(Self {
            inputs: inputs.with_segments(&Tensor::from_vec(segments, shape, &Device::Cpu)?),
            next: Tensor::from_vec(next, shape, &Device::Cpu)?,
            counted: rows.iter().flatten().map(Sample::counted).sum(),
            tokens: lengths.iter().sum(),
            records: Vec::new(),
        })
    }

    /// A batch whose inputs are these `prompts`, one in a row.
    pub fn of_prompts(prompts: Vec<Vec<u32>>) -> Result<Self> {
        Self::new(prompts.into_iter().map(|prompt| vec![Sample::of_prompt(prompt)]).collect())
    }

    /// How many predictions count in each sample, as (rows, samples in a row) of f32.
    pub fn counted_by_sample(&self) -> Result<Tensor> {
        self.inputs.sums_by_document(&self.next.ne(IGNORED)?.to_dtype(DType::F32)?)
    }

    /// The inputs of each row, without padding.
    pub fn prompts(&self) -> Result<Vec<Vec<u32>>> {
        let mut rows = self.inputs.ids.to_vec2::<u32>()?;
        if let Some(segments) = &self.inputs.segments {
            for (row, segments) in rows.iter_mut().zip(segments.to_vec2::<u32>()?) {
                row.truncate(segments.iter().filter(|&&segment| segment > 0).count());
            }
        }
        Ok(rows)
    }
}

impl Collate for Sample {
    type Batch = TokenBatch;

    fn collate(samples: Vec<Self>) -> Result<TokenBatch> {
        TokenBatch::new(samples.into_iter().map(|sample| vec![sample]).collect())
    }
}

impl Batch for TokenBatch {
    fn size(&self) -> usize {
        self.next.size()
    }

    fn tensors_mut(&mut self) -> Vec<&mut Tensor> {
        [&mut self.inputs.ids, &mut self.next]
            .into_iter()
            .chain(&mut self.inputs.segments)
            .collect()
    }

    fn move_to(&mut self, _: &Device) -> Result<()> {
        Ok(())
    }
}
