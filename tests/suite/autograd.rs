//! Whole models that need our own backward pass, against PyTorch; see `fixtures/autograd.py`.

use std::collections::HashMap;

use candle_lightning::candle;
use candle_lightning::nn::autograd::{Grad, requires_grad};
use candle_lightning::nn::rnn::{StackedConfig, stacked_gru, stacked_lstm};
use candle_lightning::nn::{Block, context, ops};
use candle_lightning::prelude::*;
use candle_lightning::trainer::Accelerator;
use candle_lightning_strategies::Ipu;

use crate::support::*;

type Loss = Box<dyn Fn(&[Tensor]) -> candle::Result<Tensor> + Send + Sync>;

fn critic(vb: &VarBuilder) -> candle::Result<Loss> {
    let padded = nn::Conv2dConfig { padding: 1, ..Default::default() };
    let conv1 = nn::conv2d(2, 4, 3, nn::Conv2dConfig { stride: 2, ..padded }, vb.pp("conv1"))?;
    let conv2 = nn::conv2d(4, 4, 3, nn::Conv2dConfig { groups: 2, ..padded }, vb.pp("conv2"))?;
    let features = Block::new("features", move |images: &Tensor| {
        let x = ops::leaky_relu(&images.apply(&conv1)?, 0.2)?;
        x.apply(&conv2)?.relu()?.avg_pool2d(2)?.flatten_from(1)
    });
    let head = nn::seq()
        .add(nn::layer_norm(16, 1e-5, vb.pp("norm"))?)
        .add(nn::linear(16, 7, vb.pp("fc1"))?)
        .add(nn::Activation::Gelu)
        .add(nn::linear(7, 1, vb.pp("fc2"))?);
    Ok(Box::new(move |batch| {
        let [real, fake, share] = batch else { unreachable!() };
        let score = |images: &Tensor| images.apply(&features)?.apply(&head);
        let mixed = requires_grad(&(fake + (real - fake)?.broadcast_mul(share)?)?)?;
        let [slopes] = Grad::of(&score(&mixed)?).create_graph(true).wrt([&mixed])?;
        let penalty = (ops::norm(&slopes.flatten_from(1)?)? - 1.)?.sqr()?.mean_all()?;
        (score(fake)?.mean_all()? - score(real)?.mean_all()?)? + (penalty * 10.)?
    }))
}

fn tagger_loss(outputs: &Tensor, states: Vec<Tensor>, targets: &Tensor) -> candle::Result<Tensor> {
    let mut loss = nn::loss::mse(outputs, targets)?;
    for (at, state) in states.iter().enumerate() {
        loss = (loss + (state.sqr()?.mean_all()? * (at + 1) as f64)?)?;
    }
    Ok(loss)
}

fn tagger(cell: &str, vb: VarBuilder) -> candle::Result<Loss> {
    let config = StackedConfig::new().layers(2).bidirectional(true);
    if cell == "gru" {
        let gru = stacked_gru(3, 5, config, vb)?;
        return Ok(Box::new(move |batch| {
            let found = gru.forward(&batch[0], Some(&batch[1]), true)?;
            let states = found.last_states.into_iter().map(|state| state.h).collect();
            tagger_loss(&found.outputs, states, &batch[2])
        }));
    }
    let lstm = stacked_lstm(3, 5, config, vb)?;
    Ok(Box::new(move |batch| {
        let found = lstm.forward(&batch[0], Some(&batch[1]), true)?;
        let states = found.last_states.iter().map(|state| Tensor::stack(&[&state.h, &state.c], 0));
        tagger_loss(&found.outputs, states.collect::<candle::Result<_>>()?, &batch[2])
    }))
}

