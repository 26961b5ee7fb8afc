//! Scaled dot-product attention on dense (batch, heads, tokens, depth) arrays.
//!
//! Unless they are few, scores exist for one block of queries at a time and the backward pass computes
//! them again, so memory grows with the number of tokens and not with its square.

use std::ops::Range;

use super::dropout::DropMask;
use super::gemm::{FMAS_PER_OPERATION, Matrix, Start, gemm};
use super::simd::{Real, Vector, simd, spans};
use super::softmax::{softmax, softmax_backward};
use super::unfilled;
use crate::parallel;

const QUERY_BLOCK: usize = 96;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Sizes {
    pub batch: usize,
    pub heads: usize,
    /// Heads of the keys and values; each serves `heads / kv_heads` heads of the queries.
    pub kv_heads: usize,
    pub queries: usize,
    pub keys: usize,
    pub depth: usize,
    pub value_depth: usize,
}

pub(crate) struct Attention<'a, T> {
    pub sizes: Sizes,
    pub q: &'a [T],
    pub k: &'a [T],
    pub v: &'a [T],
    /// Rows to add to the scores, and their strides by batch, head and query.
    pub bias: Option<(&'a [T], [usize; 3])>,
    pub scale: f64,
    pub causal: bool,
    pub dropout: Option<DropMask>,
}

/// Some queries of one head, which is numbered across the batch, and the keys they can see.
struct Block {
    head: usize,
    queries: Range<usize>,
    keys: usize,
    /// Of the scores: padded to whole vectors.
    stride: usize,
}

