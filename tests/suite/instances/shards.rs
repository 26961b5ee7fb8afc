//! `fully_sharded` over processes. `data_parallel` stands for one device, whose weights other tests show it to give.

use std::path::PathBuf;

use candle_lightning::callbacks::{CallbackState, Ema, GradientNorms, ModelCheckpoint, Swa};
use candle_lightning::checkpoint::Checkpoint;
use candle_lightning::optim::{ClipAlgorithm, Lamb, Muon};
use candle_lightning::prelude::*;
use candle_lightning::strategy::{Instances, Strategy};
use candle_lightning::trainer::{Accelerator, Precision};
use candle_lightning::{Callback, TrainerBuilder, candle, typetag};
use candle_lightning_strategies::{DataParallel, FullySharded};
use serde::{Deserialize, Serialize};

use super::{launch, on_ranks};
use crate::recommender::assert_trains_as_pytorch;
use crate::sharded::*;
use crate::stateful::points;
use crate::support::*;

fn sharded() -> TrainerBuilder {
    quiet().strategy(FullySharded::new())
}

#[track_caller]
fn assert_same(habit: Habit, builder: TrainerBuilder) {
    let builder = builder.max_epochs(2).threads(1);
    assert_same_training(
        habit,
        builder.clone().strategy(DataParallel::new()),
        builder.strategy(FullySharded::new()),
    );
}

/// A folder that all ranks have, and the first one's claim to it.
fn shared_folder(instances: &Instances) -> Result<(PathBuf, tempfile::TempDir)> {
    let own = temp_dir();
    Ok((instances.from_first(|| Ok(own.path().to_owned()))?, own))
}

#[test]
fn a_model_may_use_its_blocks_in_any_way() {
    on_ranks("shards::a_model_may_use_its_blocks_in_any_way", 3, |_| {
        use Habit::*;
        for habit in [None, SkipsBlocks, HasPenalties, ChangesWeights, RunsAlone] {
            assert_same(habit, quiet());
        }
        let reading_alone = Spy::new(false, |hook, run| {
            if hook == "on_train_batch_end" && run.instances().is_first() {
                let sums = run
                    .store()
                    .parameters()
                    .into_iter()
                    .map(|one| values(one.tensor()).into_iter().sum::<f64>());
                run.log("sum", sums.sum::<f64>())?;
            }
            Ok(())
        });
        assert_same(ChangesWeights, quiet().callback(reading_alone));
        let two = || DataParallel::new().gradient_accumulation(2);
        let in_turns = FullySharded::new().replicas(2).recompute(true).device_iterations(3);
        assert_same_training(SkipsBlocks, quiet().strategy(two()), quiet().strategy(in_turns));
        Ok(())
    });
}

#[test]
fn sparse_gradients_give_pytorchs_weights() {
    on_ranks("shards::sparse_gradients_give_pytorchs_weights", 2, |_| {
        let parallel = DataParallel::new().gradient_accumulation(2);
        let strategies: [Box<dyn Strategy>; 4] = [
            Box::new(parallel.clone()),
            Box::new(DataParallel::new().replicas(2)),
            Box::new(parallel.shard_optimizer_state(true).min_shard_elements(1)),
            Box::new(FullySharded::new().gradient_accumulation(2)),
        ];
        for strategy in strategies {
            for accelerator in [Accelerator::Cpu, Accelerator::Generic] {
                assert_trains_as_pytorch(
                    quiet().strategy(strategy.clone()).accelerator(accelerator),
                );
            }
        }
        Ok(())
    });
}

