//! Scaled dot-product attention on dense (batch, heads, tokens, depth) arrays.
//!
//! Unless they are few, scores exist for one block of queries at a time and the backward pass computes
//! them again, so memory grows with the number of tokens and not with its square.

use std::cell::LazyCell;
use std::ops::Range;

use super::{Attend, Layout, Sizes, bias_strides};
use crate::backend::cpu::{Packed, has_ipu_rules};
use crate::ops::prelude::cpu::*;
use crate::ops::softmax::cpu::{softmax, softmax_backward};

const QUERY_BLOCK: usize = 96;

/// Up to this many keys times their depth stay in L2 when they are packed.
const MOST_PACKED: usize = 1 << 16;

impl<T: Real, E: Element<Sum = T>> Kernel<Cpu<E>> for Attend {
    /// The weights before dropout, if they are few.
    type Saved = Option<Vec<T>>;

    fn supports(&self, call: &Call<Cpu<E>>) -> bool {
        self.layout == Layout::ByHead && self.has_kernels(&call.wanted)
    }

    fn forward(&self, call: &Call<Cpu<E>>) -> Result<(Vec<T>, Self::Saved)> {
        let qkv = [call.tensor(0)?, call.tensor(1)?, call.tensor(2)?];
        self.with_operands(qkv, call.wide_tensor(self.bias())?, |operands: Operands<E>| {
            operands.forward(operands.weights_worth_keeping().filter(|_| call.wanted.any()))
        })
    }

    fn backward(&self, few: &Self::Saved, dy: Gradient, back: &mut Backward<Cpu<E>>) -> Result<()> {
        let dy = dy.into_vec::<T>()?;
        let qkv = [0, 1, 2].map(|input| back.tensor(input));
        let gradients =
            self.with_operands(qkv, back.optional(self.bias()), |operands: Operands<E>| {
                operands.backward(&dy, few.as_deref())
            })?;
        (0..).zip(gradients).try_for_each(|(input, gradient)| back.give(input, || gradient))
    }

    fn footprint(&self, weights: &Self::Saved) -> Footprint {
        let Sizes { batch, heads, queries, keys, depth, value_depth, .. } = self.sizes;
        // A causal mask spares each block of queries the keys that come after its last.
        let hidden = if self.visibility.ahead == 0 {
            queries.saturating_sub(QUERY_BLOCK).min(keys) / 2
        } else {
            0
        };
        Footprint {
            saved_bytes: weights.as_deref().map_or(0, size_of_val),
            ..product_footprint::<T>([batch * heads * queries, depth + value_depth, keys - hidden])
        }
    }
}

struct Operands<'a, E: Element> {
    op: &'a Attend,
    q: &'a [E],
    k: &'a [E],
    v: &'a [E],
    /// Rows to add to the scores, and their strides by batch, head and query.
    bias: Option<(&'a [E::Sum], [usize; 3])>,
}

impl Attend {
    fn with_operands<E: Element, R>(
        &self,
        [q, k, v]: [&Tensor; 3],
        bias: Option<&Tensor>,
        f: impl FnOnce(Operands<E>) -> R,
    ) -> Result<R> {
        let rows = bias.map(elements).transpose()?;
        let bias = rows.as_deref().zip(bias.map(bias_strides));
        Ok(f(Operands { op: self, q: &elements(q)?, k: &elements(k)?, v: &elements(v)?, bias }))
    }
}

/// Some queries of one head, which is numbered across the batch, and the keys they can see.
struct Block {
    head: usize,
    queries: Range<usize>,
    keys: Range<usize>,
    /// Of the scores: padded to whole vectors.
    stride: usize,
}

/// The keys or the values of one head, or their transpose, as the right operand of its blocks' products.
struct Keyed<'a, T: Real> {
    matrix: Matrix<'a, T>,
    is_transposed: bool,
    /// If there are enough blocks to repay that.
    packed: Option<Packed<T>>,
}

impl<T: Real> Keyed<'_, T> {
    /// Writes to `out` the product of `left` with the part that belongs to these `keys`.
    fn multiply(&self, left: Matrix<T>, keys: Range<usize>, out: (&mut [T], usize)) {
        let packed = self.packed.as_ref().filter(|_| keys.start == 0);
        let right = if self.is_transposed {
            self.matrix.col_range(keys)
        } else {
            self.matrix.row_range(keys)
        };
        match packed {
            Some(packed) => packed.multiply_corner(left, right.cols().len(), out, Start::Zero),
            None => gemm(left, right, out, Start::Zero),
        }
    }
}

