//! What two processes send each other, and when.

use std::sync::Arc;
use std::time::Duration;

use candle_lightning::checkpoint::Tensors;
use candle_lightning::nn::flat::Exchange;
use candle_lightning::prelude::*;
use candle_lightning::strategy::{
    Batching, Collective, Executor, Instances, PendingExchange, Setup, Site, Strategy, Team,
};
use candle_lightning::typetag;
use candle_lightning_strategies::{DataParallel, LocalSgd, connect};
use serde::{Deserialize, Serialize};

use super::on_two_ranks;
use crate::support::*;

/// Enough that each of [`Wide`]'s parameters fills a bucket.
const WIDTH: usize = 300_000;

/// What happened on this rank. Each test has its processes to itself.
static EVENTS: std::sync::LazyLock<Notes<Event>> = std::sync::LazyLock::new(Notes::default);

#[derive(Clone, Copy, Debug, PartialEq)]
enum Event {
    UpdateBegins,
    BackwardEnds,
    SumBegins,
    Gather,
    Broadcast,
}

/// Three vectors. The gradient of each is the batch's mean, times how often the step uses it.
struct Wide {
    vectors: Vec<Tensor>,
    is_erratic: bool,
}

/// An erratic model uses a vector not at all, once or twice, depending on the batch.
fn uses(is_erratic: bool, vector: usize, batch_idx: usize) -> usize {
    if is_erratic && vector > 0 { (batch_idx * batch_idx / 3 + vector) % 3 } else { 1 }
}

impl LightningModule for Wide {
    type Config = bool;
    type Batch = Tensor;

    fn new(&is_erratic: &bool, vb: VarBuilder) -> Result<Self> {
        let vectors = ["a", "b", "c"].map(|name| vb.get(WIDTH, name));
        Ok(Self { vectors: vectors.into_iter().collect::<Result<_, _>>()?, is_erratic })
    }

    fn training_step(&self, batch: &Tensor, step: &mut Step) -> Result<Tensor> {
        let mut total = Tensor::new(0f32, CPU)?;
        for (index, vector) in self.vectors.iter().enumerate() {
            for _ in 0..uses(self.is_erratic, index, step.batch_idx()) {
                total = (total + vector.sum_all()?)?;
            }
        }
        step.log("train_loss", &total)?;
        mean_gradient(&total, batch)
    }

    fn on_after_backward(&self, _: &mut Step) -> Result<()> {
        EVENTS.push(Event::BackwardEnds);
        Ok(())
    }

    fn on_train_batch_start(&self, _: &mut Run) -> Result<()> {
        EVENTS.push(Event::UpdateBegins);
        Ok(())
    }

    fn configure_optimizers(_: &bool) -> Optimizers {
        Sgd::new(1.).into()
    }
}

/// Notes each exchange, and passes it on to MPI.
struct Tapped(Instances);

struct Finished(Vec<f32>);

impl Collective for Tapped {
    fn rank(&self) -> usize {
        self.0.rank()
    }

    fn machines(&self) -> &[usize] {
        &[0, 0]
    }

    fn exchanges_in_background(&self) -> bool {
        true
    }

    /// It may wait after all, since both ranks of these tests start their sums at the same points.
    fn start(&self, exchange: Exchange, rows: Vec<f32>) -> Result<Box<dyn PendingExchange>> {
        assert_eq!(exchange, Exchange::AllReduce);
        EVENTS.push(Event::SumBegins);
        let own = Tensors::from([("rows".into(), Tensor::new(rows, CPU)?)]);
        Ok(Box::new(Finished(self.0.sum_tensors(own)?["rows"].to_vec1()?)))
    }

    fn gather(&self, bytes: &[u8]) -> Result<Vec<Vec<u8>>> {
        EVENTS.push(Event::Gather);
        self.0.gather(bytes.to_vec())
    }

    fn broadcast(&self, bytes: &mut Vec<u8>) -> Result<()> {
        EVENTS.push(Event::Broadcast);
        *bytes = self.0.from_first(|| Ok(bytes.clone()))?;
        Ok(())
    }

