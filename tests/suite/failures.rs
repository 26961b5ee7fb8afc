//! Bad input and failing code end in a clear error, never in a hang.

use candle_lightning::prelude::*;
use candle_lightning_examples::models::{Arch, Classifier};
use candle_lightning_strategies::{DataParallel, Ipu};

use crate::support::*;

#[test]
fn zero_and_absurd_counts_are_refused() {
    for count in [0, 1 << 40, usize::MAX] {
        let cases = [
            (
                "strategy.gradient_accumulation",
                quiet().strategy(SingleDevice::new().gradient_accumulation(count)),
            ),
            (
                "strategy.gradient_accumulation",
                quiet().strategy(DataParallel::new().gradient_accumulation(count)),
            ),
            (
                "strategy.gradient_accumulation",
                quiet().strategy(Ipu::new().gradient_accumulation(count)),
            ),
            ("strategy.replicas", quiet().strategy(DataParallel::new().replicas(count))),
            ("strategy.replicas", quiet().strategy(Ipu::new().replicas(count))),
            ("strategy.device_iterations", quiet().strategy(Ipu::new().device_iterations(count))),
            ("trainer.threads", quiet().threads(count)),
            ("trainer.log_every_n_steps", quiet().log_every_n_steps(count)),
        ];
        for (key, builder) in cases {
            assert_eq!(
                assert_fails(builder.build(), &[key, &format!("got {count}")]).exit_code(),
                2
            );
        }
        assert_fails(
            script().fit(quiet(), &numbers(0..4, count)),
            &["data.batch_size", &format!("got {count}")],
        );
    }
    assert_fails(
        quiet().strategy(Ipu::new().replicas(6)).build(),
        &["powers of two", "4 or 8", "auto_round_num_ipus"],
    );
}

#[test]
fn empty_data_is_refused() {
    assert_fails(script().fit(quiet(), &numbers([], 2)), &["training dataset is empty"]);
    assert_fails(
        script().fit(quiet(), &(numbers([1], 2), numbers([], 2))),
        &["validation_step", "empty"],
    );
    assert_fails(
        script().fit(quiet(), &numbers([1], 2).drop_last(true)),
        &["1 training samples do not fill a batch of 2"],
    );
    let nothing = candle_lightning::data::Stream::new(|| Ok(std::iter::empty::<Result<f32>>()));
    assert_fails(
        script().fit(quiet().max_epochs(1_000_000), &DataLoader::from_stream(nothing, 2)),
        &["no batch"],
    );
}

#[test]
fn a_label_out_of_range_names_the_label() -> Result<()> {
    let shifted = clothes(8, 4, 0.).map_batch(|(images, labels)| Ok((images, (labels + 10.)?)));
    assert_fails(
        quiet().build()?.fit::<Classifier>(&tiny(Arch::Mlp), &shifted),
        &["label 19", "10 classes"],
    );
    Ok(())
}

#[test]
fn unwritable_paths_fail_before_any_training() {
    let dir = temp_dir();
    let file = dir.path().join("file");
    std::fs::write(&file, "").unwrap();
    let never = script().train(|_, _, _| panic!("trained"));
    let checkpoint = candle_lightning::callbacks::ModelCheckpoint::new().dirpath(&file);
    for builder in [
        writing_to(&file),
        quiet().export(file.join("out")),
        quiet().summary(file.join("out")),
        writing_to(dir.path()).checkpoint(checkpoint),
    ] {
        assert!(matches!(
            assert_fails(never.fit(builder, &numbers([1], 1)), &[file.to_str().unwrap()]),
            Error::Io { .. }
        ));
    }
}

