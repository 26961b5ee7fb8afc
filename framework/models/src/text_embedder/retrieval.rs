//! How well anchors find their own texts among all of a validation set.

use std::collections::{BTreeMap, BTreeSet};

use candle_lightning::data::{Batch, Seen};
use candle_lightning::metrics::{Goal, Statistic};
use candle_lightning::nn::{context, ops, precision};
use candle_lightning::prelude::*;
use candle_lightning::typetag;
use serde::{Deserialize, Serialize};

use super::Texts;

/// The anchors whose similarities exist at a time.
const ANCHORS_AT_A_TIME: usize = 256;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) enum Score {
    /// The share of the anchors whose nearest text is one of their own.
    Accuracy,
    /// The normalised discounted gain of the ten nearest.
    Ndcg,
}

/// Texts go by the hashes of their tokens, so equal ones are one, and an anchor may have several of its own.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Retrieval {
    score: Score,
    /// Each with the hashes of its own texts.
    anchors: BTreeMap<u64, (Vec<f32>, BTreeSet<u64>)>,
    texts: BTreeMap<u64, Vec<f32>>,
}

impl Retrieval {
    /// The `embeddings` have a length of 1, and the order of the batch's texts.
    pub fn of(batch: &Texts, embeddings: &Tensor) -> Result<Self> {
        let hashes = Vec::from_iter(batch.by_column().iter().map(Seen::hash_of));
        let mut embedded =
            hashes.iter().copied().zip(embeddings.to_dtype(DType::F32)?.to_vec2::<f32>()?);
        let mut anchors = BTreeMap::<_, (_, BTreeSet<_>)>::new();
        for ((hash, embedding), &own) in
            embedded.by_ref().take(batch.size()).zip(&hashes[batch.size()..])
        {
            anchors.entry(hash).or_insert((embedding, BTreeSet::new())).1.insert(own);
        }
        Ok(Self { score: Score::Ndcg, anchors, texts: embedded.collect() })
    }

    pub fn scored_by(&self, score: Score) -> Self {
        Self { score, ..self.clone() }
    }

    fn mean_score(&self) -> Result<f64> {
        let matrix =
            |rows: Vec<&[f32]>| Tensor::from_vec(rows.concat(), (rows.len(), ()), &Device::Cpu);
        let texts = matrix(self.texts.values().map(Vec::as_slice).collect())?;
        let hashes = Vec::from_iter(self.texts.keys());
        let depth = match self.score {
            Score::Accuracy => 1,
            Score::Ndcg => 10.min(hashes.len()),
        };
        let gain = |rank: usize| (rank as f64 + 2.).log2().recip();
        let mut total = 0.;
        for anchors in Vec::from_iter(self.anchors.values()).chunks(ANCHORS_AT_A_TIME) {
            let embeddings = matrix(anchors.iter().map(|(embedding, _)| &embedding[..]).collect())?;
            let similarities =
                context::no_grad(|| precision::full(|| ops::matmul(&embeddings, &texts.t()?)))?;
            for ((_, own), similarities) in anchors.iter().zip(similarities.to_vec2::<f32>()?) {
                let mut ranked = Vec::from_iter(0..hashes.len());
                let by_nearness = |&a: &usize, &b: &usize| {
                    similarities[b].total_cmp(&similarities[a]).then(a.cmp(&b))
                };
                ranked.select_nth_unstable_by(depth - 1, by_nearness);
                ranked[..depth].sort_by(by_nearness);
                let found: f64 =
                    (0..depth).filter(|&rank| own.contains(hashes[ranked[rank]])).map(gain).sum();
                total += found / (0..depth.min(own.len())).map(gain).sum::<f64>();
            }
        }
        Ok(total / self.anchors.len() as f64)
    }
}

#[typetag::serde(name = "retrieval")]
impl Statistic for Retrieval {
    fn merge(&mut self, other: &Self) -> Result<()> {
        for (&hash, (embedding, own)) in &other.anchors {
            self.anchors
                .entry(hash)
                .or_insert_with(|| (embedding.clone(), BTreeSet::new()))
                .1
                .extend(own);
        }
        for (&hash, embedding) in &other.texts {
            self.texts.entry(hash).or_insert_with(|| embedding.clone());
        }
        Ok(())
    }

    fn value(&self) -> Option<f64> {
        self.mean_score().ok()
    }

    fn goal(&self) -> Option<Goal> {
        Some(Goal::Max)
    }
}
