//! The recurrent layers, beside candle-nn's formulas. The workspace's tests hold them against PyTorch.

use candle_core::{Device, Result, Tensor};

use super::{assert_close, on_both_paths, ones, values};
use crate::parallel::ThreadPool;
use crate::rnn::{Direction, StackedConfig, stacked_gru, stacked_lstm};
use crate::runtime::{Isa, context};
use crate::*;

const CPU: &Device = &Device::Cpu;

/// The outputs, then the gradient of each parameter, by Candle's own backward pass.
fn outputs_and_gradients(cell: &impl RNN, x: &Tensor, store: &ParamStore) -> Result<Vec<f64>> {
    let outputs = cell.states_to_tensor(&cell.seq(x)?)?.flatten_all()?;
    let gradients = (&outputs * Rng::new(1).randn(outputs.shape(), CPU)?)?.sum_all()?.backward()?;
    let parameters = store.parameters();
    let gradients = parameters.iter().map(|parameter| gradients.get(parameter.tensor()).unwrap());
    Ok(std::iter::once(&outputs).chain(gradients).flat_map(values).collect())
}

#[test]
fn fused_layers_equal_candles_on_every_instruction_set() -> Result<()> {
    let pool = ThreadPool::new(3)?;
    for (batch, steps, hidden) in [(1, 1, 1), (7, 5, 19), (17, 3, 32)] {
        let x = Rng::new(0).randn((batch, steps, 3), CPU)?;
        let lstms = ParamStore::new(0);
        let our_lstm = lstms.build(|vb| lstm(3, hidden, Default::default(), vb))?;
        let their_lstm = lstms.build(|vb| candle_nn::lstm(3, hidden, Default::default(), vb))?;
        let grus = ParamStore::new(0);
        let our_gru = grus.build(|vb| gru(3, hidden, GRUConfig::default_no_bias(), vb))?;
        let their_gru = grus
            .build(|vb| candle_nn::gru(3, hidden, candle_nn::GRUConfig::default_no_bias(), vb))?;
        assert_eq!(our_gru.states_to_tensor(&our_gru.seq(&x)?)?.dims(), [batch, steps, hidden]);

        let expected_lstm = outputs_and_gradients(&their_lstm, &x, &lstms)?;
        let expected_gru = outputs_and_gradients(&their_gru, &x, &grus)?;
        let compare = || {
            assert_close(
                "lstm",
                &outputs_and_gradients(&our_lstm, &x, &lstms).unwrap(),
                &expected_lstm,
                1e-5,
            );
            assert_close(
                "gru",
                &outputs_and_gradients(&our_gru, &x, &grus).unwrap(),
                &expected_gru,
                1e-5,
            );
        };
        context::composed(compare);
        for isa in Isa::available() {
            pool.enter(|| context::with_isa(isa, compare));
        }
    }
    Ok(())
}

#[test]
fn a_backward_layer_reads_from_the_end() {
    on_both_paths(|| {
        let config = LSTMConfig { direction: Direction::Backward, ..Default::default() };
        let layer = ParamStore::new(0).build(|vb| lstm(2, 3, config, vb)).unwrap();
        let x = Rng::new(0).randn((2, 4, 2), CPU).unwrap();
        let states = layer.seq(&x).unwrap();
        let mut state = layer.zero_state(2).unwrap();
        for step in (0..4).rev() {
            state = layer.step(&x.get_on_dim(1, step).unwrap(), &state).unwrap();
            assert_close("h", &values(states[step].h()), &values(state.h()), 1e-6);
            assert_close("c", &values(states[step].c()), &values(state.c()), 1e-6);
        }
    });
}

#[test]
fn initial_values_are_within_pytorchs_bound() -> Result<()> {
    let store = ParamStore::new(0);
    store.build(|vb| {
        lstm(1, 256, Default::default(), vb.pp("a")).and(gru(
            1,
            256,
            Default::default(),
            vb.pp("b"),
        ))
    })?;
    let largest = |parameter: &Parameter| {
        values(parameter.tensor()).iter().fold(0., |max, w| w.abs().max(max))
    };
    assert_close(
        "bounds",
        &store.parameters().iter().map(largest).collect::<Vec<_>>(),
        &[0.0625; 8],
        1e-3,
    );
    Ok(())
}

#[test]
fn padding_may_hold_anything() {
    on_both_paths(|| {
        let store = ParamStore::new(0);
        let layer = store
            .build(|vb| stacked_gru(1, 2, StackedConfig::new().bidirectional(true), vb))
            .unwrap();
        let run = |padding: f32| {
            let x = Tensor::new(&[[[1.], [2.]], [[3.], [padding]]], CPU).unwrap();
            let outputs = layer
                .forward(&x, Some(&Tensor::new(&[2u32, 1], CPU).unwrap()), true)
                .unwrap()
                .outputs;
            let gradients = autograd::backward(&outputs).unwrap();
            [values(&outputs), values(gradients.get(store.parameters()[0].tensor()).unwrap())]
        };
        assert_eq!(run(f32::NAN), run(0.));
    });
}

#[test]
fn dropout_acts_between_layers_in_training() -> Result<()> {
    let config = StackedConfig::new().layers(2);
    let store = ParamStore::new(0);
    let plain = store.build(|vb| stacked_lstm(1, 4, config, vb))?;
    let dropping = store.build(|vb| stacked_lstm(1, 4, config.dropout(0.5), vb))?;
    let x = ones(&[2, 3, 1]);
    let expected = values(&plain.forward(&x, None, true)?.outputs);
    assert_eq!(values(&dropping.forward(&x, None, false)?.outputs), expected);
    let dropped = values(&dropping.forward(&x, None, true)?.outputs);
    assert!(dropped != expected && !dropped.contains(&0.));
    Ok(())
}

#[test]
fn bad_input_is_named() -> Result<()> {
    let build = |config| ParamStore::new(0).build(|vb| stacked_lstm(2, 3, config, vb));
    let layer = build(StackedConfig::new())?;
    let x = ones(&[2, 4, 2]);
    let with_lengths =
        |lengths: &[i64]| layer.forward(&x, Some(&Tensor::new(lengths, CPU)?), false).map(drop);
    let state = rnn::LSTMState::new(ones(&[1, 3]), ones(&[1, 3]));
    let failures = [
        (build(StackedConfig::new().layers(0)).map(drop), "at least 1 layer"),
        (build(StackedConfig::new().dropout(0.1)).map(drop), "only between 2 or more"),
        (
            layer.forward(&ones(&[2, 4, 3]), None, false).map(drop),
            "[2, 4, 3] is not (batch, time, 2)",
        ),
        (layer.forward(&ones(&[2, 0, 2]), None, false).map(drop), "has no steps"),
        (with_lengths(&[4, 5]), "a length of 5"),
        (with_lengths(&[4, -1]), "a length of -1"),
        (with_lengths(&[4]), "lengths [1]"),
        (layer.forward_from(&x, None, &[], false).map(drop), "0 initial states"),
        (layer.forward_from(&x, None, &[state], false).map(drop), "a state of [1, 3]"),
    ];
    for (result, part) in failures {
        let message = result.unwrap_err().to_string();
        assert!(message.starts_with("lstm: ") && message.contains(part), "{message}");
    }
    Ok(())
}