#[test]
fn an_error_or_a_panic_on_one_replica_comes_back_with_its_number() {
    let failing = script().train(|weight, batch, step| {
        if step.batch_idx() == 5 {
            Err(Error::other("no luck"))
        } else {
            mean_gradient(weight, batch)
        }
    });
    let panicking = script().train(|weight, batch, step| {
        if step.batch_idx() == 5 { panic!("no luck") } else { mean_gradient(weight, batch) }
    });
    for script in [failing, panicking] {
        for threads in [1, 2, 5] {
            let (spy, exceptions) = Spy::at("on_exception", |run| run.global_step());
            let builder =
                quiet().threads(threads).callback(spy).strategy(DataParallel::new().replicas(4));
            assert_fails(
                script.fit(builder, &numbers(0..1000, 1)),
                &["replica 1 failed in training_step", "no luck"],
            );
            assert_eq!(exceptions.take(), [1]);
        }
        on_every_strategy(2, |strategy| {
            drop(assert_fails(script.fit(strategy(quiet()), &numbers(0..9, 1)), &["no luck"]))
        });
    }
}

#[test]
fn mistakes_in_a_module_are_explained() {
    let data = &(numbers(0..4, 2), numbers(0..4, 2));
    assert_fails(
        script().train(|weight, batch, _| Ok(batch.broadcast_mul(weight)?)).fit(quiet(), data),
        &["the loss must be one number", "[2]"],
    );
    assert_fails(
        script()
            .evaluate(|_, _, _| panic!("early"))
            .train(|_, _, _| panic!("late"))
            .fit(quiet(), data),
        &["validation_step", "early"],
    );
    assert_fails(
        script().evaluate(|_, _, step| step.log("two\nlines", 1.).map(drop)).fit(quiet(), data),
        &["\"two\\nlines\"", "control characters"],
    );
    assert_fails(
        script()
            .hooks(
                |hook, _| if hook == "on_train_epoch_end" { panic!("in a hook") } else { Ok(()) },
            )
            .fit(quiet(), data),
        &["in a hook"],
    );
}

#[test]
fn an_empty_batch_passes_a_training_batch_norm() -> Result<()> {
    let store = nn::ParamStore::new(0);
    let norm = store.build(|vb| nn::batch_norm(2, 1e-5, vb))?;
    let output = Tensor::zeros((0, 2, 4, 4), DType::F32, CPU)?.apply_t(&norm, true)?;
    assert_eq!(output.dims(), [0, 2, 4, 4]);
    let buffers: std::collections::HashMap<_, _> = store.buffers(0).into_iter().collect();
    assert_eq!(values(&buffers["running_mean"]), [0., 0.]);
    assert_eq!(values(&buffers["running_var"]), [1., 1.]);
    Ok(())
}

#[test]
fn a_result_beyond_all_memory_is_an_error() -> Result<()> {
    let column = Tensor::zeros((1 << 23, 1), DType::F32, CPU)?;
    let product = column.apply(&nn::Linear::new(column.clone(), None));
    assert_fails(product.map_err(Error::from), &["linear", "[8388608, 8388608]", "GB"]);
    Ok(())
}

/// Two weights with an optimizer each. The one that it is configured with gets a loss of NaN.
struct Pair {
    weights: [Tensor; 2],
    failing: usize,
}

impl LightningModule for Pair {
    type Config = usize;
    type Batch = Tensor;

    fn new(&failing: &usize, vb: VarBuilder) -> Result<Self> {
        Ok(Self { weights: [vb.get((), "first")?, vb.get((), "second")?], failing })
    }

    fn training_step(&self, _: &Tensor, step: &mut Step) -> Result<Tensor> {
        let turn = step.optimizer_idx();
        let factor = if turn == self.failing { f64::NAN } else { 1. };
        Ok((&self.weights[turn] * factor)?)
    }

    fn configure_optimizers(_: &usize) -> Optimizers {
        ["first", "second"].map(|name| OptimizerConfig::new(Sgd::new(1.)).parameters([name])).into()
    }
}

#[test]
fn a_failing_optimizer_says_whether_an_earlier_one_has_changed_weights() {
    let fit = |failing| quiet().build()?.fit::<Pair>(&failing, &numbers([1], 1));
    assert_fails(fit(0), &["the weights were not changed"]);
    assert_fails(fit(1), &["the earlier optimizers of that update have changed their weights"]);
}
