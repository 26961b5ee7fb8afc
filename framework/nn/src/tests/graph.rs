//! Our ops inside Candle's graph, and the store behind them.

use candle_core::{DType, Device, Module, Result, Tensor};

use super::{ones, values, var};
use crate::internal::{context, lora};
use crate::layers::lora::lora;
use crate::*;

#[test]
fn a_tensor_used_by_our_ops_and_by_candles_sums_all_gradients() -> Result<()> {
    let x = var(&[1., 2.], &[2]);
    let y = ops::relu(&x)?;
    let loss = ((ops::add(&y, &ops::reshape(&y, 2)?)? + y.sqr()?)? + &*x)?.sum_all()?;
    for _ in 0..2 {
        assert_eq!(values(loss.backward()?.get(&x).unwrap()), [5., 7.]);
    }
    Ok(())
}

#[test]
fn a_graph_can_be_built_on_one_thread_and_finished_on_another() -> Result<()> {
    let x = var(&[-1., 2.], &[2]);
    let y = ops::relu(&x)?;
    let gradients =
        std::thread::spawn(move || ops::sum_all(&ops::add(&y, &y)?)?.backward()).join().unwrap()?;
    assert_eq!(values(gradients.get(&x).unwrap()), [0., 2.]);
    Ok(())
}

#[test]
fn collected_gradients_are_weighted_sums_and_leave_frozen_parameters_out() -> Result<()> {
    let store = ParamStore::new(0);
    let layer = store.build(|vb| linear(2, 1, vb))?;
    store.parameters()[1].set_trainable(false);
    let mut gradients = Gradients::new(&store.parameters())?;
    for (x, weight) in [([1f32, 2.], 1.), ([10., 20.], 3.)] {
        let ours = store.skipping_frozen(|| layer.forward(&Tensor::new(&x, &Device::Cpu)?))?;
        gradients.backward(&(ours.sum_all()? + layer.weight().sum_all()?)?, weight)?;
    }
    assert_eq!(gradients.iter_mut().collect::<Vec<_>>(), [Some(&mut [35f32, 66.][..]), None]);
    gradients.restart(Default::default());
    assert!(gradients.iter_mut().all(|sum| sum.is_none()));
    Ok(())
}

#[test]
fn a_frozen_layer_on_data_records_nothing() -> Result<()> {
    let store = ParamStore::new(0);
    let layer = store.build(|vb| linear(2, 1, vb))?;
    for parameter in store.parameters() {
        parameter.set_trainable(false);
    }
    assert!(!store.skipping_frozen(|| layer.forward(&ones(&[2])))?.track_op());
    Ok(())
}

#[test]
fn initial_values_depend_on_the_seed_and_the_name_only() -> Result<()> {
    let weight = |seed, names: &[&str]| {
        let layers = ParamStore::new(seed).build(|vb| {
            names.iter().map(|name| linear(3, 3, vb.pp(name))).collect::<Result<Vec<_>>>()
        })?;
        Ok::<_, candle_core::Error>(values(layers[names.len() - 1].weight()))
    };
    assert_eq!(weight(1, &["b"])?, weight(1, &["a", "b"])?);
    assert_ne!(weight(1, &["b"])?, weight(2, &["b"])?);
    assert_ne!(weight(1, &["b"])?, weight(1, &["a"])?);
    Ok(())
}

#[test]
fn replicas_share_parameters_and_not_buffers() -> Result<()> {
    let store = ParamStore::new(0);
    let [first, second] = [(); 2].map(|()| store.build(|vb| batch_norm(1, 1e-5, vb)).unwrap());
    first.forward_train(&Tensor::new(&[[1f32], [3.]], &Device::Cpu)?)?;
    assert_eq!(first.weight_and_bias().unwrap().0.id(), second.weight_and_bias().unwrap().0.id());
    assert_eq!(
        [values(first.running_mean()), values(second.running_mean())],
        [[f64::from(0.2f32)], [0.]]
    );
    Ok(())
}

#[test]
fn a_tensor_asked_for_after_building_is_refused() -> Result<()> {
    let kept = ParamStore::new(0).with_dtype(DType::F64).build(Ok::<_, candle_core::Error>)?;
    assert!(
        kept.get(2, "late")
            .unwrap_err()
            .to_string()
            .contains("late was asked for after the model was built")
    );
    Ok(())
}

