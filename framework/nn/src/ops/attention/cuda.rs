//! Attention that keeps two numbers for each query, and never the scores.

use super::{Attend, Sizes, Visibility, bias_strides};
use crate::backend::cuda::gpu::Properties;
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
        let Sizes { batch, heads, queries, .. } = self.sizes;
        let inputs = (0..self.layout.inputs())
            .map(|input| call.tensor(input))
            .collect::<Result<Vec<_>>>()?;
        let y = empty(self.shape(&inputs), call.dtype(), inputs[0].device())?;
        let softmaxes = empty((batch, heads, queries, 2), DType::F32, y.device())?;
        let bias = call.wide_tensor(self.bias())?;
        let operands =
            Operands { op: self, heads: self.heads(&inputs, &y)?, bias, softmaxes: &softmaxes };
        operands.launch(|variant| variant.forward, heads, queries, &[&operands])?;
        operands.count_passes(1)?;
        Ok((y, softmaxes))
    }

    fn backward(&self, softmaxes: &Tensor, dy: Gradient, back: &mut Backward<Cuda>) -> Result<()> {
        let Sizes { batch, heads, kv_heads, queries, keys, .. } = self.sizes;
        let inputs = Vec::from_iter((0..self.layout.inputs()).map(|input| back.tensor(input)));
        let bias = back.optional(self.bias());
        let operands =
            Operands { op: self, heads: self.heads(&inputs, back.output())?, bias, softmaxes };
        let means = empty((batch, heads, queries), DType::F32, softmaxes.device())?;
        let gradients = inputs.into_iter().map(empty_like).collect::<Result<Vec<_>>>()?;
        let of_heads = self.heads(&Vec::from_iter(&gradients), dy.peek())?;
        let arguments: Arguments = &[&operands, &Struct(&[&of_heads, &means])];
        operands.launch(|variant| variant.query_gradients, heads, queries, arguments)?;
        operands.launch(|variant| variant.key_gradients, kv_heads, keys, arguments)?;
        operands.count_passes(2)?;
        (0..).zip(gradients).try_for_each(|(input, gradient)| back.give(input, || Ok(gradient)))
    }
}

/// Views by head of the queries, the keys, the values and the result, or of their gradients.
struct Heads([Tensor; 4]);

impl Attend {
    fn heads(&self, inputs: &[&Tensor], y: &Tensor) -> Result<Heads> {
        let [q, k, v] = self.layout.heads_in(inputs, self.sizes)?;
        Ok(Heads([q, k, v, self.layout.heads_of_result(y, self.sizes)?]))
    }
}

/// Four of the kernels' `Heads`.
impl Argument for Heads {
    fn write(&self, bytes: &mut Vec<u8>) {
        for view in &self.0 {
            Struct(&[view, &&view.stride()[..3], &view.dims()[3]]).write(bytes);
        }
    }
}

/// The kernels for depths up to `depth`. The second of each pair is without a bias and dropout.
#[derive(Clone, Copy)]
struct Variant {
    depth: usize,
    forward: [&'static str; 2],
    query_gradients: [&'static str; 2],
    key_gradients: [&'static str; 2],
}

macro_rules! variants_for_depths {
    ($($depth:literal),*) => {
        [$(Variant {
            depth: $depth,
            forward: [concat!("attend_", $depth), concat!("attend_plain_", $depth)],
            query_gradients: [concat!("query_gradients_", $depth), concat!("query_gradients_plain_", $depth)],
            key_gradients: [concat!("key_gradients_", $depth), concat!("key_gradients_plain_", $depth)],
        }),*]
    };
}

impl Variant {
    /// `None` if the heads are too deep for the kernels, or for the device of `like`.
    fn find(sizes: Sizes, dtype: DType, like: &Tensor) -> Result<Option<Self>> {
        let gpu = Gpu::of(like.device())?.properties();
        let is_deep_enough = |variant: &Self| variant.depth >= sizes.depth.max(sizes.value_depth);
        let smallest = variants_for_depths!(32, 64, 128).into_iter().find(is_deep_enough);
        Ok(smallest.filter(|variant| variant.shared_bytes(dtype, gpu) <= gpu.shared_bytes))
    }

    /// The size of the kernels' `Tiles`, or more if those were built for an older kind of `gpu`.
    fn shared_bytes(self, dtype: DType, gpu: Properties) -> usize {
        const ROW_PADDING: usize = 16;
        const NUMBERS_PER_QUERY: usize = 3;
        let has_mma = dtype != DType::F32 && gpu.compute_capability >= 80;
        let streamed = if has_mma { 64 } else { 16 } / if self.depth > 64 { 2 } else { 1 };
        let row = self.depth * dtype.size_in_bytes() + ROW_PADDING;
        2 * OWNED * row + 2 * streamed * (2 * row + NUMBERS_PER_QUERY * size_of::<f32>())
    }
}

/// The kernels' `Attention`.
struct Operands<'a> {
    op: &'a Attend,
    heads: Heads,
    /// In f32, of rank 4 and with a column for every key.
    bias: Option<&'a Tensor>,
    softmaxes: &'a Tensor,
}

impl Argument for Operands<'_> {
    fn write(&self, bytes: &mut Vec<u8>) {
        let Attend { sizes, scale, visibility, dropout, .. } = self.op;
        let Sizes { heads, kv_heads, queries, keys, .. } = *sizes;
        let Visibility { behind, ahead, starts, .. } = visibility;
        let spans = starts.as_ref().map(|starts| &starts.on_device);
        let strides = self.bias.map(bias_strides).unwrap_or_default();
        Struct(&[&self.heads, &self.bias, &spans, self.softmaxes]).write(bytes);
        Struct(&[&heads, &kv_heads, &queries, &keys, behind, ahead]).write(bytes);
        Struct(&[&&strides[..], &dropout.is_some(), scale]).write(bytes);
        dropout.unwrap_or_default().write(bytes);
    }
}

impl Operands<'_> {
    /// Runs a `kernel` whose blocks share out `len` rows of each of a sample's `heads`.
    fn launch(
        &self,
        kernel: fn(Variant) -> [&'static str; 2],
        heads: usize,
        len: usize,
        arguments: Arguments,
    ) -> Result<()> {
        let (sizes, like) = (self.op.sizes, &self.heads.0[0]);
        let variant = Variant::find(sizes, like.dtype(), like)?.expect("the call is supported");
        let blocks = sizes.batch * heads * len.div_ceil(OWNED);
        let shared_bytes = variant.shared_bytes(like.dtype(), Gpu::of(like.device())?.properties());
        let grid = Grid { shared_bytes, ..Grid::new(blocks, [THREADS, 1]) };
        let is_plain = self.bias.is_none() && self.op.dropout.is_none();
        KERNELS.launch(kernel(variant)[usize::from(is_plain)], like, grid, arguments)
    }

    /// Counts the products of a pass as is usual: without those that are repeated or masked.
    fn count_passes(&self, passes: usize) -> Result<()> {
        let Sizes { batch, heads, depth, value_depth, .. } = self.op.sizes;
        let visible = self.op.visibility.pairs(batch) * heads * (depth + value_depth);
        Gpu::of(self.softmaxes.device())?.count_multiply_adds(passes * visible);
        Ok(())
    }
}
