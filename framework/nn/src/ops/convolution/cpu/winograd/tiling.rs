//! The tiles of 2 × 2 output pixels, and the pixels under them.

#![allow(clippy::needless_range_loop, reason = "an index is also an offset in the image")]

use std::array;
use std::ops::Range;

use super::planes::{Output, Planes, Transform};
use crate::backend::cpu::prefetch;
use crate::ops::prelude::cpu::*;
use crate::ops::window::{AXES, Window};

/// The pixels of a later tile are fetched early, since the processor follows only a few rows at once.
const PIXELS_AHEAD: usize = 8;

/// The output of a batch in tiles, which are numbered line by line. Those at an odd edge stick out.
#[derive(Clone, Copy)]
pub(super) struct Tiling {
    pub batch: usize,
    /// Of an output image.
    pub size: [usize; AXES],
}

/// The top left pixel of a tile.
#[derive(Clone, Copy)]
struct Corner {
    image: usize,
    plane: usize,
    row: usize,
    col: usize,
}

/// Some channels of a batch of channels-last images, with zeros all around each.
pub(super) struct Pixels<'a, T> {
    pub data: &'a [T],
    pub size: [usize; AXES],
    /// Which of their planes lie behind a tile. Its stride is 1.
    pub deep: Window,
    /// How far above and to the left of a tile its square of these pixels starts.
    pub padding: [usize; 2],
    /// The channels of a pixel.
    pub pixel_len: usize,
    pub channels: Range<usize>,
}

/// Whole lines of tiles in the output, of which some channels are to be written.
pub(super) struct OutputLines<'a, T> {
    pub data: &'a mut [T],
    /// The number of its first pixel in the batch.
    pub first_pixel: usize,
    pub pixel_len: usize,
}

impl Tiling {
    /// The lines of tiles in the batch.
    pub fn lines(self) -> usize {
        self.batch * self.size[0] * self.size[1].div_ceil(2)
    }

    pub fn tiles_in_line(self) -> usize {
        self.size[2].div_ceil(2)
    }

    pub fn tiles(self) -> usize {
        self.lines() * self.tiles_in_line()
    }

    /// The number of the first pixel of a line of tiles.
    pub fn first_pixel(self, line: usize) -> usize {
        let corner = self.corner(line * self.tiles_in_line());
        let [depth, height, width] = self.size;
        ((corner.image * depth + corner.plane) * height + corner.row) * width
    }

    /// Counts, since dividing would take as long as transforming a tile of a few channels.
    #[inline(always)]
    fn corners(self, tiles: Range<usize>) -> impl Iterator<Item = Corner> {
        let mut next = self.corner(tiles.start);
        tiles.map(move |tile| {
            let corner = next;
            next.col += 2;
            if next.col >= self.size[2] {
                next = self.corner(tile + 1);
            }
            corner
        })
    }

    fn corner(self, tile: usize) -> Corner {
        let line = tile / self.tiles_in_line();
        let lines_in_plane = self.size[1].div_ceil(2);
        let plane = line / lines_in_plane;
        Corner {
            image: plane / self.size[0],
            plane: plane % self.size[0],
            row: line % lines_in_plane * 2,
            col: tile % self.tiles_in_line() * 2,
        }
    }

    /// Fills `planes` with a row for each of the `tiles`, from its squares of N × N pixels, plane after plane.
    pub fn gather<T: Real, X: Transform<N, 4>, const N: usize>(
        self,
        source: &Pixels<impl Element<Sum = T>>,
        tiles: Range<usize>,
        planes: &mut Planes<T>,
    ) {
        let [depth, height, width] = source.size;
        let channels = source.channels.len();
        planes.reshape(tiles.len(), source.deep.size * channels);
        let zeros = bytemuck::zeroed_vec(channels);
        for tap in 0..source.deep.size {
            simd!(T, |s| for (index, corner) in self.corners(tiles.clone()).enumerate() {
                // Padding before the image wraps around, and so counts as beyond it.
                let plane =
                    (corner.plane + tap * source.deep.dilation).wrapping_sub(source.deep.padding);
                let top = corner.row.wrapping_sub(source.padding[0]);
                let left = corner.col.wrapping_sub(source.padding[1]);
                let pixel_at = |row: usize, col: usize| {
                    let number = ((corner.image * depth + plane) * height + row) * width + col;
                    &source.data[number * source.pixel_len + source.channels.start..]
                };
                let mut square = [[&zeros[..]; N]; N];
                if plane < depth
                    && top.saturating_add(N) <= height
                    && left.saturating_add(N) <= width
                {
                    for down in 0..N {
                        let line = pixel_at(top + down, left);
                        let later = line.as_ptr().wrapping_add(PIXELS_AHEAD * source.pixel_len);
                        prefetch(later, 2 * source.pixel_len);
                        for across in 0..N {
                            square[down][across] = &line[across * source.pixel_len..][..channels];
                        }
                    }
                } else if plane < depth {
                    for down in 0..N {
                        for across in 0..N {
                            let row = top.wrapping_add(down);
                            let col = left.wrapping_add(across);
                            if row < height && col < width {
                                square[down][across] = &pixel_at(row, col)[..channels];
                            }
                        }
                    }
                }
                planes.write_row::<X, _, N>(s, index, tap * channels..(tap + 1) * channels, square);
            });
        }
    }

    /// Writes the `tiles` from the rows of `planes`, which have the channels from `first_channel` on.
    pub fn scatter<T: Real>(
        self,
        planes: &Planes<T>,
        tiles: Range<usize>,
        first_channel: usize,
        bias: &[T],
        target: &mut OutputLines<T>,
    ) {
        let [depth, height, width] = self.size;
        simd!(T, |s| for (index, corner) in self.corners(tiles).enumerate() {
            let plane = corner.image * depth + corner.plane;
            let place = |row: usize, col: usize| {
                let number = (plane * height + row) * width + col - target.first_pixel;
                (row < height && col < width).then_some(number * target.pixel_len + first_channel)
            };
            let places = array::from_fn(|down| {
                array::from_fn(|across| place(corner.row + down, corner.col + across))
            });
            planes.read_row::<Output, _, 2>(s, index, bias, places, target.data);
        });
    }
}
