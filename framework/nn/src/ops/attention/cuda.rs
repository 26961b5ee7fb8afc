//! Attention that keeps two numbers for each query, and never the scores.

use super::{Attend, BIAS, Sizes, bias_strides};
use crate::ops::prelude::cuda::*;

static KERNELS: Source = source!("attention");

/// The queries or keys that a block owns.
const OWNED: usize = 64;

const THREADS: usize = 128;

impl Kernel<Cuda> for Attend {
    /// What turns each query's scores into weights.
    type Saved = Tensor;

    fn supports(&self, call: &Call<Cuda>) -> bool {
        // A device that has failed says so in the composed form.
        let variant = Variant::find(self.sizes, call.dtype(), call.inputs[0]);
        self.has_kernels(&call.wanted) && matches!(variant, Ok(Some(_)))
    }

    fn forward(&self, call: &Call<Cuda>) -> Result<(Tensor, Tensor)> {
        call.keep_output();
        let Sizes { batch, heads, queries, value_depth, .. } = self.sizes;
        let qkv = [call.tensor(0)?, call.tensor(1)?, call.tensor(2)?];
        let y = empty((batch, heads, queries, value_depth), call.dtype(), qkv[0].device())?;
        let softmaxes = empty((batch, heads, queries, 2), DType::F32, y.device())?;
        let operands =
            Operands { op: self, qkv, bias: call.wide_tensor(BIAS)?, y: &y, softmaxes: &softmaxes };
        operands.launch(|variant| variant.forward, heads, queries, &[&operands])?;
        operands.count_passes(1)?;
        Ok((y, softmaxes))
    }

    fn backward(&self, softmaxes: &Tensor, dy: Gradient, back: &mut Backward<Cuda>) -> Result<()> {
        let Sizes { batch, heads, kv_heads, queries, keys, .. } = self.sizes;
        let qkv @ [q, k, v] = [0, 1, 2].map(|input| back.tensor(input));
        let operands =
            Operands { op: self, qkv, bias: back.optional(BIAS), y: back.output(), softmaxes };
        let means = empty((batch, heads, queries), DType::F32, q.device())?;
        let [dq, dk, dv] = [empty_like(q)?, empty_like(k)?, empty_like(v)?];
        let arguments: Arguments = &[&operands, &Struct(&[dy.peek(), &means, &dq, &dk, &dv])];
        operands.launch(|variant| variant.query_gradients, heads, queries, arguments)?;
        operands.launch(|variant| variant.key_gradients, kv_heads, keys, arguments)?;
        operands.count_passes(2)?;
        (0..).zip([dq, dk, dv]).try_for_each(|(input, gradient)| back.give(input, || Ok(gradient)))
    }
}

/// The kernels for depths up to `depth`.
#[derive(Clone, Copy)]
struct Variant {
    depth: usize,
    forward: &'static str,
    query_gradients: &'static str,
    key_gradients: &'static str,
}

macro_rules! variants_for_depths {
    ($($depth:literal),*) => {
        [$(Variant {
            depth: $depth,
            forward: concat!("attend_", $depth),
            query_gradients: concat!("query_gradients_", $depth),
            key_gradients: concat!("key_gradients_", $depth),
        }),*]
    };
}

impl Variant {
    /// `None` if the heads are too deep for the kernels, or for the device of `like`.
    fn find(sizes: Sizes, dtype: DType, like: &Tensor) -> Result<Option<Self>> {
        let room = Gpu::of(like.device())?.properties().shared_bytes;
        let is_deep_enough = |variant: &Self| variant.depth >= sizes.depth.max(sizes.value_depth);
        let smallest = variants_for_depths!(32, 64, 128).into_iter().find(is_deep_enough);
        Ok(smallest.filter(|variant| variant.shared_bytes(dtype) <= room))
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

/// The kernels' `Attention`.
struct Operands<'a> {
    op: &'a Attend,
    qkv: [&'a Tensor; 3],
    /// In f32, of rank 4 and with a column for every key.
    bias: Option<&'a Tensor>,
    y: &'a Tensor,
    softmaxes: &'a Tensor,
}

impl Argument for Operands<'_> {
    fn write(&self, bytes: &mut Vec<u8>) {
        let Self { op, qkv: [q, k, v], bias, y, softmaxes } = *self;
        let Attend { sizes, scale, causal, dropout, .. } = op;
        let Sizes { heads, kv_heads, queries, keys, depth, value_depth, .. } = *sizes;
        let strides = bias.map(bias_strides).unwrap_or_default();
        Struct(&[q, k, v, &bias, y, softmaxes]).write(bytes);
        Struct(&[&heads, &(heads / kv_heads), &queries, &keys, &depth, &value_depth]).write(bytes);
        Struct(&[&&strides[..], causal, &dropout.is_some(), scale]).write(bytes);
        dropout.unwrap_or_default().write(bytes);
    }
}

impl Operands<'_> {
    /// Runs a `kernel` whose blocks share out `len` rows of each of a sample's `heads`.
    fn launch(
        &self,
        kernel: fn(Variant) -> &'static str,
        heads: usize,
        len: usize,
        arguments: Arguments,
    ) -> Result<()> {
        let Self { op: Attend { sizes, .. }, y, .. } = *self;
        let variant = Variant::find(*sizes, y.dtype(), y)?.expect("the call is supported");
        let blocks = sizes.batch * heads * len.div_ceil(OWNED);
        let shared_bytes = variant.shared_bytes(y.dtype());
        let grid = Grid { shared_bytes, ..Grid::new(blocks, [THREADS, 1]) };
        KERNELS.launch(kernel(variant), y, grid, arguments)
    }

    /// Counts the products of a pass as is usual: without those that are repeated or masked.
    fn count_passes(&self, passes: usize) -> Result<()> {
        let Sizes { batch, heads, queries, keys, depth, value_depth, .. } = self.op.sizes;
        let whole = batch * heads * queries * keys * (depth + value_depth);
        let visible = if self.op.causal { whole / 2 } else { whole };
        Gpu::of(self.y.device())?.count_multiply_adds(passes * visible);
        Ok(())
    }
}
