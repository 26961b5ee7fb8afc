//! Training in 16 bits, and with TF32.

use candle_lightning::TrainerBuilder;
use candle_lightning::nn::Rng;
use candle_lightning::prelude::*;
use candle_lightning::trainer::Precision;
use candle_lightning_examples::gpt2::UntrainedGpt2;

use crate::counts::dry;
use crate::gpu::{apart, gpu, stderr_of_success, take_counts};
use crate::models::base;
use crate::support::*;
use crate::workloads::*;

/// How far `change` takes the weights from those of f32 on the CPU.
fn drift_of(workload: Workload, change: impl Fn(TrainerBuilder) -> TrainerBuilder) -> f64 {
    let expected = workload.fit(on_cpu(base())).unwrap().weights();
    let found = workload.fit(change(on_cuda(base()))).unwrap().weights();
    drift(&found, &expected, &workload.first_weights())
}

#[test]
fn sixteen_bits_stay_near_f32_and_are_not_f32() {
    let _gpu = gpu();
    // A few units of each format's rounding, since nothing in these models flips at a kink.
    for (precision, most) in [(Precision::Bf16Mixed, 0.05), (Precision::F16Mixed, 0.01)] {
        for workload in [VIT, Workload::Gpt2] {
            for has_half_activations in [true, false] {
                let drift = drift_of(workload, |builder| {
                    builder.precision(precision).half_activations(has_half_activations)
                });
                assert!(
                    (1e-5..most).contains(&drift),
                    "{workload:?} in {precision:?} drifts by {drift}"
                );
            }
        }
    }
}

#[test]
fn a_model_that_mixes_in_f32_trains_unedited_and_is_told_of_the_faster_way() {
    let _gpu = gpu();
    let cases =
        [(CNN, false), (Workload::Ordinary("gpt-ops"), true), (Workload::Ordinary("vae"), true)];
    let others = ["unet", "gpt", "lstm"].map(|name| (Workload::Ordinary(name), true));
    for (workload, is_warned) in cases.into_iter().chain(others) {
        let train = || {
            // Rounding flips some ReLUs and winners of pooling.
            let drift = drift_of(workload, |builder| builder.precision(Precision::Bf16Mixed));
            assert!((1e-5..0.5).contains(&drift), "{workload:?} drifts by {drift}");
        };
        if let Some(output) = apart(&format!("{workload:?}"), &[], train) {
            let stderr = stderr_of_success(&output);
            assert_eq!(stderr.contains("to_dtype(x.dtype())"), is_warned, "{workload:?}: {stderr}");
        }
    }
}

#[test]
fn the_loss_scale_falls_until_f16_gradients_are_finite() {
    let _gpu = gpu();
    let builder = on_cuda(with_sgd(quiet())).max_steps(8).precision(Precision::F16Mixed);
    let trained = MLP.fit(builder.loss_scale(f64::from(1 << 20)).auto_loss_scaling(true)).unwrap();
    let skipped = trained.report.metrics["skipped_updates"];
    assert!((1.0..8.).contains(&skipped), "{skipped}");
    assert_eq!(trained.report.metrics["loss_scale"], 2f64.powf(20. - skipped));
    assert!(trained.weights().iter().all(|weight| weight.is_finite()));
    assert_ne!(trained.weights(), MLP.first_weights());
}

#[test]
fn sixteen_bits_resume_bit_for_bit() {
    let _gpu = gpu();
    for precision in [Precision::Bf16Mixed, Precision::F16Mixed, Precision::Bf16] {
        let fit = |root: &tempfile::TempDir, steps: usize| {
            let builder = on_cuda(writing_to(root.path())).max_steps(steps).precision(precision);
            CNN.fit(builder.resume("last")).unwrap().weights_and_buffers()
        };
        let halves = temp_dir();
        fit(&halves, 2);
        assert!(fit(&halves, 4) == fit(&temp_dir(), 4), "{precision:?}");
    }
}

#[test]
fn tf32_rounds_the_operands_only_on_request() {
    let _gpu = gpu();
    let errors = Notes::default();
    let notes = errors.clone();
    let script = script().train(move |weight, batch, _| {
        let square = Rng::new(0).randn((128, 128), CPU)?;
        let exact = nn::ops::matmul(&square, &square)?;
        let square = square.to_device(batch.device())?;
        let error = (nn::ops::matmul(&square, &square)?.to_device(CPU)? - exact)?;
        notes.push(values(&error.abs()?.mean_all()?)[0]);
        mean_gradient(weight, batch)
    });
    for is_allowed in [true, false] {
        script.fit(on_cuda(quiet()).tf32(is_allowed), &numbers([1], 1)).unwrap();
    }
    let [rounded, exact] = errors.take()[..] else { panic!("there are two runs") };
    assert!((1e-3..2e-2).contains(&rounded) && exact < 1e-4, "{rounded} and {exact}");
    assert_fails(on_cpu(quiet()).tf32(true).build(), &["trainer.tf32", "CUDA"]);
}

#[test]
fn a_gpt2_in_bf16_takes_under_two_thirds_of_the_memory() {
    dry(|| {
        let [full, half] = [Precision::Full, Precision::Bf16Mixed].map(|precision| {
            take_counts();
            let trainer = on_cuda(quiet()).precision(precision).build().unwrap();
            trainer
                .fit::<UntrainedGpt2>(&gpt2(128, 2, 256), &texts([257; 16].into_iter(), 8))
                .unwrap();
            take_counts().unwrap().peak_bytes as f64
        });
        println!("peak bytes: {full} in f32, {half} in bf16");
        assert!(half <= 0.65 * full, "{half} of {full}");
    });
}