#[test]
fn a_convolution_absorbs_its_batch_norm() -> Result<()> {
    let (conv, norm) = ParamStore::new(0).build(|vb| {
        Ok::<_, candle_core::Error>((
            conv2d(2, 3, 2, Default::default(), vb.pp("conv"))?,
            batch_norm(3, 1e-5, vb.pp("norm"))?,
        ))
    })?;
    let x = Rng::new(0).randn((2, 2, 4, 4), &Device::Cpu)?;
    norm.forward_train(&conv.forward(&x)?)?;
    super::assert_close(
        "output",
        &values(&conv.absorb_bn(&norm)?.forward(&x)?),
        &values(&x.apply(&conv)?.apply_t(&norm, false)?),
        1e-6,
    );
    Ok(())
}

#[test]
fn ties_are_recorded_and_a_clone_of_a_layer_is_none() -> Result<()> {
    type Build = fn(&VarBuilder) -> Result<Vec<Linear>>;
    fn adapted(vb: &VarBuilder) -> Result<Linear> {
        LoraConfig::new(1).on(["fc"]).add_to(|| linear(3, 3, vb.pp("fc")))
    }
    fn by_hand(base: Linear, vb: &VarBuilder) -> Result<Vec<Linear>> {
        lora(base.clone(), LoraConfig::new(1), vb.pp("fc")).map(|_| vec![base])
    }
    fn raw(vb: &VarBuilder) -> Result<Tensor> {
        vb.get((3, 3), "fc.weight")
    }
    let cases: [(Build, bool); 8] = [
        (|vb| Ok(vec![adapted(vb)?]), false),
        (|vb| Ok(vec![adapted(vb)?; 3]), false),
        (|vb| by_hand(linear(3, 3, vb.pp("fc"))?, vb), false),
        (|vb| by_hand(Linear::new(raw(vb)?, None), vb), true),
        (|vb| Ok(vec![adapted(vb)?, Linear::new(raw(vb)?, None)]), true),
        (|vb| adapted(vb).map(|fc| vec![Linear::new(fc.weight().clone(), None), fc]), true),
        (|vb| embedding(3, 3, vb.pp("fc")).and_then(|_| Ok(vec![adapted(vb)?])), true),
        (
            |vb| {
                let weight = raw(vb)?;
                Embedding::new(weight.clone(), 3);
                by_hand(Linear::new(weight, None), vb)
            },
            true,
        ),
    ];
    for (position, (build, is_tied)) in cases.into_iter().enumerate() {
        let store = ParamStore::new(0);
        let _replicas = [store.build(|vb| build(&vb))?, store.build(|vb| build(&vb))?];
        let expected = Vec::from_iter(is_tied.then_some("fc."));
        assert_eq!(Vec::from_iter(lora::unmergeable_layers(&store)), expected, "case {position}");
    }
    Ok(())
}

#[test]
fn a_clone_without_the_adapter_is_a_tie_once_it_is_applied() -> Result<()> {
    let store = ParamStore::new(0);
    let (plain, adapted) = store.build(|vb| {
        let plain = linear(3, 3, vb.pp("fc"))?;
        lora(plain.clone(), LoraConfig::new(1), vb.pp("fc")).map(|adapted| (plain, adapted))
    })?;
    ones(&[3]).apply_t(&adapted, true)?;
    assert!(lora::unmergeable_layers(&store).is_empty());
    ones(&[3]).apply(&plain)?;
    assert_eq!(Vec::from_iter(lora::unmergeable_layers(&store)), ["fc."]);
    Ok(())
}

#[test]
fn a_weight_that_a_training_step_takes_in_hand_is_a_tie() -> Result<()> {
    let store = ParamStore::new(0);
    let layer =
        store.build(|vb| LoraConfig::new(1).on(["fc"]).add_to(|| linear(3, 3, vb.pp("fc"))))?;
    layer.weight().sqr()?;
    context::step(true, || ones(&[3]).apply(&layer))?;
    assert!(lora::unmergeable_layers(&store).is_empty());
    context::step(true, || ones(&[1, 3]).matmul(layer.weight()))?;
    assert_eq!(Vec::from_iter(lora::unmergeable_layers(&store)), ["fc."]);
    Ok(())
}

#[test]
fn no_grad_detaches_the_usual_results_and_returns_any_other() -> Result<()> {
    let x = var(&[1.], &[1]);
    let square = || x.sqr().unwrap();
    let (first, second) = context::no_grad(|| (square(), square()));
    let listed = context::no_grad(|| x.sqr().map(|y| vec![y]))?;
    let state = context::no_grad(|| rnn::GRUState { h: square() });
    assert!([&first, &second, &listed[0], &state.h].iter().all(|y| !y.track_op()));

    let earlier = square();
    assert!(context::no_grad(|| earlier.clone()).track_op());
    assert_eq!(context::no_grad(|| earlier.dims()), [1]);
    Ok(())
}
