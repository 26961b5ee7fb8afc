//! Pipelines and recomputation change when things run, and not what comes of them.

use std::sync::{Arc, Barrier};

use candle_lightning::TrainerBuilder;
use candle_lightning::nn::{Block, Linear, ops};
use candle_lightning::optim::{Lamb, ParamGroup};
use candle_lightning::prelude::*;
use candle_lightning_examples::models::{Arch, Classifier, Hparams};
use candle_lightning_strategies::ipu::{AutoStage, Execution, Inference, UpdateSchedule};
use candle_lightning_strategies::{DataParallel, Ipu};
use serde::{Deserialize, Serialize};

use crate::support::*;

/// The parameters, the buffers and the validation loss after six updates of 14 micro batches or fewer.
fn train<M: LightningModule<Batch = (Tensor, Tensor)>>(
    builder: TrainerBuilder,
    hparams: &M::Config,
) -> [Vec<f64>; 3] {
    let data = (clothes(59, 2, 0.1).shuffle(true), clothes(41, 2, 0.));
    let fitted = builder.max_epochs(2).build().unwrap().fit::<M>(hparams, &data).unwrap();
    let buffers =
        fitted.model.store().buffers(0).iter().flat_map(|(_, buffer)| values(buffer)).collect();
    [flat_parameters(fitted.model.store()), buffers, vec![fitted.report.metrics["val_loss"]]]
}

fn assert_all_train_alike<M: LightningModule<Batch = (Tensor, Tensor)>>(
    hparams: &M::Config,
    optimizers: Optimizers,
    layouts: Vec<(usize, TrainerBuilder)>,
) {
    let start = flat_parameters(Model::<M>::new(hparams, 0).unwrap().store());
    let expected = train::<M>(
        quiet()
            .optimizers(optimizers.clone())
            .strategy(SingleDevice::new().gradient_accumulation(14)),
        hparams,
    );
    for (replicas, layout) in layouts {
        let layout = layout.optimizers(optimizers.clone());
        let found = train::<M>(layout.clone(), hparams);
        let drift = drift(&found[0], &expected[0], &start);
        assert!(drift < 1e-3, "drifted by {drift} in {layout:?}");
        if replicas == 1 {
            assert_close(
                "buffers and validation loss",
                &found[1..].concat(),
                &expected[1..].concat(),
                1e-4,
            );
        }
        assert!(found == train::<M>(layout, hparams), "one layout repeats bit for bit");
    }
}

fn momentum() -> Optimizers {
    Sgd::new(0.02).momentum(0.9).into()
}

fn ipu(replicas: usize) -> Ipu {
    Ipu::new().replicas(replicas).gradient_accumulation(14 / replicas)
}

#[test]
fn four_stages_give_the_weights_of_a_single_device() {
    let layout = |bits: usize| {
        let (replicas, recompute, is_sharded) = (1 + (bits & 1), bits & 2 != 0, bits & 4 != 0);
        let ipu = ipu(replicas).ipus_per_replica(4).recompute(recompute);
        let ipu = if is_sharded {
            ipu.shard_optimizer_state(true).min_shard_elements(16).share_parameters(false)
        } else {
            ipu
        };
        (replicas, quiet().threads(1 + bits).strategy(ipu))
    };
    let others = [
        (
            1,
            quiet().strategy(
                ipu(1)
                    .ipus_per_replica(2)
                    .auto_stage(AutoStage::AutoIncrement)
                    .stage(1, ["conv2", "fc2"])
                    .stage(0, ["fc1"]),
            ),
        ),
        (
            2,
            quiet().strategy(
                ipu(2).ipus_per_replica(4).execution(Execution::Sharded).merge_all_reduce(false),
            ),
        ),
        (
            1,
            quiet().strategy(
                ipu(1)
                    .ipus_per_replica(2)
                    .update_schedule(UpdateSchedule::Overlapped)
                    .inference(Inference::default().replicas(4)),
            ),
        ),
        (1, quiet().strategy(SingleDevice::new().gradient_accumulation(14).recompute(true))),
        (
            7,
            quiet()
                .strategy(DataParallel::new().replicas(7).gradient_accumulation(2).recompute(true)),
        ),
    ];
    assert_all_train_alike::<Classifier>(
        &Hparams { dropout: 0.3, ..tiny(Arch::Cnn) },
        momentum(),
        (0..8).map(layout).chain(others).collect(),
    );
}

