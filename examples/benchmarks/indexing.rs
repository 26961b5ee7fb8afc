//! Times the ops that choose, scatter and sum over paths, forward and backward, for `indexing.py`.
//!
//! It prints the least seconds of each as JSON.

use std::time::{Duration, Instant};

use candle_lightning::candle::{self, Var};
use candle_lightning::nn::ops::Combine;
use candle_lightning::nn::{Rng, autograd, loss, ops};
use candle_lightning::prelude::*;

type Call<'a> = &'a dyn Fn() -> candle::Result<Tensor>;

const CPU: &Device = &Device::Cpu;

fn least_seconds(call: Call) -> Result<f64> {
    let (started, mut least) = (Instant::now(), Duration::MAX);
    while started.elapsed() < Duration::from_millis(300) {
        let start = Instant::now();
        autograd::backward(&ops::sum_all(&call()?)?)?;
        least = start.elapsed().min(least);
    }
    Ok(least.as_secs_f64())
}

/// Of an input of (batch, rows, cols).
fn times(dims @ (batch, rows, cols): (usize, usize, usize)) -> Result<serde_json::Value> {
    let mut rng = Rng::new(0);
    let (x, other) = (Var::from_tensor(&rng.randn(dims, CPU)?)?, rng.rand(dims, CPU)?);
    let mut below = |bound: usize, shape: &[usize]| rng.randint(bound, shape, CPU);
    let (mask, ids) = (below(2, &[rows, cols])?.eq(0u32)?, below(rows, &[batch * rows])?);
    let labels = (below(cols - 1, &[batch, rows / 4])? + 1.)?;
    let lengths =
        [Tensor::full(rows as u32, batch, CPU)?, Tensor::full(rows as u32 / 4, batch, CPU)?];
    let base = Tensor::zeros((rows, cols), DType::F32, CPU)?;
    let flat = || ops::reshape(&x, ((), cols));
    let scatter = |combine| ops::scatter_reduce(&base, &ids, &flat()?, 0, combine, false);
    let bags = |mode| nn::EmbeddingBag::new(flat()?, mode).forward(&ids.reshape((batch * 4, ()))?);
    let store = nn::ParamStore::new(0);
    let config = nn::TransformerConfig::new(cols, 4).dim_feedforward(4 * cols);
    let (attention, encoder) = store.build(|vb| -> candle::Result<_> {
        let attention = nn::multihead_attention(cols, 4, 0., vb.pp("attention"))?;
        Ok((attention, nn::transformer_encoder_layer(config, vb.pp("encoder"))?))
    })?;
    let calls: [(&str, Call); 17] = [
        ("cumsum", &|| ops::cumsum(&x, 2)),
        ("cumsum, middle axis", &|| ops::cumsum(&x, 1)),
        ("log_sum_exp", &|| ops::log_sum_exp(&x, 2)),
        ("topk", &|| Ok(ops::topk(&x, 4, 2)?.values)),
        ("masked_fill", &|| ops::masked_fill(&x, &mask, 0.)),
        ("einsum", &|| ops::einsum("bqd,bkd->bqk", &[&x, &other])),
        ("scatter_reduce, mean", &|| scatter(Combine::Mean)),
        ("scatter_reduce, max", &|| scatter(Combine::Max)),
        ("segment_softmax", &|| ops::segment_softmax(&flat()?, &ids, rows)),
        ("index_select", &|| ops::index_select(&flat()?, &ids, 0)),
        ("embedding_bag, mean", &|| bags(nn::BagMode::Mean)),
        ("embedding_bag, max", &|| bags(nn::BagMode::Max)),
        ("topk of a quarter", &|| Ok(ops::topk(&x, cols / 4, 2)?.values)),
        ("multihead_attention", &|| attention.forward(&x, &x, &x, &ops::Attention::new(), true)),
        ("transformer_encoder_layer", &|| encoder.forward_t(&x, true)),
        ("kl_div", &|| loss::kl_div(&x, &other)),
        ("ctc", &|| loss::Ctc::new().forward(&x, &labels, &lengths[0], &lengths[1])),
    ];
    calls.into_iter().map(|(name, call)| Ok((name, least_seconds(call)?))).collect()
}

fn main() -> Result<()> {
    nn::tune_process();
    let [small, large] = [(2, 16, 24), (32, 200, 300)].map(times);
    println!("{}", serde_json::json!([small?, large?]));
    Ok(())
}
