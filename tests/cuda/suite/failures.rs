//! What goes wrong on the device is found out, named, and costs no checkpoint.

use candle_lightning::callbacks::ModelCheckpoint;
use candle_lightning::data::TensorDataset;
use candle_lightning::nn::internal::device;
use candle_lightning::nn::{ParamStore, autograd};
use candle_lightning::prelude::*;
use candle_lightning::trainer::NonFinite;
use candle_lightning_examples::models::{Arch, Classifier};
use candle_lightning_strategies::DataParallel;

use crate::gpu::{gpu, swap_capacity};
use crate::support::*;
use crate::workloads::*;

/// One weight whose gradients are 1, 2, 3 and so on, but whose loss is `spoiled` at step 2.
fn spoiled_at_step_two(spoiled: fn(&Tensor) -> Result<Tensor>) -> Script {
    script().train(move |weight, batch, step| match step.global_step() {
        2 => spoiled(weight),
        _ => mean_gradient(weight, batch),
    })
}

#[test]
fn an_update_that_is_not_finite_is_held_back_with_all_after_it() {
    let _gpu = gpu();
    let infinite_loss: fn(&Tensor) -> Result<Tensor> = |weight| Ok((weight + f64::INFINITY)?);
    let infinite_gradient: fn(&Tensor) -> Result<Tensor> =
        |weight| Ok((weight - weight.detach())?.sqrt()?);
    for (spoiled, what) in [(infinite_loss, "loss of batch"), (infinite_gradient, "gradient")] {
        for (iterations, replicas) in [(1, 1), (6, 1), (100, 2)] {
            let root = temp_dir();
            let (watching, stores) = Spy::at("on_exception", |run| run.store().clone());
            let builder = on_cuda(writing_to(root.path())).callback(watching);
            let strategy = DataParallel::new().replicas(replicas).device_iterations(iterations);
            let data = numbers((1..7).flat_map(|number| vec![number; replicas]), 1);
            let result = spoiled_at_step_two(spoiled).fit(builder.strategy(strategy), &data);
            assert_fails(result, &[what, "at step 2", "weights", "not changed"]);
            let store: ParamStore = stores.take().remove(0);
            let copies = store.parameters()[0].copies();
            assert_eq!(flat(copies.iter().map(|copy| copy.as_tensor())), vec![-3.; copies.len()]);
            assert!(
                contents(root.path()).keys().all(|path| !path.to_string_lossy().contains("ckpt"))
            );
        }
    }
}

#[test]
fn an_update_that_is_not_finite_can_be_skipped() {
    let _gpu = gpu();
    let builder = on_cuda(quiet()).on_non_finite(NonFinite::Skip);
    let builder = builder.strategy(SingleDevice::new().device_iterations(5));
    let script = spoiled_at_step_two(|weight| Ok((weight * f64::NAN)?));
    let fitted = script.fit(builder, &numbers(1..6, 1)).unwrap();
    assert_eq!(fitted.model.weight(), -(1. + 2. + 4. + 5.));
    assert_eq!(fitted.report.metrics["skipped_updates"], 1.);
}

#[test]
fn a_label_or_an_id_out_of_range_is_an_error() {
    let gpu = gpu();
    let images = Tensor::zeros((4, 1, 28, 28), DType::F32, CPU).unwrap();
    let data = DataLoader::new(
        TensorDataset::new(images, Tensor::new(&[1u32, 2, 10, 3], CPU).unwrap()).unwrap(),
        1,
    );
    let hparams = tiny(Arch::Mlp);
    let message = "label 10 is outside the 10 classes";
    for iterations in [1, 4] {
        for on_non_finite in [NonFinite::Error, NonFinite::Skip] {
            let builder = on_cuda(quiet()).on_non_finite(on_non_finite);
            let trainer = builder
                .strategy(SingleDevice::new().device_iterations(iterations))
                .build()
                .unwrap();
            assert_fails(trainer.fit::<Classifier>(&hparams, &data), &[message]);
        }
    }
    let model = candle_lightning::Model::<Classifier>::new(&hparams, 0).unwrap();
    assert_fails(on_cuda(quiet()).build().unwrap().validate(&model, &data), &[message]);

    let table = nn::Embedding::new(Tensor::ones((3, 2), DType::F32, &gpu.device).unwrap(), 2);
    let look_up = |id: i64| Ok(table.forward(&Tensor::new(&[id], &gpu.device)?)?);
    assert_fails(look_up(-1), &["id -1 is outside the table of 3 rows"]);
    look_up(2).unwrap();
}