#[test]
fn lambs_norms_span_all_shards() {
    let layouts = [(true, true), (true, false), (false, false)].map(|(is_sharded, is_shared)| {
        let strategy =
            DataParallel::new().replicas(7).gradient_accumulation(2).share_parameters(is_shared);
        (7, quiet().strategy(strategy.shard_optimizer_state(is_sharded)))
    });
    assert_all_train_alike::<Classifier>(&tiny(Arch::Mlp), Lamb::new(0.01).into(), layouts.into());
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Wiring {
    /// Whether the last block uses the second one's weights.
    pub is_tied: bool,
    /// The micro batches that are skipped, and that fail, halfway.
    pub skipped: Option<usize>,
    pub failing: Option<usize>,
    /// Met by the second micro batch in the first block and by the first in the second.
    #[serde(skip)]
    pub meeting: Option<Arc<Barrier>>,
}

/// Four blocks with skip connections, and parameters that only Candle's own ops use.
pub struct Skipping {
    blocks: [Block<(Linear, Tensor)>; 4],
    side: Linear,
    wiring: Wiring,
}

impl Skipping {
    fn loss(
        &self,
        (images, labels): &(Tensor, Tensor),
        step: &mut Step,
        train: bool,
    ) -> Result<Tensor> {
        let is_now = |batch| train && !step.is_compiling() && batch == Some(step.batch_idx());
        let meet = |batch| {
            self.wiring
                .meeting
                .as_ref()
                .filter(|_| is_now(Some(batch)))
                .map(|meeting| meeting.wait())
        };
        let layer = move |(fc, gain): &(Linear, Tensor), [x]: [&Tensor; 1]| {
            Ok([ops::dropout(
                &fc.forward(x)?.broadcast_mul(gain)?.tanh()?,
                if train { 0.2 } else { 0. },
            )?])
        };
        let [first] = self.blocks[0].call([&images.flatten_from(1)?], layer)?;
        let side = self.side.forward(&first)?;
        meet(1);
        let [second] = self.blocks[1].call([&first], layer)?;
        meet(0);
        match (is_now(self.wiring.skipped), is_now(self.wiring.failing)) {
            (true, _) => return step.skip(),
            (_, true) => panic!("halfway"),
            _ => {}
        }
        let [third, both, _unused] = self.blocks[2]
            .call([&second, &first], move |own, [a, b]| {
                Ok([layer(own, [a])?[0].clone(), (a * b)?, a.sqr()?])
            })?;
        let [last] = self.blocks[3].call([&ops::add(&third, &both)?], layer)?;
        Ok(nn::loss::cross_entropy(&((side + last)? + first)?, labels)?)
    }
}

impl LightningModule for Skipping {
    type Config = Wiring;
    type Batch = (Tensor, Tensor);

    fn new(wiring: &Wiring, vb: VarBuilder) -> Result<Self> {
        let block = |name: &str, inputs| {
            let vb = vb.pp(if wiring.is_tied && name == "d" { "b" } else { name });
            Ok::<_, Error>(Block::new(
                name,
                (
                    nn::linear(inputs, 10, vb.clone())?,
                    vb.get_with_hints(10, "gain", nn::init::ONE)?,
                ),
            ))
        };
        let blocks = [block("a", 784)?, block("b", 10)?, block("c", 10)?, block("d", 10)?];
        Ok(Self { blocks, side: nn::linear(10, 10, vb.pp("side"))?, wiring: wiring.clone() })
    }

    fn training_step(&self, batch: &Self::Batch, step: &mut Step) -> Result<Tensor> {
        self.loss(batch, step, true)
    }

    fn validation_step(&self, batch: &Self::Batch, step: &mut Step) -> Result<()> {
        let loss = self.loss(batch, step, false)?;
        step.log("val_loss", loss).map(drop)
    }

    fn configure_optimizers(_: &Wiring) -> Optimizers {
        momentum()
    }
}

#[test]
fn skip_connections_skipped_batches_and_frozen_stages_cross_stages() {
    let layouts = || {
        [false, true]
            .map(|recompute| (1, quiet().strategy(ipu(1).ipus_per_replica(4).recompute(recompute))))
            .to_vec()
    };
    assert_all_train_alike::<Skipping>(
        &Wiring { skipped: Some(3), ..Wiring::default() },
        momentum(),
        layouts(),
    );
    let frozen = OptimizerConfig::new(Sgd::new(0.02))
        .group(ParamGroup::named(["a", "b", "side"]).frozen(true));
    assert_all_train_alike::<Skipping>(&Wiring::default(), frozen.into(), layouts());
    let revisiting = ipu(1)
        .ipus_per_replica(2)
        .auto_stage(AutoStage::AutoIncrement)
        .stage(1, ["b", "d"])
        .stage(0, ["c"]);
    assert_all_train_alike::<Skipping>(
        &Wiring { is_tied: true, ..Wiring::default() },
        momentum(),
        vec![(1, quiet().strategy(revisiting))],
    );
}

#[test]
fn a_failure_in_one_stage_releases_the_others() -> Result<()> {
    let trainer = quiet().strategy(ipu(2).ipus_per_replica(4)).build()?;
    assert_fails(
        trainer.fit::<Skipping>(
            &Wiring { failing: Some(5), ..Wiring::default() },
            &clothes(59, 2, 0.),
        ),
        &["replica 1", "halfway"],
    );
    Ok(())
}

#[test]
fn stages_overlap_take_turns_on_their_ipus_and_bound_their_stashes() -> Result<()> {
    let (root, wiring) =
        (temp_dir(), Wiring { meeting: Some(Arc::new(Barrier::new(2))), ..Wiring::default() });
    writing_to(root.path())
        .max_steps(1)
        .profiler(true)
        .strategy(ipu(1).ipus_per_replica(4))
        .build()?
        .fit::<Skipping>(&wiring, &clothes(59, 2, 0.))?;
    let mut spans = trace(&version(&root, 0));
    spans.sort_by(|a, b| a.3.total_cmp(&b.3));
    for (stage, stash) in [7, 5, 3, 0].into_iter().enumerate() {
        let own: Vec<_> = spans.iter().filter(|span| span.0 == format!("IPU {stage}")).collect();
        assert!(
            own.array_windows().all(|[before, after]| before.4 <= after.3 + 1e-3),
            "an IPU does one thing at a time"
        );
        let forward =
            own.iter().filter(|span| span.1.starts_with("forward")).map(|span| span.2.unwrap());
        assert!(forward.eq(0..14));
        let in_flight = own.iter().scan(0, |count, span| {
            *count +=
                i32::from(span.1.contains("forward")) - i32::from(span.1.contains("backward"));
            Some(*count)
        });
        assert_eq!(in_flight.max(), Some(stash));
    }
    Ok(())
}

#[test]
fn the_reduction_and_the_update_run_in_one_piece_or_in_several() -> Result<()> {
    let pieces = |ipu: Ipu| -> Result<_> {
        let root = temp_dir();
        let builder =
            writing_to(root.path()).max_steps(1).profiler(true).strategy(ipu.ipus_per_replica(2));
        builder.build()?.fit::<Classifier>(&tiny(Arch::Mlp), &clothes(59, 2, 0.))?;
        Ok(["reduction", "update"]
            .map(|name| trace(&version(&root, 0)).iter().filter(|span| span.1 == name).count()))
    };
    assert_eq!(pieces(ipu(2))?, [1, 2]);
    assert_eq!(
        pieces(ipu(2).merge_all_reduce(false).update_schedule(UpdateSchedule::Overlapped))?,
        [6, 1]
    );
    Ok(())
}
