//! Launching a kernel: its arguments as C lays them out, and the usual ways to divide its work.

use candle_core::{DType, Result, Tensor};

use super::driver;
use super::gpu::{self, Gpu};
use super::work::{Grid, KernelName, Source, Stream};

pub(crate) const WARP: usize = 32;

/// The elements that a thread takes at a time, in a kernel for `dtype`.
pub(crate) fn pack_len(dtype: DType) -> usize {
    16 / dtype.size_in_bytes()
}

pub(super) const THREADS: usize = 256;

/// The [`Source`] that the build has made of the file `NAME.cu`.
macro_rules! source {
    ($name:literal) => {
        $crate::backend::cuda::Source {
            name: $name,
            f32: $crate::backend::cuda::ptx!($name, "f32"),
            f16: $crate::backend::cuda::ptx!($name, "f16"),
            bf16: $crate::backend::cuda::ptx!($name, "bf16"),
        }
    };
}

macro_rules! ptx {
    ($name:literal, $dtype:literal) => {
        cfg_select! {
            feature = "cuda" => {
                include_str!(concat!(env!("OUT_DIR"), "/", $name, "_", $dtype, ".ptx"))
            }
            _ => "",
        }
    };
}
pub(crate) use {ptx, source};

/// A value that a kernel takes, or a field of one.
pub(crate) trait Argument {
    fn write(&self, bytes: &mut Vec<u8>);
}

pub(crate) type Arguments<'a> = &'a [&'a dyn Argument];

/// A null pointer, for a tensor that a kernel can do without.
pub(crate) const ABSENT: Option<&Tensor> = None;

/// A C struct of these fields.
pub(crate) struct Struct<'a>(pub Arguments<'a>);

fn write_aligned<const N: usize>(bytes: &mut Vec<u8>, value: [u8; N]) {
    bytes.resize(bytes.len().next_multiple_of(N), 0);
    bytes.extend_from_slice(&value);
}

macro_rules! scalar_arguments {
    ($($(#[$doc:meta])* $type:ty => |$value:ident| $in_c:expr,)*) => {$(
        $(#[$doc])*
        impl Argument for $type {
            fn write(&self, bytes: &mut Vec<u8>) {
                let $value = self;
                write_aligned(bytes, $in_c.to_ne_bytes());
            }
        }
    )*};
}

scalar_arguments! {
    /// An `int`. Only a stride beyond its tensor can be larger, and then its size does not matter.
    usize => |size| i32::try_from(*size).unwrap_or(i32::MAX),
    bool => |flag| i32::from(*flag),
    i32 => |number| number,
    u32 => |bits| bits,
    i64 => |number| number,
    /// A `float`.
    f64 => |number| *number as f32,
    Tensor => |tensor| driver::address(tensor),
    Option<&Tensor> => |tensor| tensor.map_or(0, driver::address),
}

impl<A: Argument> Argument for &[A] {
    fn write(&self, bytes: &mut Vec<u8>) {
        for element in *self {
            element.write(bytes);
        }
    }
}

impl Argument for Struct<'_> {
    fn write(&self, bytes: &mut Vec<u8>) {
        for field in self.0 {
            field.write(bytes);
        }
    }
}

impl Source {
    /// Launches the kernel `name` for the type and on the device of `like`, unless the grid is empty.
    pub(crate) fn launch(
        &'static self,
        name: &'static str,
        like: &Tensor,
        grid: Grid,
        arguments: Arguments,
    ) -> Result<()> {
        self.launch_on(Stream::Main, name, like, grid, arguments)
    }

    pub(super) fn launch_on(
        &'static self,
        stream: Stream,
        name: &'static str,
        like: &Tensor,
        grid: Grid,
        arguments: Arguments,
    ) -> Result<()> {
        if grid.blocks.contains(&0) {
            return Ok(());
        }
        gpu::check_size(like.shape())?;
        let mut bytes = Vec::with_capacity(256);
        let mut starts = Vec::with_capacity(arguments.len());
        for argument in arguments {
            starts.push(bytes.len());
            argument.write(&mut bytes);
            // A struct with a pointer in it ends at a multiple of eight.
            bytes.resize(bytes.len().next_multiple_of(8), 0);
        }
        let arguments: Vec<_> = starts.into_iter().map(|start| &bytes[start..]).collect();
        let kernel = KernelName { source: self, name, dtype: like.dtype() };
        Gpu::of(like.device())?.driver.launch(stream, kernel, grid, &arguments)
    }
}

impl Grid {
    pub(crate) const fn new(blocks: usize, threads: [usize; 2]) -> Self {
        Self { blocks: [blocks, 1], threads, shared_bytes: 0 }
    }

    pub(crate) fn of_threads(count: usize) -> Self {
        // Little work goes into small blocks, so that it still reaches every multiprocessor.
        const ENOUGH_BLOCKS: usize = 256;
        let threads = (count / ENOUGH_BLOCKS).next_power_of_two().clamp(2 * WARP, THREADS);
        Self::new(count.div_ceil(threads), [threads, 1])
    }

    /// A thread for each pack of each row, in a kernel for the type of `like`.
    pub(crate) fn of_cells(like: &Tensor, rows: usize, cols: usize) -> Self {
        Self::of_threads(rows * cols.div_ceil(pack_len(like.dtype())))
    }

    /// A warp for each short row, or a block for each long one.
    pub(crate) fn of_rows(rows: usize, cols: usize) -> Self {
        const ROWS_PER_BLOCK: usize = 4;
        match cols {
            0 => Self::new(0, [WARP, 1]),
            1..=1024 => Self::new(rows.div_ceil(ROWS_PER_BLOCK), [WARP, ROWS_PER_BLOCK]),
            1025..=8192 => Self::new(rows, [THREADS, 1]),
            _ => Self::new(rows, [1024, 1]),
        }
    }
}

/// A tensor as a matrix with its last axis as the columns.
pub(crate) fn rows_and_cols(x: &Tensor) -> (usize, usize) {
    match x.dims().split_last() {
        Some((&cols, leading)) => (leading.iter().product(), cols),
        None => (1, 1),
    }
}
