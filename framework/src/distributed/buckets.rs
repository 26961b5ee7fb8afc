//! Gradients packed into messages of a good size.

use std::ops::Range;

use crate::nn::{Gradients, Parameter};

/// A bucket is closed once it has this many elements: enough to hide a network's latency, and few
/// enough that even a small model sends one while it computes the next.
const FULL_ELEMENTS: usize = 1 << 18;

/// A larger gradient is cut up, which bounds the memory of a message.
const PIECE_ELEMENTS: usize = 1 << 20;

/// Some elements of one parameter's gradient.
pub(super) struct Piece {
    pub parameter: usize,
    pub elements: Range<usize>,
    /// Where it starts in its bucket.
    offset: usize,
}

impl Piece {
    pub fn in_bucket(&self) -> Range<usize> {
        self.offset..self.offset + self.elements.len()
    }
}

/// The pieces that travel in one message.
#[derive(Default)]
pub(super) struct Bucket {
    pub pieces: Vec<Piece>,
    pub len: usize,
}

impl Bucket {
    /// Buckets for the parameters at these positions; at least one. They go from the last parameter to
    /// the first, as the backward pass usually does.
    pub fn plan(parameters: &[Parameter], positions: &[usize], one_each: bool) -> Vec<Self> {
        let mut buckets = Vec::new();
        let mut open = Self::default();
        for &parameter in positions.iter().rev() {
            let len = parameters[parameter].tensor().elem_count();
            for start in (0..len).step_by(PIECE_ELEMENTS) {
                if open.len >= FULL_ELEMENTS || (one_each && open.len > 0) {
                    buckets.push(std::mem::take(&mut open));
                }
                let elements = start..len.min(start + PIECE_ELEMENTS);
                let offset = open.len;
                open.len += elements.len();
                open.pieces.push(Piece { parameter, elements, offset });
            }
        }
        buckets.push(open);
        buckets
    }

    /// Its values, with zeros for a parameter that has no gradient, and room for `spare` more.
    pub fn read(&self, gradients: &mut Gradients, spare: usize) -> Vec<f32> {
        let mut values = Vec::with_capacity(self.len + spare);
        for piece in &self.pieces {
            match gradient_of(gradients, piece.parameter) {
                Some(gradient) => values.extend_from_slice(&gradient[piece.elements.clone()]),
                None => values.resize(piece.in_bucket().end, 0.),
            }
        }
        values
    }

    /// Puts `values` back into those of its parameters that have a gradient.
    pub fn write(&self, values: &[f32], gradients: &mut Gradients) {
        for piece in &self.pieces {
            if let Some(gradient) = gradient_of(gradients, piece.parameter) {
                gradient[piece.elements.clone()].copy_from_slice(&values[piece.in_bucket()]);
            }
        }
    }
}

fn gradient_of(gradients: &mut Gradients, parameter: usize) -> Option<&mut [f32]> {
    gradients.range_mut(parameter..parameter + 1).next().flatten()
}
