//! Five updates of each example model give PyTorch's weights, on every strategy.

use candle_lightning::nn::context;
use candle_lightning::prelude::*;
use candle_lightning_examples::models::{Arch, Classifier, Hparams};

use crate::support::*;

fn assert_matches_pytorch(model: &str, hparams: &Hparams, (kind, optimizers): (&str, Optimizers)) {
    let expected = fixture(&format!("{model}-{kind}"));
    on_every_strategy(4, |strategy| {
        let builder = strategy(quiet())
            .weights(fixture_path(&format!("{model}-start.safetensors")))
            .optimizers(optimizers.clone());
        let fitted =
            builder.build().unwrap().fit::<Classifier>(hparams, &clothes(59, 3, 0.)).unwrap();
        let store = fitted.model.store();
        let start = parameters_in_fixture(&format!("{model}-start"), store);
        let end = parameters_in_fixture(&format!("{model}-{kind}"), store);
        let drift = drift(&flat_parameters(store), &end, &start);
        println!("{model} with {kind}: {drift:.1e}");
        assert!(fitted.report.global_step == 5 && drift < 1e-3, "{model} drifted by {drift}");
        // Running statistics are per replica, so only one replica sees what PyTorch's did.
        for (name, buffer) in store.buffers(0).iter().filter(|_| store.buffers(1).is_empty()) {
            assert_close(name, &values(buffer), &values(&expected[name]), 1e-5);
        }
    });
}

fn sgd() -> (&'static str, Optimizers) {
    ("sgd", Sgd::new(0.02).momentum(0.9).into())
}

#[test]
fn cnn() {
    assert_matches_pytorch("cnn", &tiny(Arch::Cnn), sgd());
    assert_matches_pytorch("cnn", &Hparams { fused: false, ..tiny(Arch::Cnn) }, sgd());
}

#[test]
fn mlp() {
    assert_matches_pytorch("mlp", &tiny(Arch::Mlp), sgd());
    assert_matches_pytorch("mlp", &tiny(Arch::Mlp), ("adam", Adam::new(1e-3).into()));
}

#[test]
fn vit() {
    assert_matches_pytorch("vit", &tiny(Arch::Vit), sgd());
}

#[test]
fn without_vector_instructions() {
    context::portable(|| [cnn(), mlp(), vit()]);
}

#[test]
fn composed_of_candles_own_ops() {
    context::composed(|| [cnn(), mlp(), vit()]);
}