    fn abort(&self, exit_code: u8) -> ! {
        std::process::exit(exit_code.into())
    }
}

impl PendingExchange for Finished {
    fn poll(&mut self) {}

    fn finish(self: Box<Self>) -> Result<Vec<f32>> {
        Ok(self.0)
    }
}

/// Another strategy, with its exchanges tapped.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct Tapping {
    inner: Box<dyn Strategy>,
}

#[typetag::serde(name = "tapping")]
impl Strategy for Tapping {
    fn batching(&self) -> Result<Batching> {
        self.inner.batching()
    }

    fn connect(&self, timeout: Duration) -> Result<Instances> {
        Ok(Instances::new(Arc::new(Tapped(connect(timeout)?))))
    }

    fn teams(&self, site: &Site) -> Vec<Team> {
        self.inner.teams(site)
    }

    fn start(&self, setup: &Setup) -> Result<Box<dyn Executor>> {
        self.inner.start(setup)
    }
}

/// The events of each of six updates.
fn events_by_update(inner: impl Into<Box<dyn Strategy>>) -> Result<Vec<Vec<Event>>> {
    let trainer = quiet().strategy(Tapping { inner: inner.into() }).build()?;
    trainer.fit::<Wide>(&false, &numbers(0..12, 1))?;
    let events = EVENTS.take();
    Ok(events.split(|&event| event == Event::UpdateBegins).skip(1).map(<[_]>::to_vec).collect())
}

#[test]
fn an_update_sends_its_gradients_early_and_one_vote() {
    on_two_ranks("exchanges::an_update_sends_its_gradients_early_and_one_vote", |_| {
        use Event::*;
        let updates = events_by_update(DataParallel::new())?;
        // The first update shows when a gradient is complete, and the run's end follows the last.
        for events in &updates[1..5] {
            // The weights of the micro batches, their results, and the vote.
            let messages = [Gather; 3];
            assert_eq!(events, &[&[SumBegins; 3], &[BackwardEnds][..], &messages].concat());
        }
        Ok(())
    });
}

#[test]
fn local_sgd_sends_only_logs_and_votes_between_merges() {
    on_two_ranks("exchanges::local_sgd_sends_only_logs_and_votes_between_merges", |_| {
        use Event::*;
        let updates = events_by_update(LocalSgd::new().sync_every(3))?;
        // The hooks after the first update get the merged weights, and show that there are none that need them.
        assert_eq!(updates[0], [BackwardEnds, Gather, Gather, SumBegins, Gather]);
        for within_round in [1, 3, 4] {
            assert_eq!(updates[within_round], [BackwardEnds, Gather, Gather]);
        }
        assert_eq!(updates[2], [BackwardEnds, Gather, Gather, SumBegins, Gather]);
        Ok(())
    });
}

#[test]
fn gradients_are_right_when_the_graph_changes_from_batch_to_batch() {
    on_two_ranks(
        "exchanges::gradients_are_right_when_the_graph_changes_from_batch_to_batch",
        |_| {
            for (is_erratic, accumulation) in [(false, 1), (false, 2), (true, 1), (true, 2)] {
                let strategy = DataParallel::new().gradient_accumulation(accumulation);
                let trainer = quiet().strategy(strategy).allow_unused_parameters(true).build()?;
                // The last update has a batch for one rank only.
                let batches: Vec<usize> = (0..21).collect();
                let fitted = trainer.fit::<Wide>(&is_erratic, &numbers(0..21, 1))?;
                for (index, vector) in fitted.model.vectors.iter().enumerate() {
                    let gradient = |&batch: &usize| (batch * uses(is_erratic, index, batch)) as f64;
                    let mean = |update: &[usize]| {
                        update.iter().map(gradient).sum::<f64>() / update.len() as f64
                    };
                    let expected = -batches.chunks(2 * accumulation).map(mean).sum::<f64>();
                    let found = values(vector);
                    assert!(
                        found.iter().all(|&value| value == expected),
                        "{} for {expected}",
                        found[0]
                    );
                }
            }
            Ok(())
        },
    );
}