fn plain(vb: &VarBuilder) -> candle::Result<Loss> {
    let filters = vb.get((3, 2, 3, 3), "filters")?;
    let taps = vb.get((4, 3, 2), "taps")?;
    let mixer = vb.get((35, 2), "mixer")?;
    let first = Block::new("first", move |images: &Tensor| {
        let x = images.conv2d(&filters, 1, 1, 1, 1)?.relu()?;
        &x + x.max_pool2d_with_stride(3, 2)?.upsample_nearest2d(6, 6)?
    });
    let second = Block::new("second", move |x: &Tensor| {
        x.flatten_from(2)?.conv1d(&taps, 0, 1, 1, 1)?.matmul(&mixer.broadcast_left(3)?)
    });
    Ok(Box::new(move |batch| {
        (batch[0].apply(&first)?.apply(&second)? - &batch[1])?.sqr()?.mean_all()
    }))
}

/// One of the fixture's models, with the one batch that it is trained on.
struct Twin {
    loss: Loss,
    batch: Vec<Tensor>,
}

impl LightningModule for Twin {
    type Config = String;
    type Batch = Tensor;

    fn new(name: &String, vb: VarBuilder) -> Result<Self> {
        let loss = match name.as_str() {
            "critic" => critic(&vb),
            "plain" => plain(&vb),
            cell => tagger(cell, vb.pp("rnn")),
        }?;
        let mut batch = part(name, "batch");
        Ok(Self {
            loss,
            batch: (0..).map_while(|at: usize| batch.remove(&at.to_string())).collect(),
        })
    }

    fn training_step(&self, _: &Tensor, _: &mut Step) -> Result<Tensor> {
        Ok((self.loss)(&self.batch)?)
    }

    fn configure_optimizers(name: &String) -> Optimizers {
        let rate = if matches!(name.as_str(), "lstm" | "gru") { 0.1 } else { 0.002 };
        Sgd::new(rate).momentum(0.9).into()
    }
}

fn part(model: &str, part: &str) -> HashMap<String, Tensor> {
    let prefix = format!("{model}/{part}/");
    let own =
        |(name, tensor): (String, Tensor)| Some((name.strip_prefix(&prefix)?.to_owned(), tensor));
    fixture("autograd").into_iter().filter_map(own).collect()
}

fn assert_matches_pytorch(model: &str, builder: candle_lightning::TrainerBuilder) {
    let dir = temp_dir();
    let weights = dir.path().join("start.safetensors");
    candle::safetensors::save(&part(model, "start"), &weights).unwrap();
    let trainer = builder.weights(weights).max_steps(12).build().unwrap();
    let fitted = trainer.fit::<Twin>(&model.to_owned(), &numbers(0..48, 1)).unwrap();
    let store = fitted.model.store();
    let flat = |tensors: HashMap<String, Tensor>| -> Vec<_> {
        store.parameters().iter().flat_map(|parameter| values(&tensors[parameter.name()])).collect()
    };
    let drift =
        drift(&flat_parameters(store), &flat(part(model, "end")), &flat(part(model, "start")));
    println!("{model}: {drift:.1e}");
    assert!(fitted.report.global_step == 12 && drift < 1e-3, "{model} drifted by {drift}");
}

fn assert_matches_everywhere(model: &str) {
    on_every_strategy(2, |strategy| assert_matches_pytorch(model, strategy(quiet())));
    assert_matches_pytorch(model, quiet().accelerator(Accelerator::Generic));
    context::portable(|| assert_matches_pytorch(model, quiet()));
}

#[test]
fn a_critic_with_a_gradient_penalty() {
    assert_matches_everywhere("critic");
    let trial = quiet().fast_dev_run(1).build().unwrap();
    trial.fit::<Twin>(&"critic".to_owned(), &numbers(0..1, 1)).unwrap();
    assert_matches_pytorch("critic", quiet().strategy(SingleDevice::new().recompute(true)));
}

#[test]
fn bidirectional_recurrent_layers_on_ragged_sequences() {
    assert_matches_everywhere("lstm");
    assert_matches_everywhere("gru");
}

#[test]
fn a_model_of_tensor_methods() {
    assert_matches_everywhere("plain");
    let pipeline = Ipu::new().ipus_per_replica(2).gradient_accumulation(4);
    assert_matches_pytorch("plain", quiet().strategy(pipeline.clone()));
    assert_matches_pytorch("plain", quiet().strategy(pipeline.recompute(true)));
}
