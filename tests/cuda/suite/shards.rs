//! `fully_sharded` on the GPUs of one process, with NCCL and without.

use candle_lightning::TrainerBuilder;
use candle_lightning::callbacks::{Ema, GradientNorms};
use candle_lightning::optim::{Lamb, Muon};
use candle_lightning::prelude::*;
use candle_lightning::trainer::Precision;
use candle_lightning_strategies::{DataParallel, FullySharded};

use crate::counts::dry;
use crate::gpu::{apart, gpu, path_without_nccl, several_devices, stderr_of_success, take_counts};
use crate::models::{assert_same_weights, base};
use crate::sharded::{Habit, assert_same_training};
use crate::support::{quiet, temp_dir, writing_to};
use crate::workloads::*;

fn on_two_devices(builder: TrainerBuilder) -> TrainerBuilder {
    on_cuda(builder).strategy(FullySharded::new().replicas(2)).devices(several_devices())
}

fn accumulating(builder: TrainerBuilder) -> TrainerBuilder {
    builder.strategy(SingleDevice::new().gradient_accumulation(2))
}

#[test]
fn models_get_the_cpus_weights() {
    let _gpu = gpu();
    for workload in [CNN, VIT, Workload::Gpt2] {
        let in_calls = FullySharded::new().replicas(2).device_iterations(3).recompute(true);
        let layouts = vec![on_two_devices(base()), on_two_devices(base()).strategy(in_calls)];
        assert_same_weights(workload, accumulating(base()), layouts);
    }
}

#[test]
fn a_model_may_use_its_blocks_and_be_updated_in_any_way() {
    let _gpu = gpu();
    let assert_same = |habit, builder: TrainerBuilder| {
        assert_same_training(
            habit,
            accumulating(on_cuda(builder.clone())),
            on_two_devices(builder),
        );
    };
    for habit in [Habit::SkipsBlocks, Habit::HasPenalties, Habit::ChangesWeights, Habit::RunsAlone]
    {
        assert_same(habit, quiet());
    }
    for builder in [
        quiet().gradient_clip_val(0.5).callback(GradientNorms::new().per_parameter(true)),
        quiet().optimizers(Lamb::new(0.01)),
        quiet().optimizers(Muon::new(0.01)),
        quiet().optimizers(AdamW::new(0.01)).callback(Ema::new(0.7)),
        quiet().precision(Precision::Bf16Mixed).half_activations(false).max_steps(1),
    ] {
        assert_same(Habit::None, builder);
    }
}

#[test]
fn a_run_resumes_bit_for_bit() {
    let _gpu = gpu();
    let fit = |root: &tempfile::TempDir, steps: usize| {
        let builder = on_two_devices(writing_to(root.path())).max_epochs(100).max_steps(steps);
        let builder = builder.optimizers(AdamW::new(1e-3)).callback(Ema::new(0.5)).resume("last");
        VIT.fit(builder).unwrap().weights_and_buffers()
    };
    let halves = temp_dir();
    fit(&halves, 1);
    assert!(fit(&halves, 3) == fit(&temp_dir(), 3));
}

#[test]
fn devices_exchange_without_nccl_too() {
    let _gpu = gpu();
    let variables = [("LD_LIBRARY_PATH", &*path_without_nccl())];
    let output = apart("without", &variables, || {
        let parallel = base().strategy(DataParallel::new().replicas(2));
        assert_same_weights(VIT, accumulating(base()), vec![parallel, on_two_devices(base())]);
    });
    output.as_ref().map(stderr_of_success);
}

/// A quantized weight travels as floats, among which are these.
#[test]
fn a_copy_between_buffers_keeps_every_bit() {
    let gpu = gpu();
    let words = [0x8000_0000, 0x7f80_0001, 0xffc1_2345, 1];
    let from = Tensor::new(&words.map(f32::from_bits), &gpu.device).unwrap();
    let to = nn::flat::empty(words.len(), DType::F32, &gpu.device).unwrap();
    nn::flat::copy_all(&[(from, to.clone())]).unwrap();
    assert_eq!(Vec::from_iter(to.to_vec1().unwrap().into_iter().map(f32::to_bits)), words);
}

/// Weights, gradients and two moments take 16 bytes for each parameter, and a copy in 16 bits that is kept takes two more.
#[test]
fn a_device_holds_its_share_and_a_few_blocks() {
    use candle_lightning_examples::models::{Arch, Classifier, Hparams};
    dry(|| {
        let hparams = Hparams { arch: Arch::Vit, width: 256, depth: 40, ..Hparams::default() };
        let block = 12. * 256. * 256.;
        take_counts();
        let builder = on_two_devices(quiet()).precision(Precision::Bf16Mixed).max_steps(3);
        let builder = builder.strategy(FullySharded::new().replicas(2).recompute(true));
        builder.build().unwrap().fit::<Classifier>(&hparams, &pictures(6, 1)).unwrap();
        let bytes_each = take_counts().unwrap().peak_bytes as f64 / (40. * block);
        println!("{bytes_each} bytes for each parameter");
        assert!(bytes_each < 16. / 2. + 1., "{bytes_each}");
    });
}
