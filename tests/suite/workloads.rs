//! CLIP and the masked autoencoder, against PyTorch and across strategies; see `fixtures/multimodal.py`.

use candle_lightning::prelude::*;
use candle_lightning_examples::clip::{Clip, ClipHparams, Pairs};
use candle_lightning_examples::mae::{Mae, MaeHparams};
use candle_lightning_examples::models::transformer::Transformer;
use candle_lightning_examples::pictures::Format;
use candle_lightning_strategies::Ipu;

use crate::support::*;

const PICTURES: Format = Format { size: 28, channels: 1, patch: 7 };

fn layers(width: usize) -> Transformer {
    Transformer { width, depth: 2, heads: 2 }
}

/// One update at a rate of 1 subtracts the gradient.
fn assert_matches_pytorch<M: LightningModule<Batch: Clone>>(
    name: &str,
    hparams: &M::Config,
    batch: M::Batch,
) -> Result<()> {
    let (start, expected) = (fixture(&format!("{name}-start")), fixture(&format!("{name}-step")));
    let plain = quiet()
        .weights(fixture_path(&format!("{name}-start.safetensors")))
        .optimizers(Sgd::new(1.));
    for builder in
        [plain.clone(), plain.strategy(Ipu::new().ipus_per_replica(4).gradient_accumulation(7))]
    {
        let fitted =
            builder.build()?.fit::<M>(hparams, &DataLoader::repeating(batch.clone(), 1))?;
        assert_close(
            "loss",
            &[fitted.report.metrics["train_loss"]],
            &values(&expected["loss"]),
            1e-5,
        );
        for parameter in fitted.model.store().parameters() {
            let gradient = (&start[parameter.name()] - parameter.tensor().as_tensor())?;
            assert_close(
                parameter.name(),
                &values(&gradient),
                &values(&expected[parameter.name()]),
                1e-4,
            );
        }
        fitted.model.store().buffers(0).iter().for_each(|(name, queue)| {
            assert_close(name, &values(queue), &values(&expected[name]), 1e-5)
        });
    }
    candle_lightning::check_gradients::<M>(hparams, batch)
}

fn clip() -> (ClipHparams, Pairs) {
    let (inputs, image, text) = (fixture("clip-step"), layers(8), layers(4));
    let hparams = ClipHparams {
        pictures: PICTURES,
        image,
        text,
        context_length: 5,
        vocab_size: 9,
        embed_dim: 6,
        memory_size: 2,
        batch_size: 3,
    };
    (
        hparams,
        Pairs {
            images: inputs["images"].clone(),
            texts: inputs["texts"].to_dtype(DType::U32).unwrap(),
            classes: None,
        },
    )
}

#[test]
fn clips_loss_gradients_and_queues_are_pytorchs() -> Result<()> {
    let (hparams, pairs) = clip();
    assert_matches_pytorch::<Clip>("clip", &hparams, pairs)
}

#[test]
fn the_autoencoders_loss_and_gradients_are_pytorchs() -> Result<()> {
    let inputs = fixture("mae-step");
    let hparams = MaeHparams {
        pictures: PICTURES,
        encoder: layers(8),
        decoder: layers(4),
        norm_pix_loss: true,
        ..MaeHparams::default()
    };
    assert_matches_pytorch::<Mae>(
        "mae",
        &hparams,
        (inputs["images"].clone(), inputs["order"].clone(), Tensor::zeros(3, DType::U32, CPU)?),
    )
}

/// The text tower takes nothing from the image tower, and yet must be done with before it.
#[test]
fn each_towers_backward_pass_runs_on_its_own_ipus() -> Result<()> {
    let ((hparams, pairs), root) = (clip(), temp_dir());
    let ipu = Ipu::new()
        .gradient_accumulation(7)
        .stage(1, ["image.1"])
        .stage(2, ["words"])
        .stage(3, ["text.1"]);
    writing_to(root.path())
        .profiler(true)
        .strategy(ipu)
        .build()?
        .fit::<Clip>(&hparams, &DataLoader::repeating(pairs, 1))?;
    let backward = trace(&version(&root, 0)).into_iter().filter(|span| span.1.contains("backward"));
    assert_eq!(
        backward.map(|span| span.0).collect::<Vec<_>>(),
        ["IPU 3", "IPU 2", "IPU 1", "IPU 0"]
    );
    Ok(())
}
