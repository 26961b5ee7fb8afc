//! An update on the CPU: the locked tensors are cut into pieces for all threads.

use candle_core::Tensor;

use super::{Storage, Updater};
use crate::Result;
use crate::nn::{self, Gradients};
use crate::optim::reduce::Hands;
use crate::optim::slot::Slot;
use crate::optim::{Optimizer, Shard, UpdateStep};

/// What the pieces of a parameter have in common. Sums such as LAMB's norms run over one rule's pieces.
struct Rule<'a> {
    optimizer: &'a dyn Optimizer,
    step: UpdateStep,
    state_names: &'a [String],
    is_sharded: bool,
    /// Keys its stochastic rounding, which is the same on every replica.
    stream: u64,
}

struct Piece<'a> {
    rule: usize,
    /// Of its first element, within the parameter.
    offset: usize,
    shard: Shard<'a>,
}

impl Updater {
    pub(super) fn apply_in_place(
        &self,
        due: &[usize],
        sets: &mut [Gradients],
        global_step: usize,
    ) -> Result<()> {
        let mut sets: Vec<Vec<_>> = sets.iter_mut().map(|set| set.iter_mut().collect()).collect();
        let copies = self
            .slots(due)
            .flat_map(|(index, slot)| (0..slot.copies.len()).map(move |copy| (copy, index)));
        let gradients = copies.filter_map(|(copy, index)| sets[copy][index].take()).collect();
        let tensors: Vec<&Tensor> = self.slots(due).flat_map(|(_, slot)| slot.tensors()).collect();
        nn::with_slices_mut(&tensors, |slices| {
            let (rules, mut hands) = self.deal(self.slots(due), slices, gradients, global_step);
            self.update_pieces(&rules, &mut hands)
        })?
    }

    /// Cuts the slots' locked tensors and their gradients into pieces for the threads.
    fn deal<'s, 'a>(
        &'s self,
        slots: impl Iterator<Item = (usize, &'s Slot)>,
        slices: Vec<&'a mut [f32]>,
        gradients: Vec<&'a mut [f32]>,
        global_step: usize,
    ) -> (Vec<Rule<'s>>, Hands<Piece<'a>>) {
        let mut hands =
            Hands::for_elements(2 * gradients.iter().map(|gradient| gradient.len()).sum::<usize>());
        let (mut slices, mut gradients, mut rules) =
            (slices.into_iter(), gradients.into_iter(), Vec::new());
        for (index, slot) in slots {
            let step = self.step(slot);
            for (copy, owner) in slot.copies.iter().enumerate() {
                if copy == 0 || !slot.is_sharded {
                    let (optimizer, stream) = (
                        &*self.optimizers[slot.optimizer],
                        (global_step * self.slots.len() + index) as u64,
                    );
                    rules.push(Rule {
                        optimizer,
                        step,
                        state_names: &slot.state_names,
                        is_sharded: slot.is_sharded,
                        stream,
                    });
                }
                let (mut rest, mut end) =
                    ([slices.next(), gradients.next()].map(Option::unwrap_or_default), 0);
                for part in &owner.parts {
                    let (skipped, len) = (
                        part.range.start - std::mem::replace(&mut end, part.range.end),
                        hands.piece_len(part.range.len()),
                    );
                    let [weights, gradient] = rest.each_mut().map(|rest| {
                        let (own, later) =
                            std::mem::take(rest)[skipped..].split_at_mut(part.range.len());
                        *rest = later;
                        own.chunks_mut(len)
                    });
                    let mut state: Vec<_> = slices
                        .by_ref()
                        .take(part.state.len())
                        .map(|state| state.chunks_mut(len))
                        .collect();
                    hands.deal(weights.zip(gradient).enumerate().map(
                        |(piece, (weights, gradient))| {
                            let shard = Shard {
                                weights,
                                gradient,
                                state: state.iter_mut().flat_map(Iterator::next).collect(),
                            };
                            Piece {
                                rule: rules.len() - 1,
                                offset: part.range.start + piece * len,
                                shard,
                            }
                        },
                    ));
                }
            }
        }
        (rules, hands)
    }

    fn update_pieces(&self, rules: &[Rule], hands: &mut Hands<Piece>) -> Result<()> {
        let first_pass = |piece: &mut Piece| {
            let rule = &rules[piece.rule];
            let sums = rule.optimizer.update(&rule.step, &mut piece.shard);
            if sums.is_none() {
                self.storage.round(rule, piece);
            }
            Some((piece.rule, piece.offset, sums?))
        };
        let mut sums: Vec<_> = hands.run(first_pass).flatten().collect();
        if sums.is_empty()
            && !rules.iter().any(|rule| rule.is_sharded && self.storage.instances.count() > 1)
        {
            return Ok(());
        }
        // In a fixed order, so that every copy of a parameter gets the same totals.
        sums.sort_by_key(|&(rule, offset, _)| (rule, offset));
        let mut totals: Vec<Option<[f64; 2]>> = vec![None; rules.len()];
        for (rule, _, sums) in sums {
            let total = totals[rule].get_or_insert_default();
            *total = [total[0] + sums[0], total[1] + sums[1]];
        }
        let sharded = || (0..rules.len()).filter(|&rule| rules[rule].is_sharded);
        let over_instances = self
            .storage
            .add_up(sharded().map(|rule| totals[rule].unwrap_or_default()).collect())?;
        sharded()
            .zip(over_instances)
            .for_each(|(rule, total)| totals[rule] = totals[rule].and(Some(total)));
        let second_pass = |piece: &mut Piece| {
            if let (rule, Some(totals)) = (&rules[piece.rule], totals[piece.rule]) {
                rule.optimizer.finish(&rule.step, totals, &mut piece.shard);
                self.storage.round(rule, piece);
            }
        };
        hands.run(second_pass).for_each(drop);
        Ok(())
    }
}

impl Storage {
    fn round(&self, rule: &Rule, Piece { offset, shard, .. }: &mut Piece) {
        self.weights
            .map(|rounding| rounding.forked(rule.stream).apply_serial(shard.weights, *offset));
        for ((name, state), stream) in rule.state_names.iter().zip(&mut shard.state).zip(0..) {
            if self.half_state.contains(name) {
                self.state.forked(rule.stream).forked(stream).apply_serial(state, *offset);
            }
        }
    }
}