#[test]
fn every_kind_of_update_works_on_shares() {
    on_ranks("shards::every_kind_of_update_works_on_shares", 3, |_| {
        let norms = || GradientNorms::new().per_parameter(true);
        for accelerator in [Accelerator::Cpu, Accelerator::Generic] {
            let base = || quiet().accelerator(accelerator);
            for builder in [
                base().gradient_clip_val(0.5).callback(norms()),
                base().gradient_clip_val(0.1).gradient_clip_algorithm(ClipAlgorithm::Value),
                base().optimizers(Lamb::new(0.01)),
                base().optimizers(Muon::new(0.01)),
                base().optimizers(AdamW::new(0.01)).callback(Ema::new(0.7)),
                base().callback(Swa::new(0.01).epoch_start(1.)),
            ] {
                assert_same(Habit::None, builder);
            }
        }
        let frozen = OptimizerConfig::new(Sgd::new(0.02))
            .group(ParamGroup::named(["layers.1"]).frozen(true));
        assert_same(Habit::None, quiet().optimizers(frozen));
        // In 16 bits, layouts agree for one update.
        for precision in [Precision::Bf16Mixed, Precision::F16Mixed] {
            assert_same(Habit::None, quiet().precision(precision).max_steps(1));
        }
        Ok(())
    });
}

#[test]
fn each_rank_keeps_only_its_share() {
    on_ranks("shards::each_rank_keeps_only_its_share", 2, |instances| {
        let (spy, gradients) = Spy::at("on_before_optimizer_step", |run| {
            let share =
                run.gradient_shares().find(|share| share.name == "layers.2.weight").unwrap();
            share.start..share.start + share.values.len()
        });
        let fitted = fit(sharded().callback(spy).max_steps(1), Habit::None)?;
        let own = [0..28, 28..49][instances.rank()].clone();
        let store = fitted.model.store();
        assert_eq!(store.shards("layers.2.weight")[0].elements, own);
        assert_eq!(gradients.take(), [own]);
        for (name, tensor) in store.named_tensors() {
            let sum = tensor.sum_all().map_err(Error::from);
            match name.as_str() {
                "scale" => drop(sum?),
                _ => drop(assert_fails(sum, &["sharded weight", "Model::to_device"])),
            }
        }
        Ok(())
    });
}

#[test]
fn a_sharded_model_is_evaluated_exported_and_trained_on() {
    on_ranks("shards::a_sharded_model_is_evaluated_exported_and_trained_on", 2, |instances| {
        let fitted = fit(sharded(), Habit::None)?;
        let whole = fitted.model.to_device(&Habit::None, CPU)?;
        let parallel = || quiet().strategy(DataParallel::new());
        let on_threads = quiet().strategy(DataParallel::new().replicas(2)).threads(2);
        for builder in [sharded(), parallel(), on_threads] {
            for model in [&fitted.model, &whole] {
                let report = builder.clone().build()?.validate(model, &points(5))?;
                let [found, expected] =
                    [&report, &fitted.report].map(|one| one.metrics["val_loss"]);
                assert_close("val_loss", &[found], &[expected], 1e-9);
            }
        }

        let (shared, own) = shared_folder(&instances)?;
        let (exported, expected) = (shared.join("exported"), own.path().join("expected"));
        fitted.model.export(&exported)?;
        whole.export(&expected)?;
        assert!(std::fs::read(&exported).unwrap() == std::fs::read(expected).unwrap());
        let loaded = fit(sharded().weights(&exported).max_steps(0), Habit::None);
        assert_eq!(weights(&loaded?), weights(&fitted));
        assert_eq!(candle::safetensors::load(exported, CPU)?.len(), 13);

        let next = |builder: TrainerBuilder, earlier| {
            builder.build()?.fit_from::<Tower>(earlier, &Habit::None, &points(6))
        };
        let [found, expected] = [next(sharded(), &fitted.model)?, next(parallel(), &whole)?];
        assert_close("weights", &weights(&found), &weights(&expected), 1e-5);
        Ok(())
    });
}

