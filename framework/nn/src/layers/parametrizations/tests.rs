use std::sync::Arc;

use crate::runtime::context::{Tracking, logging_statistics, step};
use crate::tests::prelude::*;

fn spectral(store: &ParamStore) -> Result<SpectralNorm<Linear>> {
    store.build(|vb| spectral_norm(Default::default(), vb, |vb| linear(6, 5, vb)))
}

/// Gives the store's layer another weight, whose singular vectors it has yet to find.
fn redraw(store: &ParamStore) -> Result<()> {
    store.parameters()[0].tensor().set(&Rng::new(7).randn((5, 6), &Device::Cpu)?)
}

fn buffers(store: &ParamStore) -> Vec<Vec<f64>> {
    store.buffers(0).iter().map(|(_, buffer)| values(buffer)).collect()
}

#[test]
fn a_new_weight_norm_has_the_weight_that_was_drawn() -> Result<()> {
    let build =
        |vb: VarBuilder| weight_norm(1, vb.pp("c"), |vb| conv1d(3, 4, 2, Default::default(), vb));
    let (store, map) = (ParamStore::new(0), VarMap::new());
    let layers =
        [store.build(build)?, build(VarBuilder::from_varmap(&map, DType::F32, &Device::Cpu))?];
    let names: Vec<_> = store.parameters().iter().map(|one| one.name().to_owned()).collect();
    let direction = "c.parametrizations.weight.original1";
    assert_eq!(names, [direction, "c.bias", "c.parametrizations.weight.original0"]);
    let drawn =
        [values(store.parameters()[0].tensor()), values(&map.data().lock().unwrap()[direction])];
    for (layer, drawn) in layers.iter().zip(drawn) {
        assert_close("weight", &values(layer.layer()?.weight()), &drawn, 1e-6);
    }
    Ok(())
}

#[test]
fn the_power_iteration_finds_the_largest_singular_value() -> Result<()> {
    let weight = Tensor::new(&[[0f32, 4., 0.], [1., 0., 0.]], &Device::Cpu)?;
    let given = [("parametrizations.weight.original".to_owned(), weight)];
    let store = ParamStore::new(0).with_pretrained(given.into());
    let layer = store.build(|vb| spectral_norm(Default::default(), vb, |vb| linear(3, 2, vb)))?;
    assert_close(
        "weight",
        &values(layer.layer(false)?.weight()),
        &[0., 1., 0., 0.25, 0., 0.],
        1e-6,
    );
    Ok(())
}

#[test]
fn recomputing_and_logging_change_neither_gradients_nor_vectors() -> Result<()> {
    let run = |recomputes: bool, tracking: Option<Tracking>| -> Result<_> {
        let store = ParamStore::new(0);
        let block = Block::new("block", spectral(&store)?);
        redraw(&store)?;
        let before = buffers(&store);
        let x = Rng::new(1).randn((3, 6), &Device::Cpu)?;
        let forward = || block.call([&x], |layer, [x]| Ok([layer.forward_t(x, true)?]));
        let gradients = || {
            let [y] = match recomputes {
                true => block::with_scheduler(Arc::new(block::RecomputeAll), forward),
                false => forward(),
            }?;
            autograd::backward(&y.sqr()?.sum_all()?)
        };
        let (gradients, log) = match tracking {
            Some(tracking) => logging_statistics(tracking, || step(true, gradients)),
            None => (gradients(), Default::default()),
        };
        assert_eq!(log.deferred.len(), if tracking.is_some() { 2 } else { 0 });
        assert_eq!(buffers(&store) == before, tracking.is_some());
        log.deferred.iter().try_for_each(|one| one.running.set(&one.batch))?;
        Ok((values(gradients?.get(store.parameters()[0].tensor()).unwrap()), buffers(&store)))
    };
    let expected = run(false, None)?;
    for tracking in [None, Some(Tracking::AtOnce), Some(Tracking::Deferred)] {
        for recomputes in [false, true] {
            assert_eq!(run(recomputes, tracking)?, expected);
        }
    }
    Ok(())
}

#[test]
fn evaluation_leaves_the_vectors_alone() -> Result<()> {
    let store = ParamStore::new(0);
    let layer = spectral(&store)?;
    redraw(&store)?;
    let before = buffers(&store);
    layer.layer(false)?;
    let (result, log) = logging_statistics(Tracking::AtOnce, || step(false, || layer.layer(true)));
    result?;
    assert!(log.deferred.is_empty() && buffers(&store) == before);
    Ok(())
}

#[test]
fn what_cannot_be_normalised_is_refused() {
    fn refusal<L>(build: impl FnOnce(VarBuilder) -> Result<L>) -> String {
        ParamStore::new(0).build(build).err().expect("it is refused").to_string()
    }
    let plain = |vb: VarBuilder| linear(3, 2, vb);
    let never = SpectralNormConfig { n_power_iterations: 0, ..Default::default() };
    let adapted = |vb: VarBuilder| {
        LoraConfig::new(1).on(["fc"]).add_to(|| weight_norm(0, vb.pp("fc"), plain))
    };
    for (message, part) in [
        (refusal(|vb| weight_norm(2, vb, plain)), "[2, 3] is empty or has no axis 2"),
        (refusal(|vb| weight_norm(0, vb, |vb| plain(vb.pp("inner")))), "without a further prefix"),
        (refusal(|vb| spectral_norm(never, vb, plain)), "n_power_iterations must be at least 1"),
        (refusal(adapted), "leave it out of the adapters"),
    ] {
        assert!(message.contains(part), "{message}");
    }
}