#[test]
fn running_out_of_memory_is_a_clear_error_and_leaves_a_whole_checkpoint() {
    let _gpu = gpu();
    let fit = |root: &tempfile::TempDir, is_greedy: bool| {
        let script = script().train(move |weight, batch, step| {
            if is_greedy && step.global_step() == 3 {
                Tensor::zeros(1usize << 40, DType::U8, batch.device())?;
            }
            mean_gradient(weight, batch)
        });
        let builder =
            on_cuda(writing_to(root.path())).strategy(SingleDevice::new().device_iterations(5));
        script.fit(builder.resume("last"), &numbers(1..7, 1))
    };
    let root = temp_dir();
    assert_fails(
        fit(&root, true),
        &["GPU's memory", "ran out in training_step", "data.batch_size"],
    );
    let resumed = fit(&root, false).unwrap();
    assert_eq!(resumed.model.weight(), -21.);
    assert_eq!(resumed.report.log_dir, Some(version(&root, 0)));
}

#[test]
fn memory_can_run_out_anywhere() {
    let gpu = gpu();
    let fit = |root: &tempfile::TempDir, steps: usize| {
        let builder = on_cuda(writing_to(root.path())).max_steps(steps).resume("last");
        MLP.fit(builder.checkpoint(ModelCheckpoint::new().every_n_steps(1)))
    };
    let expected = fit(&temp_dir(), 3).unwrap().weights();
    let mut failures = 0;
    for room in (0..12).map(|number| number * 70_000) {
        let root = temp_dir();
        fit(&root, 1).unwrap();
        let used = device::Gpu::of(&gpu.device).unwrap().memory().unwrap().allocated;
        let Some(capacity) = swap_capacity(used + room) else { return };
        let result = fit(&root, 3).map(drop);
        swap_capacity(capacity);
        if result.is_err() {
            assert_fails(result, &["GPU's memory"]);
            failures += 1;
        }
        assert!(fit(&root, 3).unwrap().weights() == expected, "with {room} bytes");
    }
    assert!((3..12).contains(&failures), "{failures}");
}

#[test]
fn frozen_parameters_and_no_grad_are_heeded() {
    let gpu = gpu();
    let store = ParamStore::new(0).with_device(gpu.device.clone());
    let layer = store.build(|vb| nn::linear(3, 2, vb)).unwrap();
    let x = Tensor::ones((4, 3), DType::F32, &gpu.device).unwrap();
    assert!(!nn::context::no_grad(|| layer.forward(&x)).unwrap().track_op());
    store.parameters()[0].set_trainable(false);
    let gradients = store.skipping_frozen(|| autograd::backward(&layer.forward(&x)?)).unwrap();
    assert!(gradients.get(layer.weight()).is_none());
    assert_eq!(values(gradients.get(layer.bias().unwrap()).unwrap()), [4., 4.]);
}

#[test]
fn candles_own_backward_pass_works_on_our_layers() {
    let gpu = gpu();
    let layer = ParamStore::new(0)
        .with_device(gpu.device.clone())
        .build(|vb| nn::linear(3, 2, vb))
        .unwrap();
    let x = Tensor::ones((4, 3), DType::F32, &gpu.device).unwrap();
    let doubled = nn::ops::add(&layer.forward(&x).unwrap(), &layer.forward(&x).unwrap()).unwrap();
    let gradients = doubled.sum_all().unwrap().backward().unwrap();
    assert_eq!(values(gradients.get(layer.weight()).unwrap()), [8.; 6]);
}
