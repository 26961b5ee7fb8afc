//! Dividing a batch among tasks, and a task's images into the pieces that it convolves at a time.

use std::ops::Range;

use crate::backend::cpu::has_ipu_rules;
use crate::ops::convolution::Conv;
use crate::ops::prelude::cpu::*;
use crate::runtime::context::Context;

/// A batch is convolved in pieces of about this size, so that a piece's padded copy, the offsets of its
/// patches and its output are still in L2 when they are read.
const PIECE_BYTES: usize = 192 << 10;

/// Each piece packs the weight again, which takes this many output pixels to repay.
const FEWEST_PIECE_PIXELS: usize = 256;

/// A larger weight does not stay in L2 from piece to piece, and so meets the batch as a whole.
const SMALL_WEIGHT_BYTES: usize = 256 << 10;

/// Enough for a thread that is ahead to help another.
const MOST_TASKS_PER_THREAD: usize = 4;

/// Some images of a batch as a convolution of their own, with their place in its input and its output.
pub(super) struct Run {
    pub conv: Conv,
    pub inputs: Range<usize>,
    pub outputs: Range<usize>,
}

impl Conv {
    /// The bytes of scratch memory for one image: its padded copy, and the offsets of its patches.
    pub(super) fn scratch_per_image<T: Real>(&self) -> usize {
        let padded: usize = self.sweep.reach().iter().product();
        let copied = if padded > self.sweep.input_pixels() { padded * self.in_channels } else { 0 };
        copied * size_of::<T>() + self.sweep.output_pixels() * size_of::<usize>()
    }

    /// Into how many pieces the batch may be cut for the cache's sake.
    fn most_pieces<T: Real>(&self) -> usize {
        let weight_bytes = self.out_channels * self.filter_len() * size_of::<T>();
        if weight_bytes > SMALL_WEIGHT_BYTES || has_ipu_rules() {
            return 1;
        }
        (self.sweep.batch / FEWEST_PIECE_PIXELS.div_ceil(self.sweep.output_pixels())).max(1)
    }

    /// How many pieces of about [`PIECE_BYTES`] the batch makes.
    fn pieces_for_cache<T: Real>(&self) -> usize {
        let output = self.sweep.output_pixels() * self.out_channels * size_of::<T>();
        let bytes = self.sweep.batch * (output + self.scratch_per_image::<T>());
        bytes.div_ceil(PIECE_BYTES).clamp(1, self.most_pieces::<T>())
    }

    pub(super) fn busy_threads(&self) -> usize {
        let image_cost = self.sweep.output_pixels() * self.filter_len() * self.out_channels;
        parallel::task_count(self.sweep.batch.saturating_mul(image_cost / FMAS_PER_OPERATION))
    }

    /// The images for each task, with as many tasks for each thread as are `wanted` and keep the threads
    /// about equally busy. `None` if no number does.
    pub(super) fn even_share(&self, threads: usize, wanted: usize) -> Option<usize> {
        let batch = self.sweep.batch.max(1);
        let most = if threads == 1 { 1 } else { wanted.clamp(1, MOST_TASKS_PER_THREAD) };
        let mut shares = (1..=most).rev().map(|tasks| batch.div_ceil(tasks * threads));
        shares.find(|&images| {
            let busiest = batch.div_ceil(images).div_ceil(threads) * images;
            8 * busiest * threads <= 9 * batch
        })
    }

    /// Whole images, if they make several pieces for each thread. Otherwise one task has the batch, and
    /// the threads share the rows of its product.
    pub(super) fn images_per_forward_task<T: Real>(&self) -> usize {
        let threads = self.busy_threads();
        let pieces_per_thread = self.pieces_for_cache::<T>() / threads;
        let share = self.even_share(threads, pieces_per_thread).filter(|_| pieces_per_thread > 1);
        share.unwrap_or(self.sweep.batch.max(1))
    }

    /// The same for the weight's gradient, where each task has a sum of its own.
    pub(super) fn images_per_gradient_task<T: Real>(&self) -> usize {
        let threads = self.busy_threads();
        let share = self.even_share(threads, self.pieces_for_cache::<T>() / threads);
        share.filter(|_| self.most_pieces::<T>() >= threads).unwrap_or(self.sweep.batch.max(1))
    }

    /// The images that a task convolves at a time. They suit the cache, and fit the scratch limit.
    pub(super) fn images_per_piece<T: Real>(&self) -> usize {
        let images = match Context::kernels().scratch_limit {
            Some(limit) => limit / 2 / self.scratch_per_image::<T>(),
            None => self.sweep.batch.div_ceil(self.pieces_for_cache::<T>()),
        };
        images.max(1)
    }

    /// Cuts the batch into runs of `images`.
    pub(super) fn runs(self, images: usize) -> impl Iterator<Item = Run> {
        let batch = self.sweep.batch;
        let x_image = self.sweep.input_pixels() * self.in_channels;
        let y_image = self.sweep.output_pixels() * self.out_channels;
        (0..batch).step_by(images).map(move |first| {
            let end = batch.min(first + images);
            let mut conv = self;
            conv.sweep.batch = end - first;
            Run {
                conv,
                inputs: first * x_image..end * x_image,
                outputs: first * y_image..end * y_image,
            }
        })
    }
}
