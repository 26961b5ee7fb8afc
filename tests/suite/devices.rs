//! Choosing devices, and the path that those other than the CPU take.

use candle_lightning::callbacks::{Ema, GradientNorms};
use candle_lightning::cli::Cli;
use candle_lightning::optim::Lamb;
use candle_lightning::prelude::*;
use candle_lightning::trainer::Accelerator;
use candle_lightning_examples::fashion_mnist::FashionMnist;
use candle_lightning_examples::models::{Arch, Classifier, Hparams};
use candle_lightning_strategies::DataParallel;

use crate::support::*;

#[test]
fn accelerator_and_devices_choose_the_strategy() -> Result<()> {
    let strategy = |flags: &str| -> Result<_> {
        let config = Cli::<Classifier, FashionMnist>::new(Trainer::builder())
            .parse(flags.split(' '))?
            .config()?;
        Ok(["type", "replicas", "gradient_accumulation"]
            .map(|key| config["strategy"][key].to_string())
            .join(" "))
    };
    assert_eq!(
        strategy("--trainer.devices=3 --strategy.gradient_accumulation=2")?,
        "\"data_parallel\" 3 2"
    );
    assert_eq!(strategy("--trainer.accelerator=ipu --trainer.devices=4")?, "\"ipu\" 4 1");
    assert_eq!(
        strategy("--strategy=ipu --strategy.ipus_per_replica=2 --trainer.devices=8")?,
        "\"ipu\" 4 1"
    );
    assert_eq!(
        strategy(
            "--strategy=ipu --strategy.replicas=2 --trainer.accelerator=ipu --trainer.devices=8"
        )?,
        "\"ipu\" 2 1"
    );
    assert_fails(
        strategy("--strategy=data_parallel --strategy.replicas=2 --trainer.devices=3"),
        &["differs from trainer.devices"],
    );
    assert_fails(
        strategy("--strategy=data_parallel --trainer.accelerator=ipu"),
        &["does not go with"],
    );
    assert_fails(
        strategy("--trainer.accelerator=generic --trainer.half_accumulators"),
        &["only with trainer.accelerator=cpu"],
    );
    if !candle_lightning::candle::utils::metal_is_available() {
        assert_fails(strategy("--trainer.accelerator=mps"), &["`metal` feature"]);
    }
    Ok(())
}

#[test]
fn the_generic_path_trains_saves_and_resumes_as_the_cpus_does() -> Result<()> {
    let hparams = Hparams { dropout: 0.2, ..tiny(Arch::Mlp) };
    let start = flat_parameters(Model::<Classifier>::new(&hparams, 0)?.store());
    for (optimizers, is_sharded) in
        [(Sgd::new(0.02).momentum(0.9).into(), false), (Optimizers::from(Lamb::new(0.01)), true)]
    {
        let fit = |root: &tempfile::TempDir, accelerator, steps: usize| {
            let builder = writing_to(root.path())
                .accelerator(accelerator)
                .max_steps(steps)
                .resume("last")
                .optimizers(optimizers.clone());
            let strategy = DataParallel::new()
                .replicas(3)
                .gradient_accumulation(2)
                .recompute(true)
                .shard_optimizer_state(is_sharded);
            let builder = builder
                .strategy(strategy)
                .gradient_clip_val(0.5)
                .callback(Ema::new(0.5))
                .callback(GradientNorms::new());
            builder
                .build()
                .unwrap()
                .fit::<Classifier>(&hparams, &(clothes(59, 2, 0.1), clothes(9, 2, 0.)))
                .unwrap()
        };
        let (expected, root) = (fit(&temp_dir(), Accelerator::Cpu, 5), temp_dir());
        fit(&root, Accelerator::Generic, 2);
        let found = fit(&root, Accelerator::Generic, 5);
        assert_eq!(found.model.store().parameters()[0].copies().len(), 3);
        assert!(
            drift(
                &flat_parameters(found.model.store()),
                &flat_parameters(expected.model.store()),
                &start
            ) < 1e-3
        );
        let [found, expected] = [found, expected]
            .map(|fitted| ["val_loss", "grad_norm"].map(|name| fitted.report.metrics[name]));
        assert_close("metrics", &found, &expected, 1e-4);
    }
    Ok(())
}
