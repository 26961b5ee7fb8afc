//! Summing whole gradients into shares, as they arise.

use std::collections::BTreeSet;
use std::sync::Arc;

use candle_lightning::Result;
use candle_lightning::nn::Gradients;
use candle_lightning::nn::flat::{self, Blend, Exchange, Piece};
use candle_lightning::strategy::{Bucket, Group, Pending};

/// Parameters by their positions.
pub(super) type Positions = BTreeSet<usize>;

pub(super) struct Sums {
    group: Group,
    /// By device, what the backward passes are adding to. There are none while no task runs.
    pub sources: Vec<Arc<Gradients>>,
    /// By device, its share of all that has been sent in this turn.
    pub shares: Vec<Gradients>,
    under_way: Option<Scatter>,
}

/// The gradients of one round.
struct Scatter {
    positions: Positions,
    exchanges: Vec<(Bucket, Pending)>,
}

impl Sums {
    pub fn new(group: Group) -> Self {
        Self { group, sources: Vec::new(), shares: Vec::new(), under_way: None }
    }

    /// Forgets what a turn that failed has left, and sums into these `shares` from now on.
    pub fn restart(&mut self, shares: Vec<Gradients>) {
        self.under_way = None;
        self.shares = shares;
    }

    /// The parameters that have a gradient here which has not been sent. More may follow, as for a tied weight. Sparse
    /// ones are left to the reduction, which sends only their rows.
    pub fn unsent(&self) -> Positions {
        let held = self.sources.iter().flat_map(|set| (0..set.len()).filter(|&at| set.has(at)));
        held.filter(|&at| !self.sources[0].parameter(at).is_sparse()).collect()
    }

    /// Starts to sum the gradients at these `positions` over the group, with zeros for any that this process lacks.
    pub fn start(&mut self, positions: Positions) -> Result<()> {
        if positions.is_empty() {
            return Ok(());
        }
        let parameters: Vec<_> =
            positions.iter().map(|&at| (at, self.shares[0].parameter(at))).collect();
        let tensors =
            parameters.iter().map(|(at, parameter)| (*at, parameter.variable().as_tensor()));
        let mut exchanges = Vec::new();
        for bucket in Bucket::of_shares(tensors, &self.group) {
            let mut buffers = Vec::new();
            for local in 0..self.shares.len() {
                let buffer = self.group.buffer(local, bucket.floats())?;
                match self.sources.get(local) {
                    Some(source) => source.pack(&bucket.pieces(), &buffer)?,
                    None => flat::blend_all(&[Blend::scale(&buffer, 0.)])?,
                }
                buffers.push(buffer);
            }
            exchanges.push((bucket, self.group.start(Exchange::ReduceScatter, buffers)?));
        }
        for source in &self.sources {
            positions.iter().for_each(|&position| source.release(position));
        }
        self.under_way = Some(Scatter { positions, exchanges });
        Ok(())
    }

    /// Adds to the shares what has been sent. It must precede the next [`Self::start`].
    pub fn finish(&mut self) -> Result<()> {
        let Some(Scatter { positions, exchanges }) = self.under_way.take() else { return Ok(()) };
        for (bucket, exchange) in exchanges {
            for (local, (share, buffer)) in
                self.shares.iter_mut().zip(exchange.finish()?).enumerate()
            {
                // A device whose share of a parameter is empty must still know that this has a gradient.
                let own = positions.iter().map(|&position| (position, share.elements(position)));
                let empty = own.filter(|(_, elements)| elements.is_empty());
                let empty =
                    empty.map(|(position, elements)| Piece { position, elements, in_buffer: 0..0 });
                let pieces: Vec<_> =
                    bucket.pieces_of(self.group.member(local).index).chain(empty).collect();
                share.add_packed(&pieces, &buffer)?;
            }
        }
        Ok(())
    }
}
