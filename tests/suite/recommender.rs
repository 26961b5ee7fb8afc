//! A module with two tables, for tests of sparse gradients on any devices; see `fixtures/sparse.py`.

use candle_lightning::callbacks::GradientNorms;
use candle_lightning::candle::IndexOp;
use candle_lightning::optim::{Adagrad, SparseAdam};
use candle_lightning::prelude::*;
use candle_lightning::{Fitted, TrainerBuilder};

use crate::support::*;

const USERS: usize = 41;
/// It is odd, so that shares end within rows.
pub const WIDTH: usize = 5;

pub struct Recommender {
    users: nn::Block<nn::Embedding>,
    tags: nn::EmbeddingBag,
    head: nn::Linear,
}

impl LightningModule for Recommender {
    type Config = ();
    /// Rows of a user, a label and three tags.
    type Batch = Tensor;

    fn new(_: &(), vb: VarBuilder) -> Result<Self> {
        let users = nn::embedding_with_padding(USERS, WIDTH, 0, vb.pp("users"))?;
        Ok(Self {
            users: nn::Block::new("users", users),
            tags: nn::embedding_bag(53, WIDTH, nn::BagMode::Mean, vb.pp("tags"))?
                .padding_idx(Some(0)),
            head: nn::linear(WIDTH, 1, vb.pp("head"))?,
        })
    }

    fn training_step(&self, samples: &Tensor, _: &mut Step) -> Result<Tensor> {
        let (users, tags) =
            (samples.i((.., 0))?.apply(&self.users)?, samples.i((.., 2..))?.apply(&self.tags)?);
        let scores = (users * tags)?.apply(&self.head)?.squeeze(1)?;
        let signs = samples.i((.., 1))?.to_dtype(scores.dtype())?.affine(2., -1.)?;
        Ok((0.1 - (scores * signs)?)?.relu()?.mean_all()?)
    }

    fn configure_optimizers(_: &()) -> Optimizers {
        SparseAdam::new(0.05).betas((0.8, 0.9)).eps(1e-3).into()
    }
}

/// Six updates, if each has four micro batches. In the second, every user is the padding.
pub fn fit(builder: TrainerBuilder) -> Result<Fitted<Recommender>> {
    let samples = fixture("sparse")["samples"].to_vec2::<i64>()?;
    let trainer = builder.weights(fixture_path("recommender-start.safetensors")).build()?;
    trainer.fit(&(), &DataLoader::new(InMemory::from(samples), 3))
}

/// By name. The model may be sharded.
pub fn weights(builder: TrainerBuilder) -> Vec<(String, Vec<f64>)> {
    let model = fit(builder).unwrap().model.to_device(&(), CPU).unwrap();
    let named = model.store().named_tensors().into_iter();
    named.map(|(name, tensor)| (name, values(&tensor))).collect()
}

/// For a `layout` with four micro batches in an update.
#[track_caller]
pub fn assert_trains_as_pytorch(layout: TrainerBuilder) {
    let (expected, base) = (fixture("sparse"), || layout.clone());
    let adagrad = Adagrad::new(0.1);
    let cases = [
        ("sparse_adam", base()),
        // A hook that reads all elements must not make a row with a gradient of zero look untouched.
        ("sparse_adam", base().callback(GradientNorms::new().per_parameter(true))),
        (
            "adagrad",
            base().optimizers(adagrad.clone().lr_decay(0.2).initial_accumulator_value(0.01)),
        ),
        ("adagrad_decayed", base().optimizers(adagrad.weight_decay(0.1).eps(1e-3))),
        ("sgd_clipped", base().optimizers(Sgd::new(0.5)).gradient_clip_val(0.1)),
    ];
    for (case, builder) in cases {
        for (name, found) in weights(builder) {
            let name = format!("{case}/{name}");
            assert_close(&format!("{name} on {layout:?}"), &found, &values(&expected[&name]), 1e-5);
        }
    }
    assert_a_hook_reaches_an_unused_row(layout);
}

/// Adagrad's t-th step on a constant gradient is its rate over √t.
#[track_caller]
fn assert_a_hook_reaches_an_unused_row(layout: TrainerBuilder) {
    const LAST: usize = USERS * WIDTH - 1;
    let hook = Spy::new(false, |_, run| {
        for share in run.gradient_shares().filter(|share| share.name == "users.weight") {
            if let Some(value) =
                LAST.checked_sub(share.start).and_then(|at| share.values.get_mut(at))
            {
                *value += 1.;
            }
        }
        Ok(())
    });
    let found = weights(layout.optimizers(Adagrad::new(0.1)).callback(hook)).swap_remove(0).1;
    let mut expected = values(&fixture("recommender-start")["users.weight"]);
    expected[LAST] -= (1..=6).map(|t| 0.1 / f64::from(t).sqrt()).sum::<f64>();
    assert_close("the last user", &found[LAST + 1 - WIDTH..], &expected[LAST + 1 - WIDTH..], 1e-6);
}
