//! Copying sums into the buffers that travel between devices, and back.

use std::ops::Range;

use candle_core::{Result, Tensor};

use super::Gradients;
use crate::backend::cpu::update::add_scaled;
use crate::backend::flat::{self, Blend};
use crate::backend::host;

/// Some elements of one of a list of tensors, and their place in a buffer.
#[derive(Clone, Debug)]
pub struct Piece {
    /// Which tensor, such as the position of a parameter.
    pub position: usize,
    /// Which of its elements.
    pub elements: Range<usize>,
    /// Where they are in the buffer.
    pub in_buffer: Range<usize>,
}

impl Gradients {
    fn spread(&self, pieces: &[Piece]) {
        pieces.iter().for_each(|piece| self.sums[piece.position].lock().spread());
    }

    /// Copies these `pieces` of the sums into an f32 `buffer`, with zeros for a parameter that has none.
    pub fn pack(&self, pieces: &[Piece], buffer: &Tensor) -> Result<()> {
        self.spread(pieces);
        if !self.is_on_device {
            return host::with_slices_mut(&[buffer], |mut buffer| {
                for Piece { position, elements, in_buffer } in pieces {
                    let to = &mut buffer[0][in_buffer.clone()];
                    match self.sums[*position].lock().on_host() {
                        Some(values) => to.copy_from_slice(&values[elements.clone()]),
                        None => to.fill(0.),
                    }
                }
            });
        }
        let mut blends = Vec::new();
        for Piece { position, elements, in_buffer } in pieces {
            let mut sum = self.sums[*position].lock();
            let to = flat::view(buffer, in_buffer.clone())?;
            blends.push(match sum.on_device(buffer.device())? {
                Some(all) => {
                    let from = flat::view(&all, elements.clone())?;
                    Blend { share: sum.scale, ..Blend::copy(&from, &to) }
                }
                None => Blend::scale(&to, 0.),
            });
        }
        flat::blend_all(&blends)
    }

    /// Undoes [`Self::pack`]. Each sum that it writes to must get all of its pieces before it is read again.
    pub fn unpack(&mut self, pieces: &[Piece], buffer: &Tensor) -> Result<()> {
        self.watcher = None;
        self.spread(pieces);
        if !self.is_on_device {
            let buffer = host::elements::<f32>(buffer)?;
            for Piece { position, elements, in_buffer } in pieces {
                let from = &buffer[in_buffer.clone()];
                let sum = self.sums[*position].get_mut();
                sum.write(|values, _| values[elements.clone()].copy_from_slice(from));
            }
            return Ok(());
        }
        let mut copies = Vec::new();
        for Piece { position, elements, in_buffer } in pieces {
            let sum = self.sums[*position].get_mut();
            let all = sum.allocated_on(buffer.device())?;
            let (from, to) =
                (flat::view(buffer, in_buffer.clone())?, flat::view(&all, elements.clone())?);
            copies.push((from, to));
            sum.scale = 1.;
        }
        flat::copy_all(&copies)
    }

    /// Adds `pieces` of a `buffer` to the sums, which may be [of a share](Self::of_share). A sum starts at zero with its first
    /// piece, even an empty one.
    pub fn add_packed(&mut self, pieces: &[Piece], buffer: &Tensor) -> Result<()> {
        self.watcher = None;
        self.spread(pieces);
        let (mut clearings, mut additions) = (Vec::new(), Vec::new());
        for Piece { position, elements, in_buffer } in pieces {
            let start = elements.start - self.elements(*position).start;
            let own = start..start + elements.len();
            let sum = self.sums[*position].get_mut();
            if !self.is_on_device {
                let terms = &host::elements::<f32>(buffer)?[in_buffer.clone()];
                sum.write(|values, is_filled| {
                    if !is_filled {
                        values.fill(0.);
                    }
                    add_scaled(&mut values[own], terms, 1.);
                });
                continue;
            }
            let is_new = !sum.exists();
            let all = sum.allocated_on(buffer.device())?;
            clearings.extend(is_new.then(|| Blend::scale(&all, 0.)));
            let terms = flat::view(buffer, in_buffer.clone())?;
            additions.push(Blend {
                share: 1. / sum.scale,
                ..Blend::add(&terms, &flat::view(&all, own)?)
            });
        }
        flat::blend_all(&clearings)?;
        flat::blend_all(&additions)
    }

    /// Forgets the sum at `position`, and frees its memory.
    pub fn release(&self, position: usize) {
        let mut sum = self.sums[position].lock();
        sum.clear();
        sum.values = Vec::new();
    }
}