impl<T: Real> Attention<'_, T> {
    fn group(&self) -> usize {
        self.sizes.heads / self.sizes.kv_heads
    }

    /// The length of a head's weights, if they take no more memory than its inputs and output do.
    pub fn weights_worth_keeping(&self) -> Option<usize> {
        let Sizes { queries, keys, depth, value_depth, .. } = self.sizes;
        (keys <= 2 * (depth + value_depth)).then(|| queries * keys.next_multiple_of(16))
    }

    /// Where a block's weights are among its head's.
    fn place(&self, block: &Block) -> Range<usize> {
        let first = block.queries.start * self.sizes.keys.next_multiple_of(16);
        first..first + block.queries.len() * block.stride
    }

    /// A causal mask lines the last query up with the last key, as a key-value cache needs.
    fn visible_keys(&self, query: usize) -> usize {
        let Sizes { queries, keys, .. } = self.sizes;
        if self.causal { (keys + query + 1).saturating_sub(queries) } else { keys }
    }

    fn blocks(&self, head: usize) -> impl Iterator<Item = Block> {
        (0..self.sizes.queries).step_by(QUERY_BLOCK).map(move |first| {
            let queries = first..self.sizes.queries.min(first + QUERY_BLOCK);
            let keys = self.visible_keys(queries.end - 1).max(1);
            Block { head, queries, keys, stride: keys.next_multiple_of(16) }
        })
    }

    fn scratch(&self) -> Vec<T> {
        vec![T::zero(); QUERY_BLOCK.min(self.sizes.queries) * self.sizes.keys.next_multiple_of(16)]
    }

    fn query_rows<'b>(&self, block: &Block, all: &'b [T], depth: usize) -> Matrix<'b, T> {
        let first = block.head * self.sizes.queries + block.queries.start;
        Matrix::dense(&all[first * depth..], block.queries.len(), depth)
    }

    fn key_rows<'b>(&self, block: &Block, all: &'b [T], depth: usize) -> Matrix<'b, T> {
        Matrix::dense(
            &all[block.head / self.group() * self.sizes.keys * depth..],
            block.keys,
            depth,
        )
    }

    /// Writes the block's attention weights, before dropout, with zeros in the padding.
    fn probabilities(&self, block: &Block, scores: &mut [T]) {
        let Sizes { heads, depth, .. } = self.sizes;
        let q = self.query_rows(block, self.q, depth);
        let k = self.key_rows(block, self.k, depth);
        gemm(q, k.t(), (scores, block.stride), Start::Zero);
        simd!(T, |s| for (query, row) in
            block.queries.clone().zip(scores.chunks_exact_mut(block.stride))
        {
            let visible = self.visible_keys(query);
            let scale = Vector::splat(s, T::from_f64(self.scale));
            let bias = self.bias.map(|(bias, [by_batch, by_head, by_query])| {
                &bias[block.head / heads * by_batch
                    + block.head % heads * by_head
                    + query * by_query..]
            });
            // Whole vectors are stored, since reading one back after a partial store would stall.
            spans!(s, T, row.len(), |at| {
                let seen = at.up_to(visible);
                let score = at.load(row) * scale;
                let score = match bias {
                    Some(bias) if at.start < visible => score + seen.load(bias),
                    _ => score,
                };
                at.store(row, seen.pad(score, f64::NEG_INFINITY));
            });
            softmax(s, row, T::zero());
        });
    }

    fn drop_out(&self, block: &Block, scores: &mut [T]) {
        let Some(mask) = self.dropout else { return };
        for (query, row) in block.queries.clone().zip(scores.chunks_exact_mut(block.stride)) {
            mask.apply_serial(
                &mut row[..block.keys],
                (block.head * self.sizes.queries + query) * self.sizes.keys,
            );
        }
    }

    fn head_cost(&self) -> usize {
        let Sizes { queries, keys, depth, value_depth, .. } = self.sizes;
        queries * keys * (4 + (depth + value_depth) / FMAS_PER_OPERATION)
    }

    /// The output and, given their length for a head, the weights before dropout.
    pub fn forward(&self, keep: Option<usize>) -> (Vec<T>, Option<Vec<T>>) {
        let Sizes { batch, heads, queries, value_depth, .. } = self.sizes;
        let head_len = queries * value_depth;
        let per_task = parallel::items_per_task(batch * heads, self.head_cost());
        let mut y = unfilled(batch * heads * head_len);
        let mut kept = keep.map(|len| unfilled(batch * heads * len));
        let mut kept_by_task =
            kept.iter_mut().zip(keep).flat_map(|(kept, len)| kept.chunks_mut(per_task * len));
        let tasks =
            y.chunks_mut(per_task * head_len).enumerate().map(|task| (task, kept_by_task.next()));
        parallel::for_each_part(tasks, |((task, y), mut kept)| {
            let mut scores = self.scratch();
            for (index, y) in y.chunks_mut(head_len).enumerate() {
                for block in self.blocks(task * per_task + index) {
                    self.probabilities(&block, &mut scores);
                    if let Some((kept, len)) = kept.as_mut().zip(keep) {
                        let place = self.place(&block);
                        kept[index * len..][place.clone()].copy_from_slice(&scores[..place.len()]);
                    }
                    self.drop_out(&block, &mut scores);
                    let out = (&mut y[block.queries.start * value_depth..], value_depth);
                    gemm(
                        block.matrix(&scores),
                        self.key_rows(&block, self.v, value_depth),
                        out,
                        Start::Zero,
                    );
                }
            }
        });
        (y, kept)
    }

    /// The gradients of the queries, the keys and the values.
    pub fn backward(&self, dy: &[T], kept: Option<&[T]>) -> [Vec<T>; 3] {
        let Sizes { batch, kv_heads, queries, keys, depth, value_depth, .. } = self.sizes;
        let group = self.group();
        let lens = [self.group() * queries * depth, keys * depth, keys * value_depth];
        let per_task = parallel::items_per_task(batch * kv_heads, group * self.head_cost());
        let [mut dq, mut dk, mut dv] = lens.map(|len| unfilled(batch * kv_heads * len));
        let keyed = dk.chunks_mut(per_task * lens[1]).zip(dv.chunks_mut(per_task * lens[2]));
        parallel::for_each_part(
            dq.chunks_mut(per_task * lens[0]).zip(keyed).enumerate(),
            |(task, (dq, (dk, dv)))| {
                let mut scratch = [self.scratch(), self.scratch()];
                let keyed = dk.chunks_mut(lens[1]).zip(dv.chunks_mut(lens[2]));
                for (kv_head, (dq, (dk, dv))) in
                    (task * per_task..).zip(dq.chunks_mut(lens[0]).zip(keyed))
                {
                    dk.fill(T::zero());
                    dv.fill(T::zero());
                    for (head, dq) in (kv_head * group..).zip(dq.chunks_mut(queries * depth)) {
                        for block in self.blocks(head) {
                            let dq = &mut dq[block.queries.start * depth..];
                            match kept.zip(self.weights_worth_keeping()) {
                                Some((kept, len)) => {
                                    let weights = &kept[head * len..][self.place(&block)];
                                    scratch[0][..weights.len()].copy_from_slice(weights);
                                }
                                None => self.probabilities(&block, &mut scratch[0]),
                            }
                            self.backward_block(&block, dy, &mut scratch, [dq, dk, dv]);
                        }
                    }
                }
            },
        );
        [dq, dk, dv]
    }

    fn backward_block(
        &self,
        block: &Block,
        dy: &[T],
        [weights, d_scores]: &mut [Vec<T>; 2],
        [dq, dk, dv]: [&mut [T]; 3],
    ) {
        let Sizes { depth, value_depth, .. } = self.sizes;
        let dy = self.query_rows(block, dy, value_depth);
        gemm(
            dy,
            self.key_rows(block, self.v, value_depth).t(),
            (d_scores, block.stride),
            Start::Zero,
        );
        self.drop_out(block, d_scores);
        let len = block.queries.len() * block.stride;
        simd!(T, |s| for (weights, row) in
            weights.chunks_exact(block.stride).zip(d_scores[..len].chunks_exact_mut(block.stride))
        {
            spans!(s, T, row.len(), |at| at.store(row, at.up_to(block.keys).pad(at.load(row), 0.)));
            softmax_backward(s, weights, row, T::from_f64(self.scale));
        });
        self.drop_out(block, weights);
        gemm(block.matrix(weights).t(), dy, (dv, value_depth), Start::Output);
        let d_scores = block.matrix(d_scores);
        gemm(d_scores, self.key_rows(block, self.k, depth), (dq, depth), Start::Zero);
        gemm(d_scores.t(), self.query_rows(block, self.q, depth), (dk, depth), Start::Output);
    }
}

impl Block {
    fn matrix<'a, T: Real>(&self, scores: &'a [T]) -> Matrix<'a, T> {
        Matrix::with_stride(scores, self.queries.len(), self.keys, self.stride)
    }
}
