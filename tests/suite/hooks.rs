//! What hooks and steps change is seen where it should be, on every strategy.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use candle_lightning::candle::Var;
use candle_lightning::nn::Init;
use candle_lightning::prelude::*;
use candle_lightning::trainer::Wrapped;
use candle_lightning_strategies::Ipu;
use candle_lightning_strategies::ipu::Inference;

use crate::support::*;

#[test]
fn no_sample_of_an_epoch_is_read_before_its_start_hook() {
    on_every_strategy(2, |strategy| {
        let rollout = Arc::new(AtomicU32::new(0));
        let filled = rollout.clone();
        let (spy, _) = Spy::at("on_train_epoch_start", move |run| {
            filled.store(10u32.pow(run.current_epoch() as u32), SeqCst)
        });
        let slots: InMemory<u32> = (0..2).collect();
        let data = DataLoader::new(slots.map(move |_| Ok(rollout.load(SeqCst) as f32)), 1);
        let fitted = script().fit(strategy(quiet()).max_epochs(5).callback(spy), &data).unwrap();
        assert_eq!(fitted.model.weight(), -11111.);
    });
}

#[test]
fn the_hooks_of_an_evaluation_record_no_gradients() -> Result<()> {
    let (spy, are_tracked) = Spy::at("on_validation_epoch_end", |run| {
        let weight = run.store().parameters()[0].tensor().clone();
        let forward = || nn::ops::relu(&weight).unwrap();
        [forward().track_op(), nn::context::enable_grad(forward).track_op()]
    });
    script()
        .fit(quiet().num_sanity_val_steps(0).callback(spy), &(numbers([1], 1), numbers([1], 1)))?;
    assert_eq!(are_tracked.take(), [[false, true]]);
    Ok(())
}

/// Its gradient is a temperature that a hook raises. Predicting adds the input to a buffer.
struct Stateful {
    weight: Tensor,
    temperature: AtomicU32,
    total: Var,
}

impl LightningModule for Stateful {
    type Config = ();
    type Batch = Tensor;

    fn new(_: &(), vb: VarBuilder) -> Result<Self> {
        Ok(Self {
            weight: vb.get((), "weight")?,
            temperature: AtomicU32::new(0),
            total: nn::buffer(&vb, 1, "total", Init::Const(0.))?,
        })
    }

    fn training_step(&self, _: &Tensor, _: &mut Step) -> Result<Tensor> {
        Ok((&self.weight * f64::from(self.temperature.load(SeqCst)))?)
    }

    fn predict_step(&self, batch: &Tensor, _: &mut Step) -> Result<Tensor> {
        let total = (self.total.as_tensor() + batch)?;
        self.total.set(&total)?;
        Ok(total)
    }

    fn on_train_epoch_start(&self, run: &mut Run) -> Result<()> {
        self.temperature.store(10u32.pow(run.current_epoch() as u32), SeqCst);
        Ok(())
    }

    fn configure_optimizers(_: &()) -> Optimizers {
        Sgd::new(1.).into()
    }
}

#[test]
fn all_replicas_follow_what_a_hook_changes() {
    on_every_strategy(2, |strategy| {
        let trainer = strategy(quiet()).max_epochs(3).build().unwrap();
        let fitted = trainer.fit::<Stateful>(&(), &numbers([0, 0], 1)).unwrap();
        assert_eq!(values(&fitted.model.weight), [-111.]);
    });
}

#[test]
fn each_inference_replica_has_its_own_buffers() -> Result<()> {
    let strategy = Ipu::new().inference(Inference::default().replicas(2));
    let mut model = Wrapped::<Stateful>::new(&(), strategy)?;
    let inputs = Tensor::new(&[9f32, 2.], CPU)?;
    for _ in 0..49 {
        model.infer(&inputs)?;
    }
    assert_eq!(values(&model.infer(&inputs)?["predictions"]), [450., 100.]);
    Ok(())
}

#[test]
fn a_prediction_that_changes_buffers_is_the_same_on_every_strategy() {
    on_every_strategy(2, |strategy| {
        let model = Model::<Stateful>::new(&(), 0).unwrap();
        let totals =
            strategy(quiet()).build().unwrap().predict(&model, &numbers([1; 60], 1)).unwrap();
        let totals: Vec<_> = totals[0].iter().flat_map(values).collect();
        assert_eq!(totals, (1..=60).map(f64::from).collect::<Vec<_>>());
    });
}

#[test]
fn a_hooks_random_numbers_are_new_each_time_and_the_same_after_a_resume() -> Result<()> {
    use rand::RngCore;
    let draws = |root: &tempfile::TempDir, steps: usize| -> Result<Vec<[u64; 2]>> {
        let (spy, drawn) =
            Spy::at("on_train_batch_start", |run| [run.rng().next_u64(), run.rng().next_u64()]);
        let builder = writing_to(root.path()).resume("last").max_steps(steps).callback(spy);
        script().fit(builder, &numbers(0..9, 1))?;
        Ok(drawn.take())
    };
    let whole = draws(&temp_dir(), 4)?;
    let root = temp_dir();
    assert_eq!([draws(&root, 2)?, draws(&root, 4)?].concat(), whole);
    assert_eq!(std::collections::BTreeSet::from_iter(whole.as_flattened()).len(), 8);
    Ok(())
}