impl<T: Real, E: Element<Sum = T>> Operands<'_, E> {
    fn group(&self) -> usize {
        self.op.sizes.heads / self.op.sizes.kv_heads
    }

    /// The length of a head's weights, if they take no more memory than its inputs and output do.
    fn weights_worth_keeping(&self) -> Option<usize> {
        let Sizes { queries, keys, depth, value_depth, .. } = self.op.sizes;
        (keys <= 2 * (depth + value_depth)).then(|| queries * keys.next_multiple_of(16))
    }

    /// Where a block's weights are among its head's.
    fn place(&self, block: &Block) -> Range<usize> {
        let first = block.queries.start * self.op.sizes.keys.next_multiple_of(16);
        first..first + block.queries.len() * block.stride
    }

    fn visible_keys(&self, head: usize, query: usize) -> Range<usize> {
        self.op.visibility.keys_of(head / self.op.sizes.heads, query)
    }

    fn blocks(&self, head: usize) -> impl Iterator<Item = Block> {
        (0..self.op.sizes.queries).step_by(QUERY_BLOCK).map(move |first| {
            let queries = first..self.op.sizes.queries.min(first + QUERY_BLOCK);
            let start = self.visible_keys(head, first).start;
            let keys = start..self.visible_keys(head, queries.end - 1).end.max(start + 1);
            Block { head, queries, stride: keys.len().next_multiple_of(16), keys }
        })
    }

    fn scratch(&self) -> Vec<T> {
        let Sizes { queries, keys, .. } = self.op.sizes;
        vec![T::zero(); QUERY_BLOCK.min(queries) * keys.next_multiple_of(16)]
    }

    fn query_rows<'b>(
        &self,
        block: &Block,
        all: &'b [impl Element<Sum = T>],
        depth: usize,
    ) -> Matrix<'b, T> {
        let first = block.head * self.op.sizes.queries + block.queries.start;
        Matrix::dense(&all[first * depth..], block.queries.len(), depth)
    }

    /// A head of `all` keys or values, which is numbered across the batch.
    fn keyed<'b>(&self, all: &'b [E], kv_head: usize, is_transposed: bool) -> Keyed<'b, T> {
        let Sizes { batch, kv_heads, queries, keys, .. } = self.op.sizes;
        let len = all.len() / (batch * kv_heads);
        let matrix = Matrix::dense(&all[kv_head * len..], keys, len / keys);
        let matrix = if is_transposed { matrix.t() } else { matrix };
        let is_reused = self.group() * queries > 2 * QUERY_BLOCK && len <= MOST_PACKED;
        let packed = (is_reused && !has_ipu_rules()).then(|| Packed::new(matrix));
        Keyed { matrix, is_transposed, packed }
    }

    /// Writes the block's attention weights, before dropout, with zeros in the padding.
    fn probabilities(&self, block: &Block, keys: &Keyed<T>, scores: &mut [T]) {
        let Sizes { heads, depth, .. } = self.op.sizes;
        let q = self.query_rows(block, self.q, depth);
        keys.multiply(q, block.keys.clone(), (scores, block.stride));
        let (sample, head) = (block.head / heads, block.head % heads);
        simd!(T, |s| for (query, row) in block.rows(scores) {
            let own = self.visible_keys(block.head, query);
            let [hidden, visible] = [own.start, own.end].map(|key| key - block.keys.start);
            let scale = Vector::splat(s, T::from_f64(self.op.scale));
            let bias = self.bias.map(|(bias, [by_batch, by_head, by_query])| {
                &bias[sample * by_batch + head * by_head + query * by_query + block.keys.start..]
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
            row[..hidden].fill(T::from_f64(f64::NEG_INFINITY));
            softmax(s, row, T::zero());
        });
    }

    fn drop_out(&self, block: &Block, scores: &mut [T]) {
        let Some(mask) = self.op.dropout else { return };
        let Sizes { queries, keys, .. } = self.op.sizes;
        for (query, row) in block.rows(scores) {
            let first = (block.head * queries + query) * keys + block.keys.start;
            mask.apply_serial(&mut row[..block.keys.len()], first);
        }
    }

    fn head_cost(&self) -> usize {
        let Sizes { queries, keys, depth, value_depth, .. } = self.op.sizes;
        queries * keys * (4 + (depth + value_depth) / FMAS_PER_OPERATION)
    }

    /// The output and, given their length for a head, the weights before dropout.
    fn forward(&self, keep: Option<usize>) -> (Vec<T>, Option<Vec<T>>) {
        let Sizes { batch, heads, queries, value_depth, .. } = self.op.sizes;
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
            let mut shared = None;
            for (index, y) in y.chunks_mut(head_len).enumerate() {
                let head = task * per_task + index;
                let kv_head = head / self.group();
                shared.take_if(|_| head.is_multiple_of(self.group()));
                let [keys, values] = shared.get_or_insert_with(|| {
                    [self.keyed(self.k, kv_head, true), self.keyed(self.v, kv_head, false)]
                });
                for block in self.blocks(head) {
                    self.probabilities(&block, keys, &mut scores);
                    if let Some((kept, len)) = kept.as_mut().zip(keep) {
                        let place = self.place(&block);
                        kept[index * len..][place.clone()].copy_from_slice(&scores[..place.len()]);
                    }
                    self.drop_out(&block, &mut scores);
                    let out = (&mut y[block.queries.start * value_depth..], value_depth);
                    values.multiply(block.matrix(&scores), block.keys.clone(), out);
                }
            }
        });
        (y, kept)
    }

    /// The gradients of the queries, the keys and the values.
    fn backward(&self, dy: &[T], kept: Option<&[T]>) -> [Vec<T>; 3] {
        let Sizes { batch, kv_heads, queries, keys, depth, value_depth, .. } = self.op.sizes;
        let group = self.group();
        let lens = [self.group() * queries * depth, keys * depth, keys * value_depth];
        let per_task = parallel::items_per_task(batch * kv_heads, group * self.head_cost());
        let [mut dq, mut dk, mut dv] = lens.map(|len| unfilled(batch * kv_heads * len));
        let keyed = dk.chunks_mut(per_task * lens[1]).zip(dv.chunks_mut(per_task * lens[2]));
        let parts = dq.chunks_mut(per_task * lens[0]).zip(keyed).enumerate();
        parallel::for_each_part(parts, |(task, (dq, (dk, dv)))| {
            let mut scratch = [self.scratch(), self.scratch()];
            let keyed = dk.chunks_mut(lens[1]).zip(dv.chunks_mut(lens[2]));
            for (kv_head, (dq, (dk, dv))) in
                (task * per_task..).zip(dq.chunks_mut(lens[0]).zip(keyed))
            {
                dk.fill(T::zero());
                dv.fill(T::zero());
                let factors =
                    [self.keyed(self.v, kv_head, true), self.keyed(self.k, kv_head, false)];
                let transposed_keys = LazyCell::new(|| self.keyed(self.k, kv_head, true));
                for (head, dq) in (kv_head * group..).zip(dq.chunks_mut(queries * depth)) {
                    for block in self.blocks(head) {
                        let dq = &mut dq[block.queries.start * depth..];
                        match kept.zip(self.weights_worth_keeping()) {
                            Some((kept, len)) => {
                                let weights = &kept[head * len..][self.place(&block)];
                                scratch[0][..weights.len()].copy_from_slice(weights);
                            }
                            None => self.probabilities(&block, &transposed_keys, &mut scratch[0]),
                        }
                        self.backward_block(&block, dy, &factors, &mut scratch, [dq, dk, dv]);
                    }
                }
            }
        });
        [dq, dk, dv]
    }

    fn backward_block(
        &self,
        block: &Block,
        dy: &[T],
        [transposed_values, keys]: &[Keyed<T>; 2],
        [weights, d_scores]: &mut [Vec<T>; 2],
        [dq, dk, dv]: [&mut [T]; 3],
    ) {
        let Sizes { depth, value_depth, .. } = self.op.sizes;
        let dy = self.query_rows(block, dy, value_depth);
        transposed_values.multiply(dy, block.keys.clone(), (d_scores, block.stride));
        self.drop_out(block, d_scores);
        let rows = weights.chunks_exact(block.stride).zip(block.rows(d_scores));
        simd!(T, |s| for (weights, (_, row)) in rows {
            spans!(s, T, row.len(), |at| at
                .store(row, at.up_to(block.keys.len()).pad(at.load(row), 0.)));
            softmax_backward(s, weights, row, T::from_f64(self.op.scale));
        });
        self.drop_out(block, weights);
        let (dk, dv) =
            (&mut dk[block.keys.start * depth..], &mut dv[block.keys.start * value_depth..]);
        gemm(block.matrix(weights).t(), dy, (dv, value_depth), Start::Output);
        let d_scores = block.matrix(d_scores);
        keys.multiply(d_scores, block.keys.clone(), (dq, depth));
        gemm(d_scores.t(), self.query_rows(block, self.q, depth), (dk, depth), Start::Output);
    }
}

impl Block {
    /// Each query with its row of the `scores`.
    #[inline(always)]
    fn rows<'a, T>(&self, scores: &'a mut [T]) -> impl Iterator<Item = (usize, &'a mut [T])> {
        self.queries.clone().zip(scores.chunks_exact_mut(self.stride))
    }

    fn matrix<'a, T: Real>(&self, scores: &'a [T]) -> Matrix<'a, T> {
        Matrix::with_stride(scores, self.queries.len(), self.keys.len(), self.stride)
    }
}
