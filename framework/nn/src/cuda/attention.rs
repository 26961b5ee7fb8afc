//! Attention that keeps two numbers for each query, and never the scores.

use candle_core::{DType, Result, Tensor};

use super::gpu::{Gpu, empty, empty_like};
use super::launch::{Argument, Struct};
use super::work::{Grid, Source};
use crate::kernels::attention::Sizes;
use crate::kernels::dropout::DropMask;

/// The queries or keys that a block owns.
const OWNED: usize = 64;
const THREADS: usize = 128;

/// The kernels for depths up to `depth`.
#[derive(Clone, Copy)]
pub(crate) struct Kernels {
    depth: usize,
    forward: &'static str,
    query_gradients: &'static str,
    key_gradients: &'static str,
}

macro_rules! kernels_of_depths {
    ($($depth:literal),*) => {
        [$(Kernels {
            depth: $depth,
            forward: concat!("attend_", $depth),
            query_gradients: concat!("query_gradients_", $depth),
            key_gradients: concat!("key_gradients_", $depth),
        }),*]
    };
}

impl Kernels {
    /// `None` if the heads are too deep for the kernels, or for the device of `like`.
    pub fn find(sizes: Sizes, dtype: DType, like: &Tensor) -> Result<Option<Self>> {
        let room = Gpu::of(like.device())?.properties().shared_bytes;
        let is_deep_enough = |kernels: &Self| kernels.depth >= sizes.depth.max(sizes.value_depth);
        let smallest = kernels_of_depths!(32, 64, 128).into_iter().find(is_deep_enough);
        Ok(smallest.filter(|kernels| kernels.shared_bytes(dtype) <= room))
    }

    /// The size of the kernels' `Tiles`.
    fn shared_bytes(self, dtype: DType) -> usize {
        const ROW_PADDING: usize = 16;
        const NUMBERS_PER_QUERY: usize = 3;
        let streamed = if dtype == DType::F32 || self.depth > 64 { 32 } else { 64 };
        let row = self.depth * dtype.size_in_bytes() + ROW_PADDING;
        2 * (OWNED + streamed) * row + streamed * NUMBERS_PER_QUERY * size_of::<f32>()
    }
}

pub(crate) struct Attention {
    pub kernels: Kernels,
    pub sizes: Sizes,
    pub q: Tensor,
    pub k: Tensor,
    pub v: Tensor,
    /// In f32, of rank 4 and with a column for every key.
    pub bias: Option<Tensor>,
    pub scale: f64,
    pub is_causal: bool,
    pub dropout: Option<DropMask>,
}

/// The kernels' `Attention`.
struct Call<'a> {
    attention: &'a Attention,
    y: &'a Tensor,
    softmaxes: &'a Tensor,
}

impl Argument for Call<'_> {
    fn write(&self, bytes: &mut Vec<u8>) {
        let Attention { sizes, q, k, v, bias, scale, is_causal, dropout, .. } = self.attention;
        let Sizes { heads, kv_heads, queries, keys, depth, value_depth, .. } = *sizes;
        let bias_strides = [0, 1, 2].map(|axis| match bias {
            Some(bias) if bias.dims()[axis] > 1 => bias.stride()[axis],
            _ => 0,
        });
        Struct(&[q, k, v, &bias.as_ref(), self.y, self.softmaxes]).write(bytes);
        Struct(&[&heads, &(heads / kv_heads), &queries, &keys, &depth, &value_depth]).write(bytes);
        Struct(&[&&bias_strides[..], is_causal, &dropout.is_some(), scale]).write(bytes);
        dropout.unwrap_or_default().write(bytes);
    }
}

impl Attention {
    /// Runs a `kernel` whose blocks share out `len` rows of each of a sample's `heads`.
    fn launch(
        &self,
        kernel: &'static str,
        heads: usize,
        len: usize,
        arguments: &[&dyn Argument],
    ) -> Result<()> {
        let grid = Grid {
            shared_bytes: self.kernels.shared_bytes(self.q.dtype()),
            ..Grid::new(self.sizes.batch * heads * len.div_ceil(OWNED), [THREADS, 1])
        };
        Source::Attention.launch(kernel, &self.q, grid, arguments)
    }

    /// Counts the products of a pass as is usual: without those that are repeated or masked.
    fn count_passes(&self, passes: usize) -> Result<()> {
        let Sizes { batch, heads, queries, keys, depth, value_depth, .. } = self.sizes;
        let whole = batch * heads * queries * keys * (depth + value_depth);
        let visible = if self.is_causal { whole / 2 } else { whole };
        Gpu::of(self.q.device())?.count_multiply_adds(passes * visible);
        Ok(())
    }

    /// The result, and what turns each query's scores into weights.
    pub fn forward(&self) -> Result<(Tensor, Tensor)> {
        let Sizes { batch, heads, queries, value_depth, .. } = self.sizes;
        let y = empty((batch, heads, queries, value_depth), self.q.dtype(), self.q.device())?;
        let softmaxes = empty((batch, heads, queries, 2), DType::F32, y.device())?;
        let call = Call { attention: self, y: &y, softmaxes: &softmaxes };
        self.launch(self.kernels.forward, heads, queries, &[&call])?;
        self.count_passes(1)?;
        Ok((y, softmaxes))
    }

    /// The gradients of the queries, the keys and the values.
    pub fn backward(&self, y: &Tensor, softmaxes: &Tensor, dy: &Tensor) -> Result<[Tensor; 3]> {
        let Sizes { batch, heads, kv_heads, queries, keys, .. } = self.sizes;
        let means = empty((batch, heads, queries), DType::F32, y.device())?;
        let dq = empty_like(&self.q)?;
        let dk = empty_like(&self.k)?;
        let dv = empty_like(&self.v)?;
        let call = Call { attention: self, y, softmaxes };
        let gradients = Struct(&[dy, &means, &dq, &dk, &dv]);
        self.launch(self.kernels.query_gradients, heads, queries, &[&call, &gradients])?;
        self.launch(self.kernels.key_gradients, kv_heads, keys, &[&call, &gradients])?;
        self.count_passes(2)?;
        Ok([dq, dk, dv])
    }
}
