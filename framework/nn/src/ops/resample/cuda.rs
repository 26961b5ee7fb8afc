use super::{AxisMap, Resample};
use crate::backend::cuda::Resizing;
use crate::ops::prelude::cuda::*;

static KERNELS: Source = source!("resample");

impl Kernel<Cuda> for Resample {
    type Saved = ();

    fn forward(&self, call: &Call<Cuda>) -> Result<(Tensor, ())> {
        Ok((resample(call.tensor(0)?, &self.0)?, ()))
    }

    fn backward(&self, _: &(), dy: Gradient, back: &mut Backward<Cuda>) -> Result<()> {
        back.give(0, || resample(dy.peek(), &self.transposed().0))
    }
}

fn resample(x: &Tensor, maps: &[AxisMap; 2]) -> Result<Tensor> {
    let mut terms = Vec::new();
    let ranges = maps.each_ref().map(|map| {
        let add_terms = |sources: &Vec<(usize, f64)>| {
            let start = terms.len();
            terms
                .extend(sources.iter().map(|&(at, weight)| [at as u32, (weight as f32).to_bits()]));
            start..terms.len()
        };
        map.sources.iter().map(add_terms).collect()
    });
    let terms = Gpu::of(x.device())?.table(terms.into_flattened())?;
    let resizing = Resizing::new(x, &ranges)?;
    resizing.launch(&KERNELS, "resample", &[&terms, &resizing.to])
}
