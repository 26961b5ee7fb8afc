//! Choosing a device, and getting batches and models onto it.

use candle_lightning::Model;
use candle_lightning::callbacks::Throughput;
use candle_lightning::data::Batch;
use candle_lightning::nn::device::cuda_count;
use candle_lightning::prelude::*;
use candle_lightning::trainer::Wrapped;
use candle_lightning_examples::models::{Arch, Classifier};
use candle_lightning_strategies::{DataParallel, Ipu};

use crate::gpu::{apart, gpu, stderr_of_success};
use crate::support::*;
use crate::workloads::*;

#[test]
fn auto_takes_a_gpu_only_if_there_is_one() {
    let without_gpu = apart("none", &[("CUDA_VISIBLE_DEVICES", "")], || {
        assert!(MLP.fit(quiet()).unwrap().store.device().is_cpu());
        assert_fails(MLP.fit(on_cuda(quiet())), &["needs a GPU"]);
    });
    let with_one = apart("one", &[("CUDA_VISIBLE_DEVICES", "0")], || {
        let two_replicas = quiet().strategy(DataParallel::new().replicas(2));
        assert!(MLP.fit(two_replicas).unwrap().store.device().is_cuda());
        let emulation = quiet().strategy(Ipu::new());
        assert!(MLP.fit(emulation).unwrap().store.device().is_cpu());
    });
    for output in [without_gpu, with_one].iter().flatten() {
        stderr_of_success(output);
    }
}

#[test]
fn more_devices_than_there_are_is_an_error() {
    let _gpu = gpu();
    assert_fails(
        MLP.fit(on_cuda(quiet()).devices(cuda_count() + 1)),
        &["trainer.devices", "strategy.replicas"],
    );
}

/// Its loss is its weight times the sum of the batch.
struct Summing<B>(Tensor, std::marker::PhantomData<fn(B)>);

trait Summable: Batch + Clone {
    fn sum(&self, device: &Device) -> Result<Tensor>;
}

impl<B: Summable> LightningModule for Summing<B> {
    type Config = ();
    type Batch = B;

    fn new(_: &(), vb: VarBuilder) -> Result<Self> {
        Ok(Self(vb.get((), "weight")?, std::marker::PhantomData))
    }

    fn training_step(&self, batch: &B, _: &mut Step) -> Result<Tensor> {
        Ok((&self.0 * batch.sum(self.0.device())?)?)
    }

    fn configure_optimizers(_: &()) -> Optimizers {
        Sgd::new(1.).into()
    }
}

fn weight_after_one_update<B: Summable>(batch: B) -> Result<f32> {
    let fitted =
        on_cuda(quiet()).build()?.fit::<Summing<B>>(&(), &DataLoader::repeating(batch, 1))?;
    Ok(fitted.model.0.to_scalar()?)
}

#[derive(Clone)]
struct Hidden(Tensor);

impl Batch for Hidden {
    fn size(&self) -> usize {
        1
    }
}

impl Summable for Hidden {
    fn sum(&self, _: &Device) -> Result<Tensor> {
        Ok(self.0.clone())
    }
}

impl Summable for Vec<Hidden> {
    fn sum(&self, device: &Device) -> Result<Tensor> {
        self[0].sum(device)
    }
}

impl Summable for (Vec<Tensor>, Vec<String>) {
    fn sum(&self, _: &Device) -> Result<Tensor> {
        Ok(Tensor::stack(&self.0, 0)?.sum_all()?)
    }
}

#[test]
fn a_batch_reaches_the_device_or_is_refused_by_name() {
    let _gpu = gpu();
    let number = |value: f32| Tensor::new(value, CPU).unwrap();
    assert_eq!(
        weight_after_one_update((vec![number(2.), number(3.)], vec![String::new()])).unwrap(),
        -5.
    );
    assert_fails(weight_after_one_update(Hidden(number(2.))), &["devices::Hidden", "tensors_mut"]);
    assert_fails(weight_after_one_update(vec![Hidden(number(2.))]), &["Vec<", "Hidden", "move_to"]);
}

#[test]
fn a_model_is_exported_loaded_and_evaluated_on_either_device() {
    let _gpu = gpu();
    let root = temp_dir();
    let export = root.path().join("weights.safetensors");
    let data = pictures(7, 3);
    let trainer = on_cuda(writing_to(root.path())).export(&export).build().unwrap();
    let fitted =
        trainer.fit::<Classifier>(&tiny(Arch::Cnn), &(data.clone(), data.clone())).unwrap();
    let loaded = Model::<Classifier>::load(&export).unwrap();
    assert!(loaded.store().device().is_cpu());

    let on_gpu = Spy::new(false, |_, run| {
        assert!(run.store().device().is_cuda());
        Ok(())
    });
    let trainers = [on_cpu(quiet()), on_cuda(quiet()).callback(on_gpu)]
        .map(|builder| builder.build().unwrap());
    let scores = |metrics: &metrics::Metrics| [metrics["val_loss"], metrics["val_acc"]];
    let predictions =
        |trainer: &Trainer, model| flat(trainer.predict(model, &data).unwrap()[0].iter());
    for trainer in &trainers {
        for model in [&fitted.model, &loaded] {
            let report = trainer.validate(model, &data).unwrap();
            assert_close("scores", &scores(&report.metrics), &scores(&fitted.report.metrics), 1e-5);
            assert_eq!(predictions(trainer, model), predictions(&trainers[0], &loaded));
        }
    }
}

#[test]
fn a_loop_of_ones_own_gives_the_cpus_losses() {
    let _gpu = gpu();
    let batch = pictures(8, 8).batches().unwrap().epoch().next().unwrap().unwrap();
    let losses = [on_cpu, on_cuda].map(|place| {
        let builder = place(Trainer::builder())
            .strategy(DataParallel::new().replicas(2).device_iterations(2));
        let mut model = Wrapped::<Classifier>::with_settings(&tiny(Arch::Mlp), builder).unwrap();
        let outputs = [
            model.train(&batch).unwrap()["loss"].clone(),
            model.infer(&batch).unwrap()["predictions"].clone(),
        ];
        flat(outputs.iter())
    });
    assert_close("losses", &losses[1], &losses[0], 1e-4);
}

#[test]
fn the_throughput_monitor_reports_tokens_memory_and_the_share_of_the_peak() {
    let _gpu = gpu();
    let fit = |workload: Workload| {
        let builder = on_cuda(quiet()).max_steps(2).callback(Throughput::new().peak_tflops(1e-6));
        workload.fit(builder).unwrap().report.metrics
    };
    let texts = fit(Workload::Gpt2);
    let tokens_per_text = texts["tokens_per_s"] / texts["samples_per_s"];
    assert!((7.99..=10.01).contains(&tokens_per_text), "{tokens_per_text}");
    assert!(texts["device_memory_mib"] > 0.);

    // Two operations for each weight, in the forward pass and for both gradients; the images take none.
    let per_sample = 2. * (2. * 784. * 11. + 3. * 11. * 11. + 3. * 11. * 10.);
    let pictures = fit(MLP);
    assert_close(
        "operations",
        &[pictures["mfu"] * 1e6 / pictures["samples_per_s"]],
        &[per_sample],
        1e-9,
    );
    assert_eq!(pictures.get("tokens_per_s"), None);
}
