//! Convolution with 3 × 3 filters by Winograd's method, F(2 × 2, 3 × 3) in Lavin and Gray's
//! "Fast Algorithms for Convolutional Neural Networks".
//!
//! A tile of 2 × 2 outputs takes 16 multiplications for each pair of channels instead of 36. Larger
//! tiles would save more, but they lose a digit of accuracy, and this one only adds and halves.
//!
//! In three dimensions, the planes under a filter count as further channels.

mod planes;
mod tiling;

use std::array;
use std::ops::Range;

use self::planes::{Filter, FilterGradient, Input, OutputGradient, POINTS, Planes};
use self::tiling::{OutputLines, Pixels, Tiling};
use crate::backend::cpu::elementwise::add_or_assign;
use crate::backend::cpu::{MAX_LANES, Packed, TILE_ROWS, ranges, transpose};
use crate::ops::prelude::cpu::*;
use crate::ops::window::{Sweep, Window};

/// Those of one plane of a filter.
const TAPS: usize = 9;

/// The output channels that are computed at a time: the widest panel of a matrix product.
const PANEL_CHANNELS: usize = 64;

/// The tiles that are transformed at a time. They should stay in L2, and be enough to pay for reading
/// the weights or, twice as many, for reading and writing their gradient.
const BLOCK_TILES: usize = 48;

const GRADIENT_BLOCK_TILES: usize = 2 * BLOCK_TILES;

/// The most filters whose gradient one task sums.
const GRADIENT_FILTERS: usize = 128;

/// What it costs to transform one channel of a tile, and one pair of channels of the weight, in the
/// multiply-adds of a large product.
const TILE_COST: usize = 160;

const FILTER_COST: usize = 1500;

/// A convolution without groups, whose windows are 1 apart, and 3 × 3 and undilated within a plane.
#[derive(Clone, Copy)]
pub(crate) struct Winograd {
    sweep: Sweep,
    in_channels: usize,
    out_channels: usize,
}

/// The transformed weights for some output channels, as a matrix for each point.
struct Panel<T> {
    channels: Range<usize>,
    points: Vec<Packed<T>>,
}

impl Winograd {
    /// `None` if the windows are others.
    pub fn new(sweep: Sweep, in_channels: usize, out_channels: usize) -> Option<Self> {
        let [deep, within_plane @ ..] = sweep.windows;
        let fits = within_plane.iter().all(|window| {
            window.size == 3 && window.stride == 1 && window.dilation == 1 && window.padding <= 2
        });
        let fits = fits && deep.stride == 1 && deep.padding <= (deep.size - 1) * deep.dilation;
        (fits && sweep.batch > 0).then_some(Self { sweep, in_channels, out_channels })
    }

    /// Whether the multiplications that it saves outweigh its transforms.
    pub fn is_quicker(self) -> bool {
        let tiles = self.tiling().tiles();
        let pairs = self.depth_taps() * self.in_channels * self.out_channels;
        let channels = self.depth_taps() * self.in_channels.next_multiple_of(MAX_LANES)
            + self.out_channels.next_multiple_of(MAX_LANES);
        let cost = pairs * (POINTS * tiles + FILTER_COST) + channels * tiles * TILE_COST;
        cost < self.direct_multiply_adds()
    }

    /// The transformed weights, and a block of transformed tiles.
    pub fn scratch_bytes<T>(self) -> usize {
        let inputs = self.depth_taps() * self.in_channels;
        POINTS * inputs * (self.out_channels + BLOCK_TILES) * size_of::<T>()
    }

    fn depth_taps(self) -> usize {
        self.sweep.windows[0].size
    }

    fn direct_multiply_adds(self) -> usize {
        self.sweep.batch
            * self.sweep.output_pixels()
            * self.sweep.taps()
            * self.in_channels
            * self.out_channels
    }

    fn tiling(self) -> Tiling {
        Tiling { batch: self.sweep.batch, size: self.sweep.output }
    }

