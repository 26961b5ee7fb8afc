//! Moving pixels without mixing them, which pictures and masks do alike.

use crate::Result;
use crate::picture::pixel_count;

/// Its height and width.
pub type Size = (usize, usize);

/// A rectangle that lies within a picture.
#[derive(Clone, Copy)]
pub struct Region {
    pub top: usize,
    pub left: usize,
    pub height: usize,
    pub width: usize,
}

/// Where each pixel of a result comes from.
#[derive(Clone, Copy)]
pub enum Move {
    /// It may reach outside the picture.
    Crop {
        top: isize,
        left: isize,
        size: Size,
    },
    FlipHorizontally,
    FlipVertically,
    /// Counter-clockwise about the centre, keeping the size.
    Rotate {
        degrees: f64,
    },
    /// Each pixel is the one that its centre falls on.
    Nearest {
        region: Region,
        size: Size,
    },
}

impl Move {
    pub(crate) fn result_size(self, original: Size) -> Size {
        match self {
            Self::Crop { size, .. } | Self::Nearest { size, .. } => size,
            _ => original,
        }
    }

    /// Moves `pixels`, which lie row by row and have this `size`. `outside` is what surrounds them.
    pub(crate) fn apply<P: Copy>(self, pixels: &[P], size: Size, outside: P) -> Result<Vec<P>> {
        let (height, width) = size;
        let (to_height, to_width) = self.result_size(size);
        let mut moved = vec![outside; pixel_count(to_height, to_width)?];
        let source_row = |row: usize| &pixels[row * width..][..width];
        for (row, to) in moved.chunks_mut(to_width).enumerate() {
            match self {
                Self::Crop { top, left, .. } => {
                    let Some(row) = row.checked_add_signed(top).filter(|&row| row < height) else {
                        continue;
                    };
                    let from = &source_row(row)[left.max(0).unsigned_abs().min(width)..];
                    let to = &mut to[left.min(0).unsigned_abs().min(to_width)..];
                    let len = from.len().min(to.len());
                    to[..len].copy_from_slice(&from[..len]);
                }
                Self::FlipHorizontally => {
                    to.copy_from_slice(source_row(row));
                    to.reverse();
                }
                Self::FlipVertically => to.copy_from_slice(source_row(height - 1 - row)),
                Self::Rotate { degrees } => rotate_row(pixels, size, degrees, row, to),
                Self::Nearest { region, .. } => {
                    let from = source_row(region.top + nearest(row, to_height, region.height));
                    for (column, pixel) in to.iter_mut().enumerate() {
                        *pixel = from[region.left + nearest(column, to_width, region.width)];
                    }
                }
            }
        }
        Ok(moved)
    }
}

/// Which of `source_len` pixels the centre of the one at `position` among `len` falls on.
fn nearest(position: usize, len: usize, source_len: usize) -> usize {
    (2 * position + 1) * source_len / (2 * len)
}

fn rotate_row<P: Copy>(pixels: &[P], size: Size, degrees: f64, row: usize, to: &mut [P]) {
    let (height, width) = size;
    let (sine, cosine) = degrees.to_radians().sin_cos();
    let middle_row = (height - 1) as f64 / 2.;
    let middle_column = (width - 1) as f64 / 2.;
    let down = row as f64 - middle_row;
    for (column, pixel) in to.iter_mut().enumerate() {
        let right = column as f64 - middle_column;
        let source_row = (middle_row + sine * right + cosine * down).round_ties_even();
        let source_column = (middle_column + cosine * right - sine * down).round_ties_even();
        if (0.0..height as f64).contains(&source_row)
            && (0.0..width as f64).contains(&source_column)
        {
            *pixel = pixels[source_row as usize * width + source_column as usize];
        }
    }
}
