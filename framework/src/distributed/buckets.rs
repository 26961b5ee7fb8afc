//! Tensors packed into buffers of a good size.

use std::ops::Range;

use candle_core::Tensor;

use super::{Group, Pending};
use crate::Result;
use crate::nn::flat::{self, Exchange, Piece};
use crate::nn::sharding::Member;

/// The floats in a bucket of shards: 64 MiB, which fill the fastest link, and are little beside a model that needs shards.
const SHARDED_FLOATS: usize = 1 << 24;

/// Where some tensors lie in a buffer of f32, which has a row for each member that has a share of them. Tensors of other
/// types lie there as their bytes.
#[derive(Clone, Debug)]
pub struct Bucket {
    spans: Vec<Span>,
    rows: usize,
    row_len: usize,
}

/// The same part of every member's share of one tensor.
#[derive(Clone, Debug)]
struct Span {
    position: usize,
    tensor_len: usize,
    in_share: Range<usize>,
    in_row: Range<usize>,
}

/// In floats of a row.
#[derive(Clone, Copy)]
pub(super) struct Sizes {
    /// A bucket is closed once it has this many.
    pub full: usize,
    /// A longer share is cut up.
    pub span: usize,
}

impl Bucket {
    /// Buckets for the shares that the members of a `group` have of these `tensors`, which come with their positions. Only
    /// their shapes and types are read.
    pub fn of_shares<'a>(
        tensors: impl IntoIterator<Item = (usize, &'a Tensor)>,
        group: &Group,
    ) -> Vec<Self> {
        let floats = Member::share_len(SHARDED_FLOATS, group.size());
        Self::plan(tensors, group.size(), Sizes { full: floats, span: floats })
    }

    pub(super) fn plan<'a>(
        tensors: impl IntoIterator<Item = (usize, &'a Tensor)>,
        rows: usize,
        sizes: Sizes,
    ) -> Vec<Self> {
        let mut buckets: Vec<Self> = Vec::new();
        for (position, tensor) in tensors {
            let share_len = Member::share_len(tensor.elem_count(), rows);
            for start in (0..share_len).step_by(sizes.span) {
                if buckets.last().is_none_or(|last| last.row_len >= sizes.full) {
                    buckets.push(Self { spans: Vec::new(), rows, row_len: 0 });
                }
                let open = buckets.last_mut().expect("there is one by now");
                let in_share = start..share_len.min(start + sizes.span);
                let floats = in_share.len() * tensor.dtype().size_in_bytes() / size_of::<f32>();
                let in_row = open.row_len..open.row_len + floats;
                open.row_len = Member::share_len(in_row.end, 1);
                open.spans.push(Span {
                    position,
                    tensor_len: tensor.elem_count(),
                    in_share,
                    in_row,
                });
            }
        }
        buckets
    }

    /// The floats in all of its rows.
    pub fn floats(&self) -> usize {
        self.rows * self.row_len
    }

    /// What lies in the row of the member with this number.
    pub fn pieces_of(&self, row: usize) -> impl Iterator<Item = Piece> {
        self.spans.iter().filter_map(move |span| {
            let share = Member { index: row, count: self.rows }.share(span.tensor_len);
            let elements =
                share.start + span.in_share.start..share.end.min(share.start + span.in_share.end);
            // The last share of a tensor may end within a float.
            let floats = (elements.len() * span.in_row.len()).div_ceil(span.in_share.len());
            let start = row * self.row_len + span.in_row.start;
            let in_buffer = start..start + floats;
            (!elements.is_empty()).then_some(Piece { position: span.position, elements, in_buffer })
        })
    }

    /// What lies in all rows.
    pub fn pieces(&self) -> Vec<Piece> {
        (0..self.rows).flat_map(|row| self.pieces_of(row)).collect()
    }

    /// Starts to gather everyone's shares. `own` gives the values of a piece on this process's device of some number.
    pub fn start_gathering(
        &self,
        group: &Group,
        own: impl Fn(usize, &Piece) -> Result<Tensor>,
    ) -> Result<Pending> {
        let mut buffers = Vec::new();
        for local in 0..group.devices().len() {
            let buffer = group.buffer(local, self.floats())?;
            let pair =
                |piece: Piece| Ok((own(local, &piece)?, flat::view(&buffer, piece.in_buffer)?));
            let pairs = self.pieces_of(group.member(local).index).map(pair);
            flat::copy_all(&pairs.collect::<Result<Vec<_>>>()?)?;
            buffers.push(buffer);
        }
        group.start(Exchange::AllGather, buffers)
    }

    /// Copies what has been gathered into the `whole` tensor for each device and position.
    pub fn finish_gathering<'a>(
        &self,
        pending: Pending,
        whole: impl Fn(usize, usize) -> &'a Tensor,
    ) -> Result<()> {
        for (local, buffer) in pending.finish()?.iter().enumerate() {
            let pair = |Piece { position, elements, in_buffer }| {
                Ok((flat::view(buffer, in_buffer)?, flat::view(whole(local, position), elements)?))
            };
            flat::copy_all(&self.pieces().into_iter().map(pair).collect::<Result<Vec<_>>>()?)?;
        }
        Ok(())
    }
}