    fn input<T>(self, x: &[T]) -> Pixels<'_, T> {
        let [deep, down, across] = self.sweep.windows;
        Pixels {
            data: x,
            size: self.sweep.input,
            deep,
            padding: [down.padding, across.padding],
            pixel_len: self.in_channels,
            channels: 0..self.in_channels,
        }
    }

    pub fn forward<T: Real>(
        self,
        x: &[impl Element<Sum = T>],
        weight: &[T],
        bias: Option<&[T]>,
    ) -> Vec<T> {
        let panels = parallel::map_parts(panels_of(self.out_channels), |filters| {
            let planes = self.transform_weight(weight, filters.clone(), 0..self.in_channels, false);
            let points = (0..POINTS).map(|point| Packed::new(planes.matrix(point).t())).collect();
            Panel { channels: filters, points }
        });
        let zeros = vec![T::zero(); self.out_channels];
        self.convolve(&self.input(x), &panels, bias.unwrap_or(&zeros), self.tiling())
    }

    /// This is a convolution too: of `dy`, with the filters turned by half a circle.
    pub fn input_gradient<T: Real>(self, dy: &[T], weight: &[T]) -> Vec<T> {
        let panels = parallel::map_parts(panels_of(self.in_channels), |channels| {
            let planes =
                self.transform_weight(weight, 0..self.out_channels, channels.clone(), true);
            let points = (0..POINTS).map(|point| Packed::new(planes.matrix(point))).collect();
            Panel { channels, points }
        });
        let [deep, down, across] = self.sweep.windows;
        let source = Pixels {
            data: dy,
            size: self.sweep.output,
            deep: Window { padding: (deep.size - 1) * deep.dilation - deep.padding, ..deep },
            padding: [2 - down.padding, 2 - across.padding],
            pixel_len: self.out_channels,
            channels: 0..self.out_channels,
        };
        let tiling = Tiling { batch: self.sweep.batch, size: self.sweep.input };
        self.convolve(&source, &panels, &vec![T::zero(); self.in_channels], tiling)
    }

    /// Planes with a row for each of the `filters`, and a column for each of their `channels`. The planes of a
    /// filter follow each other along the axis that is summed over: the columns, or if it `is_turned` the rows.
    fn transform_weight<T: Real>(
        self,
        weight: &[T],
        filters: Range<usize>,
        channels: Range<usize>,
        is_turned: bool,
    ) -> Planes<T> {
        let (width, taps, depth) = (channels.len(), self.sweep.taps(), self.depth_taps());
        let [rows, cols] = if is_turned { [depth, 1] } else { [1, depth] };
        let mut planes = Planes::new(rows * filters.len(), cols * width);
        let mut by_tap = unfilled(taps * width);
        for (index, filter) in filters.clone().enumerate() {
            let by_channel = &weight[(filter * self.in_channels + channels.start) * taps..];
            transpose((by_channel, taps), (&mut by_tap, width), width, taps);
            let tap = |tap: usize| &by_tap[if is_turned { taps - 1 - tap } else { tap } * width..];
            for plane in 0..depth {
                let line = |down| array::from_fn(|across| tap(plane * TAPS + 3 * down + across));
                let square = array::from_fn(line);
                let (row, col) = match is_turned {
                    true => (plane * filters.len() + index, 0),
                    false => (index, plane * width),
                };
                simd!(T, |s| planes.write_row::<Filter, _, 3>(s, row, col..col + width, square));
            }
        }
        planes
    }

    /// Each task takes whole lines of tiles, and works through them in blocks that stay in its cache.
    fn convolve<T: Real>(
        self,
        source: &Pixels<impl Element<Sum = T>>,
        panels: &[Panel<T>],
        bias: &[T],
        tiling: Tiling,
    ) -> Vec<T> {
        let inputs = source.deep.size * source.channels.len();
        let outputs = bias.len();
        let cost = self.direct_multiply_adds() / FMAS_PER_OPERATION;

        let tasks = parallel::task_count(cost);
        let parts = tasks * (tiling.tiles() / tasks / (4 * BLOCK_TILES)).clamp(1, 8);
        let mut y = unfilled(tiling.first_pixel(tiling.lines()) * outputs);
        let mut rest = &mut y[..];
        let shares = ranges(tiling.lines(), parts, 1).map(|lines| {
            let first_pixel = tiling.first_pixel(lines.start);
            let len = (tiling.first_pixel(lines.end) - first_pixel) * outputs;
            let data = rest.split_off_mut(..len).expect("the lines lie in the output");
            (lines, OutputLines { data, first_pixel, pixel_len: outputs })
        });
        parallel::for_each_part(shares, |(lines, mut target)| {
            let tiles = lines.start * tiling.tiles_in_line()..lines.end * tiling.tiles_in_line();
            let mut transformed = Planes::new(BLOCK_TILES, inputs);
            let mut products = Planes::new(BLOCK_TILES, outputs.min(PANEL_CHANNELS));
            for tiles in blocks(tiles, BLOCK_TILES) {
                tiling.gather::<T, Input, 4>(source, tiles.clone(), &mut transformed);
                for panel in panels {
                    products.reshape(tiles.len(), panel.channels.len());
                    for (point, weight) in panel.points.iter().enumerate() {
                        weight.multiply(transformed.at(point), products.at_mut(point), Start::Zero);
                    }
                    let (first, bias) = (panel.channels.start, &bias[panel.channels.clone()]);
                    tiling.scatter(&products, tiles.clone(), first, bias, &mut target);
                }
            }
        });
        y
    }

    /// Adds it to `dw` or, without `accumulate`, overwrites that.
    pub fn weight_gradient<T: Real>(
        self,
        x: &[impl Element<Sum = T>],
        dy: &[T],
        dw: &mut [T],
        accumulate: bool,
    ) {
        let tiles = self.tiling().tiles();
        let tasks = parallel::task_count(self.direct_multiply_adds() / FMAS_PER_OPERATION);
        // Tasks with the same tiles each transform them, and tasks with the same filters each have a
        // gradient to transform.
        let shares_tiles = tiles * TILE_COST < self.out_channels * FILTER_COST;
        let fewest_groups = self.out_channels.div_ceil(GRADIENT_FILTERS);
        let groups =
            if shares_tiles { fewest_groups.next_multiple_of(tasks) } else { fewest_groups };
        let groups = ranges(self.out_channels, groups, MAX_LANES);
        let runs = ranges(tiles, tasks.div_ceil(groups.clone().count()), 1);
        let parts =
            groups.flat_map(|filters| runs.clone().map(move |tiles| (filters.clone(), tiles)));

        let terms = parallel::map_parts(parts.clone(), |(filters, tiles)| {
            self.partial_weight_gradient(x, dy, filters, tiles)
        });
        for ((filters, tiles), term) in parts.zip(terms) {
            let dw = &mut dw[filters.start * self.in_channels * self.sweep.taps()..][..term.len()];
            add_or_assign(dw, &term, accumulate || tiles.start > 0);
        }
    }

    /// What the `tiles` add to the gradient of the `filters`, in the weight's layout.
    fn partial_weight_gradient<T: Real>(
        self,
        x: &[impl Element<Sum = T>],
        dy: &[T],
        filters: Range<usize>,
        tiles: Range<usize>,
    ) -> Vec<T> {
        let inputs = self.depth_taps() * self.in_channels;
        let outputs = filters.len();
        let tiling = self.tiling();
        let x = self.input(x);
        let dy = Pixels {
            data: dy,
            size: self.sweep.output,
            deep: Window::IDENTITY,
            padding: [0; 2],
            pixel_len: self.out_channels,
            channels: filters,
        };
        let mut x_planes = Planes::new(GRADIENT_BLOCK_TILES, inputs);
        let mut dy_planes = Planes::new(GRADIENT_BLOCK_TILES, outputs);
        let mut sums = Planes::new(outputs, inputs);
        for (index, tiles) in blocks(tiles, GRADIENT_BLOCK_TILES).enumerate() {
            tiling.gather::<T, Input, 4>(&x, tiles.clone(), &mut x_planes);
            tiling.gather::<T, OutputGradient, 2>(&dy, tiles, &mut dy_planes);
            for point in 0..POINTS {
                let (x, dy) = (x_planes.matrix(point), dy_planes.matrix(point));
                gemm(dy.t(), x, (sums.at_mut(point), inputs), Start::accumulating(index > 0));
            }
        }

        let mut gradient = unfilled(outputs * inputs * TAPS);
        let mut by_tap = unfilled(TAPS * inputs);
        let zeros = vec![T::zero(); inputs];
        let places =
            array::from_fn(|down| array::from_fn(|across| Some((3 * down + across) * inputs)));
        for (row, by_channel) in gradient.chunks_mut(inputs * TAPS).enumerate() {
            let taps = &mut by_tap;
            simd!(T, |s| sums.read_row::<FilterGradient, _, 3>(s, row, &zeros, places, taps));
            for plane in 0..self.depth_taps() {
                let from = (&by_tap[plane * self.in_channels..], inputs);
                let to = (&mut by_channel[plane * TAPS..], self.sweep.taps());
                transpose(from, to, TAPS, self.in_channels);
            }
        }
        gradient
    }
}

fn panels_of(channels: usize) -> impl Iterator<Item = Range<usize>> {
    ranges(channels, channels.div_ceil(PANEL_CHANNELS), PANEL_CHANNELS)
}

/// Cuts `tiles` into about equal blocks of at most `most`, which fill the strips of a product.
fn blocks(tiles: Range<usize>, most: usize) -> impl Iterator<Item = Range<usize>> {
    let parts = ranges(tiles.len(), tiles.len().div_ceil(most), TILE_ROWS);
    parts.map(move |part| tiles.start + part.start..tiles.start + part.end)
}
