//! Frozen weights in few bits, adapters by name, and the output layer that holds few logits.

use candle_lightning::candle::quantized::{GgmlDType, QTensor};
use candle_lightning::nn::autograd::{Grad, requires_grad};
use candle_lightning::nn::frozen::{self, Format};
use candle_lightning::nn::{Activation, LoraConfig, ParamStore, Rng};
use candle_lightning::prelude::*;

use crate::support::*;

/// What Candle itself makes of `weight` in this format.
fn rounded(weight: &Tensor, format: Format) -> Result<Tensor> {
    let through = |dtype| QTensor::quantize(weight, dtype)?.dequantize(CPU);
    Ok(match format {
        Format::Bf16 => through(GgmlDType::BF16)?,
        Format::F16 => through(GgmlDType::F16)?,
        Format::Q8 => through(GgmlDType::Q8_0)?,
        Format::Q4 => through(GgmlDType::Q4_0)?,
        _ => weight.clone(),
    })
}

#[test]
fn a_frozen_layer_computes_with_the_values_that_its_format_holds() -> Result<()> {
    let mut rng = Rng::new(0);
    for format in [Format::F32, Format::Bf16, Format::F16, Format::Q8, Format::Q4] {
        for [rows, inputs, outputs] in [[1, 32, 32], [3, 96, 1056], [70, 1120, 64], [150, 544, 608]]
        {
            for is_transposed in [false, true] {
                let shape = if is_transposed { (inputs, outputs) } else { (outputs, inputs) };
                let weight = (rng.randn(shape, CPU)? / (inputs as f64).sqrt())?;
                let bias = rng.randn(outputs, CPU)?;
                let published = [("weight".into(), weight.clone()), ("bias".into(), bias.clone())];
                let store = ParamStore::new(0).with_pretrained(published.into());
                let config = nn::LinearConfig { is_transposed, ..Default::default() };
                let layer = store.build(|vb| {
                    frozen::hold(format, || nn::linear_with(inputs, outputs, config, vb))
                })?;
                assert!(store.parameters().is_empty());

                let x = requires_grad(&rng.randn((rows, inputs), CPU)?)?;
                let dy = rng.randn((rows, outputs), CPU)?;
                let y = x.apply(&layer)?;
                let factor = rounded(&weight, format)?;
                let factor = if is_transposed { factor } else { factor.t()? };
                let what = format!("{format:?} of {shape:?}");
                assert_close(
                    &what,
                    &values(&y),
                    &values(&x.matmul(&factor)?.broadcast_add(&bias)?),
                    2e-5,
                );
                let dx = Grad::of(&y).weights(&dy).wrt_all(&[&x])?.remove(0);
                assert_close(&what, &values(&dx), &values(&dy.matmul(&factor.t()?)?), 5e-5);
            }
        }
    }
    Ok(())
}

#[test]
fn adapters_go_on_the_named_layers_of_a_model_that_knows_nothing_of_them() -> Result<()> {
    let model = |vb: VarBuilder| -> Result<_> {
        let first = nn::linear(8, 8, vb.pp("block.up"))?;
        Ok(nn::seq().add(first).add(Activation::Relu).add(nn::linear(8, 8, vb.pp("block.setup"))?))
    };
    let adapted = |target: &str| -> Result<Vec<String>> {
        let store = ParamStore::new(0);
        store.build(|vb| LoraConfig::new(2).on([target]).add_to(|| model(vb)))?;
        let names = store.parameters().into_iter().map(|parameter| parameter.name().to_owned());
        Ok(names.filter(|name| name.contains("lora")).collect())
    };
    assert_eq!(adapted("up")?, ["block.up.lora_A", "block.up.lora_B"]);
    assert_fails(adapted("down"), &["\"down\" names no linear layer", "setup"]);
    Ok(())
}

#[test]
fn the_output_layer_in_parts_has_the_loss_and_the_gradients_of_all_logits() -> Result<()> {
    let store = ParamStore::new(0);
    let head = store.build(|vb| nn::linear(6, 11, vb))?;
    let hidden = requires_grad(&Rng::new(1).randn((2, 5, 6), CPU)?)?;
    let labels = Tensor::new(&[[3i64, -100, 10, 0, 0], [-100, 7, 7, 1, -100]], CPU)?;
    let outcome = |loss: Tensor| -> Result<Vec<f64>> {
        let value = values(&loss);
        let inputs = [&hidden, head.weight(), head.bias().unwrap()];
        Ok(Grad::of(&(loss * 3.)?).wrt_all(&inputs)?.iter().flat_map(values).chain(value).collect())
    };
    let logits = hidden.apply(&head)?.flatten_to(1)?;
    let expected = outcome(nn::loss::cross_entropy(&logits, &labels.flatten_all()?)?)?;
    for rows in [1, 3, 7] {
        let found = outcome(nn::loss::linear_cross_entropy_by(rows, &hidden, &head, &labels)?)?;
        assert_close("in parts", &found, &expected, 1e-5);
    }
    assert!(nn::loss::linear_cross_entropy(&hidden, &head, &(labels.ones_like()? * 11.)?).is_err());
    Ok(())
}

#[test]
fn a_gated_activation_is_the_product_of_its_parts() -> Result<()> {
    let mut rng = Rng::new(2);
    let gate = requires_grad(&rng.randn((3, 700), CPU)?)?;
    let up = requires_grad(&rng.randn((3, 700), CPU)?)?;
    let dy = rng.randn((3, 700), CPU)?;
    let outcome = |y: Tensor| -> Result<Vec<f64>> {
        let result = values(&y);
        Ok(Grad::of(&y)
            .weights(&dy)
            .wrt_all(&[&gate, &up])?
            .iter()
            .flat_map(values)
            .chain(result)
            .collect())
    };
    let by_hand = (&gate / (gate.neg()?.exp()? + 1.)? * &up)?;
    assert_close("silu", &outcome(Activation::Silu.gated(&gate, &up)?)?, &outcome(by_hand)?, 1e-5);
    Ok(())
}