#[test]
fn a_run_resumes_bit_for_bit_at_any_update() {
    on_ranks("shards::a_run_resumes_bit_for_bit_at_any_update", 3, |instances| {
        for optimizers in [Optimizers::from(AdamW::new(0.01)), Muon::new(0.01).into()] {
            let run = |root: &PathBuf, steps: usize| {
                let builder =
                    writing_to(root).strategy(FullySharded::new()).max_epochs(2).max_steps(steps);
                let builder = builder.optimizers(optimizers.clone()).callback(Ema::new(0.5));
                let saver = ModelCheckpoint::new().every_n_steps(1).monitor("val_loss");
                fit(builder.checkpoint(saver).threads(1).resume("last"), Habit::SkipsBlocks)
            };
            let [(unbroken, _kept), (broken, _also_kept)] =
                [shared_folder(&instances)?, shared_folder(&instances)?];
            let expected = weights(&run(&unbroken, 10)?);
            for steps in 1..10 {
                run(&broken, steps)?;
            }
            assert!(weights(&run(&broken, 10)?) == expected);

            // What is left are the best and the last checkpoint, each with its shards.
            let names = file_names(&broken.join("lightning_logs/version_0/checkpoints"));
            assert_eq!(
                names.iter().filter(|name| name.ends_with(".shards")).count(),
                2,
                "{names:?}"
            );
            assert_eq!(names.len(), 4, "{names:?}");
            instances.barrier()?;
        }
        Ok(())
    });
}

/// Saves one weight as ones, and keeps the true weights to go on from.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct Swapping;

#[typetag::serde(name = "swapping")]
impl Callback for Swapping {
    fn on_save_checkpoint(&self, state: &mut CallbackState) -> Result<()> {
        state.tensors = state.weights.clone();
        state.weights.insert("layers.2.weight".into(), Tensor::ones((7, 7), DType::F32, CPU)?);
        Ok(())
    }

    fn on_load_checkpoint(&mut self, state: &mut CallbackState) -> Result<()> {
        state.weights.iter_mut().for_each(|(name, weight)| *weight = state.tensors[name].clone());
        Ok(())
    }
}

#[test]
fn a_callback_may_replace_the_weights_that_are_saved() {
    on_ranks("shards::a_callback_may_replace_the_weights_that_are_saved", 2, |instances| {
        let (root, _kept) = shared_folder(&instances)?;
        let run = |steps: usize| {
            let builder = writing_to(&root).strategy(FullySharded::new()).callback(Swapping);
            fit(builder.max_steps(steps).resume("last"), Habit::None)
        };
        run(2)?;
        let folder = root.join("lightning_logs/version_0/checkpoints");
        let saved = Checkpoint::read(folder.join("epoch=0-step=2.ckpt"))?;
        assert_eq!(values(&saved.tensors()["state_dict/layers.2.weight"]), [1.; 49]);
        assert!(weights(&run(4)?) == weights(&fit(sharded().max_steps(4), Habit::None)?));
        instances.barrier()
    });
}

#[track_caller]
fn assert_refused(name: &str, status: i32, cause: &str, job: impl FnOnce(Instances) -> Result<()>) {
    if let Some((found, output)) = launch(&format!("shards::{name}"), 2, job) {
        assert!(found == Some(status) && output.contains(cause), "{output}");
    }
}

#[test]
fn a_weight_that_is_used_outside_its_block_is_refused() {
    let name = "a_weight_that_is_used_outside_its_block_is_refused";
    assert_refused(name, 1, "Use a block's weights through that block", |_| {
        fit(sharded(), Habit::Smuggles).map(drop)
    });
}

#[test]
fn a_hook_that_wants_whole_gradients_is_refused() {
    assert_refused(
        "a_hook_that_wants_whole_gradients_is_refused",
        2,
        "run.gradient_shares()",
        |_| {
            let (spy, _) = Spy::at("on_before_optimizer_step", |run| run.gradients().count());
            fit(sharded().callback(spy), Habit::None).map(drop)
        },
    );
}

#[test]
fn a_rank_that_exports_what_the_others_have_dropped_is_told_so() {
    let name = "a_rank_that_exports_what_the_others_have_dropped_is_told_so";
    assert_refused(name, 1, "a sharded model that this one has dropped", |instances| {
        let fitted = fit(sharded(), Habit::None)?;
        if instances.is_first() {
            return fitted.model.export(temp_dir().path().join("weights"));
        }
        drop(fitted);
        let failure = instances.barrier().unwrap_err();
        eprintln!("{failure}");
        std::process::exit(1)
    });
}
