//! Which blocks a step or a hook holds, and which it is likely to ask for next.

use std::collections::HashMap;

use candle_lightning::nn::sharding::Access;

use super::blocks::BlockSet;

/// What followed each two requests the last time. One would not tell the forward pass from the backward pass.
pub(super) type History = HashMap<[BlockSet; 2], BlockSet>;

pub(super) struct Holdings {
    pub access: Access,
    /// Those of the blocks that are running, from the outermost.
    pub entered: Vec<BlockSet>,
    /// The latest two requests. The earlier one stays for code that combines the weights of two blocks.
    latest: [BlockSet; 2],
}

impl Holdings {
    pub fn new(access: Access) -> Self {
        Self { access, entered: Vec::new(), latest: Default::default() }
    }

    pub fn held(&self) -> impl Iterator<Item = usize> {
        self.entered.iter().chain(&self.latest).flatten().copied()
    }

    /// Only a step reads ahead: a hook may change the weights meanwhile.
    pub fn expected(&self, history: &History) -> impl Iterator<Item = usize> {
        let next = history.get(&self.latest).filter(|_| self.access == Access::Step);
        next.cloned().into_iter().flatten()
    }

    /// Returns whether that takes a round. The answer ignores the `history`, so that a resumed run has the same rounds, and
    /// sums its gradients in the same order.
    pub fn request(&mut self, blocks: BlockSet, history: &mut History) -> bool {
        if blocks.is_subset(&self.latest[1]) {
            return false;
        }
        let next = [self.latest[1].clone(), blocks.clone()];
        let earlier = std::mem::replace(&mut self.latest, next);
        if self.access == Access::Step {
            history.insert(earlier, blocks);
        }
        true
    }
}
