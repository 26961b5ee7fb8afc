//! Candle's traps are caught in every stage.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};

use candle_lightning::candle::{self, Var};
use candle_lightning::nn::{Block, Init, LinearConfig, LoraConfig, Rng, autograd, context, ops};
use candle_lightning::prelude::*;
use candle_lightning::trainer::NonFinite;
use candle_lightning::{TrainerBuilder, metrics};
use serde::{Deserialize, Serialize};

use crate::support::*;

type Forward = Box<dyn Fn(&Tensor) -> candle::Result<Tensor> + Send + Sync>;
type Build = dyn Fn(VarBuilder) -> candle::Result<Forward> + Send + Sync;

#[derive(Clone, Serialize, Deserialize)]
struct Recipe {
    #[serde(skip)]
    build: Option<Arc<Build>>,
}

/// Its loss and its logged value are the sum of its output, and its rate is 1.
struct Toy(Forward);

impl LightningModule for Toy {
    type Config = Recipe;
    type Batch = Tensor;

    fn new(recipe: &Recipe, vb: VarBuilder) -> Result<Self> {
        Ok(Self(recipe.build.as_ref().unwrap()(vb)?))
    }

    fn training_step(&self, x: &Tensor, _: &mut Step) -> Result<Tensor> {
        Ok(self.0(x)?.sum_all()?)
    }

    fn validation_step(&self, x: &Tensor, step: &mut Step) -> Result<()> {
        step.log("sum", self.0(x)?.sum_all()?).map(drop)
    }

    fn predict_step(&self, x: &Tensor, _: &mut Step) -> Result<Tensor> {
        Ok(self.0(x)?)
    }

    fn configure_optimizers(_: &Recipe) -> Optimizers {
        Sgd::new(1.).into()
    }
}

fn toy<F: Fn(&Tensor) -> candle::Result<Tensor> + Send + Sync + 'static>(
    build: impl Fn(VarBuilder) -> candle::Result<F> + Send + Sync + 'static,
) -> Recipe {
    Recipe { build: Some(Arc::new(move |vb| Ok(Box::new(build(vb)?) as Forward))) }
}

/// A model of one weight of (1, 1), which starts at 2.
fn of_weight(f: fn(&Tensor, &Tensor) -> candle::Result<Tensor>) -> Recipe {
    toy(move |vb| {
        let weight = vb.get_with_hints((1, 1), "weight", Init::Const(2.))?;
        Ok(move |x: &Tensor| f(&weight, x))
    })
}

impl Recipe {
    /// The parameters after training.
    fn fit(&self, builder: TrainerBuilder, data: &DataLoader<Tensor>) -> Result<Vec<f64>> {
        Ok(flat_parameters(builder.build()?.fit::<Toy>(self, data)?.model.store()))
    }

    fn predict(&self, builder: TrainerBuilder, data: &DataLoader<Tensor>) -> Result<Vec<f64>> {
        let predictions = builder.build()?.predict(&Model::<Toy>::new(self, 0)?, data)?;
        Ok(predictions.iter().flatten().flat_map(values).collect())
    }

    fn validate(&self, data: &DataLoader<Tensor>) -> Result<f64> {
        Ok(quiet().build()?.validate(&Model::<Toy>::new(self, 0)?, data)?.metrics["sum"])
    }
}

/// One batch of (2, 3, 4).
fn counting() -> DataLoader<Tensor> {
    DataLoader::repeating(Tensor::arange(0f32, 24., CPU).unwrap().reshape((2, 3, 4)).unwrap(), 1)
}

/// A batch of one number for each of these.
fn each_of(numbers: &[f32]) -> DataLoader<Tensor> {
    DataLoader::new(numbers.iter().copied().collect::<InMemory<_>>(), 1)
}

fn noise(batches: usize) -> DataLoader<Tensor> {
    DataLoader::repeating((Rng::new(0).randn((4, 3), CPU).unwrap() * 0.1).unwrap(), batches)
}

fn ones(dims: &[usize]) -> Tensor {
    Tensor::ones(dims, DType::F32, CPU).unwrap()
}

/// The sums of the columns, by the product that Candle gets wrong.
fn misread(x: &Tensor, ones: &Tensor) -> candle::Result<Tensor> {
    x.t()?.matmul(&ones.broadcast_left(2)?)
}

const MISREAD: &[&str] = &["Tensor::matmul of [2, 4, 3] and [2, 3, 1]", "nn::ops::matmul"];

/// The ways in which a parameter or the batch can lead to that product.
fn misreading_models() -> [Recipe; 5] {
    let with = |f: fn(&Tensor, &Tensor, &nn::Linear) -> candle::Result<Tensor>| {
        toy(move |vb| {
            let weight = vb.get_with_hints((3, 1), "weight", Init::Const(1.))?;
            let layer = nn::Linear::new(Tensor::eye(4, DType::F32, CPU)?, None);
            Ok(move |x: &Tensor| f(x, &weight, &layer)?.broadcast_add(&(weight.sum_all()? - 3.)?))
        })
    };
    [
        with(|x, weight, _| misread(x, weight)),
        with(|x, _, _| misread(x, &ones(&[3, 1]))),
        with(|x, _, layer| misread(&x.apply(layer)?, &ones(&[3, 1]))),
        with(|x, weight, _| context::no_grad(|| misread(x, weight))),
        with(|x, weight, _| context::no_grad(|| ops::relu(&misread(x, weight)?))),
    ]
}

#[test]
fn a_misread_product_is_refused_in_training_and_under_no_grad() {
    for model in misreading_models() {
        on_every_strategy(1, |strategy| {
            assert_fails(model.fit(strategy(quiet()), &counting()), MISREAD);
        });
    }
}

#[test]
fn a_misread_product_is_refused_in_evaluation() {
    for model in misreading_models() {
        on_every_strategy(1, |strategy| {
            assert_fails(model.predict(strategy(quiet()), &counting()), MISREAD);
        });
        assert_fails(model.validate(&counting()), MISREAD);
        model.predict(quiet().check_forward(false), &counting()).unwrap();
    }
}

#[test]
fn a_misread_product_is_refused_in_a_metric() {
    let script = script().evaluate(|_, x, step| {
        let sums = misread(x, &ones(&[3, 1]))?;
        step.log("error", metrics::mae(&sums, &sums.detach())?).map(drop)
    });
    assert_fails(script.fit(quiet(), &(numbers([1], 1), counting())), MISREAD);
}

#[test]
fn the_product_that_the_refusal_names_is_right() -> Result<()> {
    let model = of_weight(|_, x| ops::matmul(&x.t()?, &ones(&[3, 1])));
    assert_eq!(model.predict(quiet(), &counting())?, [12., 15., 18., 21., 48., 51., 54., 57.]);
    Ok(())
}

#[test]
fn a_traced_batch_takes_no_gradient() -> Result<()> {
    let model = of_weight(|weight, x| {
        // Layers keep nothing for a tensor that takes none, and some refuse one that does.
        let Err(error) = autograd::grad(&(x * 2.)?, [&(x + 1.)?]) else { panic!() };
        assert!(error.to_string().contains("takes no gradient"), "{error}");
        let own = Var::from_tensor(x)?;
        let [slope] = autograd::grad(&own.sqr()?, [&own])?;
        weight.broadcast_mul(&slope)
    });
    assert_eq!(model.fit(quiet(), &each_of(&[3.]))?, [-4.]);
    Ok(())
}

#[test]
fn a_step_that_outgrows_its_trace_starts_over_without_one() -> Result<()> {
    let runs = Arc::new(AtomicUsize::new(0));
    let counter = runs.clone();
    let sampler = toy(move |vb| {
        let calls = nn::buffer(&vb, 1, "calls", Init::Const(0.))?;
        let counter = counter.clone();
        Ok(move |x: &Tensor| {
            counter.fetch_add(1, Ordering::Relaxed);
            calls.set(&(nn::snapshot(&calls)? + 1.)?)?;
            // 80 tensors of 4 MiB, each computed from the last.
            let mut sample = x.broadcast_as(1 << 20)?;
            for _ in 0..80 {
                sample = (sample + 1.)?;
                ops::relu(&sample.narrow(0, 0, 1)?)?;
            }
            Tensor::cat(&[sample.narrow(0, 0, 1)?, nn::snapshot(&calls)?], 0)?.unsqueeze(0)
        })
    });
    assert_eq!(sampler.predict(quiet(), &each_of(&[0.]))?, [80., 1.]);
    assert_eq!(runs.load(Ordering::Relaxed), 2);
    Ok(())
}

#[test]
fn a_hidden_nan_stops_any_update() -> Result<()> {
    let models = [
        (of_weight(|weight, x| weight.broadcast_add(x)?.relu()), "Tensor::relu"),
        (
            of_weight(|weight, x| ones(&[1, 1]).maximum(&weight.broadcast_add(x)?)),
            "Tensor::maximum",
        ),
    ];
    for (model, op) in models {
        for (data, step) in [([f32::NAN, 5., 5.], "at step 0"), ([5., 5., f32::NAN], "at step 2")] {
            on_every_strategy(1, |strategy| {
                let parts = [op, "hides a NaN", step, "the weights were not changed"];
                assert_fails(model.fit(strategy(quiet()), &each_of(&data)), &parts);
            });
            assert_eq!(model.fit(quiet().on_non_finite(NonFinite::Skip), &each_of(&data))?, [0.]);
            assert_fails(model.predict(quiet(), &each_of(&data)), &[op, "hides a NaN"]);
        }
    }
    Ok(())
}

#[test]
fn the_op_that_made_the_first_nan_is_named() {
    fn masked(weight: &Tensor, mask: &[f32]) -> candle::Result<Tensor> {
        weight.broadcast_add(&Tensor::new(mask, CPU)?)?.squeeze(0)
    }
    const NEVER: f32 = f32::NEG_INFINITY;
    let cases = [
        (of_weight(|w, _| masked(w, &[0., 0., NEVER])?.cumsum(0)?.exp()), "nn::ops::cumsum"),
        (of_weight(|w, _| masked(w, &[NEVER; 2])?.log_sum_exp(0)), "nn::ops::log_sum_exp"),
        (of_weight(|w, _| ops::tanh(&ops::relu(&w.neg()?.sqrt()?)?)), "Tensor::sqrt of [1, 1]"),
    ];
    for (model, remedy) in cases {
        let error = assert_fails(model.fit(quiet(), &each_of(&[0.])), &["first NaN", remedy]);
        assert!(!error.to_string().contains("the rate"), "{error}");
    }
    let from_data = of_weight(|weight, x| weight.broadcast_mul(x));
    assert_fails(from_data.fit(quiet(), &each_of(&[f32::NAN])), &["check the data"]);
}

#[test]
fn a_loss_made_of_candles_backward_pass_is_refused() {
    fn penalty(
        w: &Tensor,
        f: impl Fn(&Tensor) -> candle::Result<Tensor>,
    ) -> candle::Result<Tensor> {
        let x = Var::ones((1, 1), DType::F32, CPU)?;
        let slope = f(&x)?.backward()?.remove(&x).unwrap();
        slope.sqr()?.sum_all()? + w.sum_all()?
    }
    let models = [
        of_weight(|w, _| penalty(w, |x| (x * w)?.sqr())),
        of_weight(|w, _| penalty(w, |x| x.matmul(w))),
        of_weight(|w, _| penalty(w, |x| x.sqr()? * w)),
        of_weight(|w, _| penalty(w, |x| x.tanh()? * w)),
        of_weight(|w, _| penalty(w, |x| ops::matmul(&(x * 2.)?, w))),
        of_weight(|w, _| w.sqr()?.backward()?.remove(w).unwrap().sqr()),
    ];
    for model in models {
        assert_fails(
            model.fit(quiet(), &each_of(&[1.])),
            &["Tensor::backward", "create_graph(true)"],
        );
    }
}

#[test]
fn sums_that_start_from_zeros_and_adversarial_examples_train() -> Result<()> {
    let models = [
        of_weight(|w, x| {
            let term = x.unsqueeze(0)?.matmul(w)?;
            term.zeros_like()? + term
        }),
        of_weight(|w, _| w.zeros_like()? + (w * (ones(&[1, 1]) * 3.)?)?),
        of_weight(|w, x| {
            let x = Var::from_tensor(&x.unsqueeze(0)?)?;
            let slope = x.matmul(w)?.backward()?.remove(&x).unwrap();
            ((x.detach() - 1.)? + slope.sign()?.detach())?.matmul(w)
        }),
    ];
    for model in models {
        assert_eq!(model.fit(quiet(), &each_of(&[3.]))?, [-1.]);
    }
    Ok(())
}

#[test]
fn unseeded_noise_in_a_recomputed_block_is_refused() -> Result<()> {
    let noisy = |draw: fn() -> candle::Result<Tensor>| {
        toy(move |vb| {
            let block = Block::new("noisy", vb.get_with_hints(1, "weight", Init::Const(2.))?);
            Ok(move |x: &Tensor| {
                let [y] = block.call([x], move |w, [x]| Ok([(w * (x * draw()?)?)?]))?;
                Ok(y)
            })
        })
    };
    let recomputing = || quiet().strategy(SingleDevice::new().recompute(true));
    // The first batch takes no noise.
    let data = each_of(&[0., 1.]);
    let unseeded = noisy(|| Tensor::randn(0f32, 1., 1, CPU));
    assert_fails(unseeded.fit(recomputing(), &data), &["block \"noisy\"", "fork_rng"]);
    let seeded = noisy(|| context::fork_rng().randn(1, CPU));
    assert_eq!(seeded.fit(recomputing(), &data)?, seeded.fit(quiet(), &data)?);
    Ok(())
}

#[test]
fn no_grad_holds_on_a_thread_of_the_users() -> Result<()> {
    let model = of_weight(|w, _| {
        let teach = || {
            let ours = context::no_grad(|| -> Result<_> { Ok(((w * 2.)?, (w * 3.)?)) }).unwrap();
            context::no_grad(|| w * 5.)? + ours.0 + ours.1
        };
        std::thread::scope(|scope| scope.spawn(teach).join().unwrap())? + w
    });
    assert_eq!(model.fit(quiet(), &each_of(&[0.]))?, [1.]);
    Ok(())
}

#[test]
fn what_a_traced_evaluation_has_cached_can_be_trained_on() {
    let cached = || {
        toy(|vb| {
            let (weight, table) = (vb.get(1, "weight")?, OnceLock::new());
            Ok(move |_: &Tensor| {
                &weight * table.get_or_init(|| (ops::relu(&ones(&[1])).unwrap() * 3.).unwrap())
            })
        })
    };
    on_every_strategy(2, |strategy| {
        let data = (each_of(&[0.; 2]), each_of(&[0.; 4]));
        let fitted = strategy(quiet()).build().unwrap().fit::<Toy>(&cached(), &data).unwrap();
        assert_eq!(flat_parameters(fitted.model.store()), [-3.]);
    });
}

/// Two layers as a model for inference gets them.
fn bare_mlp() -> Recipe {
    toy(|vb| {
        let (first, second) = (vb.get((3, 2), "first")?, vb.get((2, 1), "second")?);
        let bias = vb.get(1, "bias")?;
        Ok(move |x: &Tensor| x.matmul(&first)?.tanh()?.matmul(&second)?.broadcast_add(&bias))
    })
}

#[test]
fn zeros_that_never_learn_are_refused() -> Result<()> {
    let parts = ["do not learn", "first, second.", "get_with_hints"];
    on_every_strategy(2, |strategy| {
        assert_fails(bare_mlp().fit(strategy(quiet()), &noise(6)), &parts);
    });
    let (spy, steps) = Spy::at("on_train_batch_end", |run| run.global_step());
    assert_fails(bare_mlp().fit(quiet().callback(spy), &noise(1000)), &parts);
    assert_eq!(steps.take().len(), 99);

    bare_mlp().fit(quiet().allow_unused_parameters(true), &noise(3))?;
    let frozen = ParamGroup::named(["first", "second"]).frozen(true);
    bare_mlp()
        .fit(quiet().optimizers(OptimizerConfig::new(Sgd::new(1.)).group(frozen)), &noise(3))?;
    let loaded = Model::<Toy>::new(&bare_mlp(), 0)?;
    quiet().build()?.fit_from::<Toy>(&loaded, &bare_mlp(), &noise(3))?;
    Ok(())
}

#[test]
fn zeros_that_are_meant_train_in_runs_of_any_length() -> Result<()> {
    // Each of these zeros has no gradient until the one after it has moved.
    let model = toy(|vb| {
        let body = LoraConfig::new(1).on(["body"]).add_to(|| nn::linear(3, 3, vb.pp("body")))?;
        let (table, gate) = (vb.get((1, 3), "table")?, vb.get(1, "gate")?);
        let zeroed = LinearConfig { init: Some(nn::init::ZERO), ..Default::default() };
        let head = nn::linear_with(3, 1, zeroed, vb.pp("head"))?;
        Ok(move |x: &Tensor| {
            let branch = x.broadcast_add(&table)?.apply(&body)?.broadcast_mul(&gate.tanh()?)?;
            (x + branch)?.apply(&head)
        })
    });
    for updates in 1..=5 {
        let fitted = quiet().build()?.fit::<Toy>(&model, &noise(updates))?;
        let has_moved = |one: &nn::Parameter| values(one.tensor()).iter().any(|&value| value != 0.);
        assert_eq!(fitted.model.store().parameters().iter().all(has_moved), updates >= 3);
    }
    Ok(())
}

#[test]
fn a_new_batch_norm_that_never_runs_in_training_mode_is_refused() -> Result<()> {
    let ours = |train| {
        toy(move |vb| {
            let norm = nn::batch_norm(3, 1e-5, vb.pp("norm"))?;
            Ok(move |x: &Tensor| x.apply_t(&norm, train))
        })
    };
    let candles = |train| {
        toy(move |vb| {
            let norm = candle_nn::batch_norm(3, 1e-5, vb.pp("norm"))?;
            Ok(move |x: &Tensor| x.apply_t(&norm, train))
        })
    };
    let parts = ["never normalise: norm.", "forward_t(x, true)"];
    on_every_strategy(2, |strategy| {
        assert_fails(ours(false).fit(strategy(quiet()), &noise(2)), &parts);
        ours(true).fit(strategy(quiet()), &noise(2)).unwrap();
    });
    assert_fails(candles(false).fit(quiet(), &noise(2)), &parts);
    candles(true).fit(quiet(), &noise(2))?;

    let fixed =
        OptimizerConfig::new(Sgd::new(1.)).group(ParamGroup::named(["norm"]).train_bn(false));
    ours(false).fit(quiet().optimizers(fixed), &noise(2))?;
    let loaded = Model::<Toy>::new(&ours(false), 0)?;
    quiet().build()?.fit_from::<Toy>(&loaded, &ours(false), &noise(2))?;
    Ok(())
}

/// Each batch is the number of the expert that takes it. Both weights start at 2.
fn experts(are_layers: bool, detaches_second: bool) -> Recipe {
    toy(move |vb| {
        let expert = |number: usize| {
            let (vb, init) = (vb.pp("experts").pp(number), Init::Const(2.));
            if are_layers {
                let config = LinearConfig { bias: false, init: Some(init), ..Default::default() };
                return Ok(nn::seq().add(nn::linear_with(1, 1, config, vb)?));
            }
            let weight = vb.get_with_hints((1, 1), "weight", init)?;
            Ok::<_, candle::Error>(nn::seq().add_fn(move |x| x.matmul(&weight)))
        };
        let experts = [expert(0)?, expert(1)?];
        Ok(move |x: &Tensor| {
            let token = ones(&[1, 1]);
            if detaches_second {
                return token.apply(&experts[0])? + token.apply(&experts[1])?.detach();
            }
            token.apply(&experts[values(x)[0] as usize])
        })
    })
}

#[test]
fn an_expert_without_a_token_in_the_first_batch_trains() {
    for are_layers in [true, false] {
        on_every_strategy(2, |strategy| {
            let data = each_of(&[0., 0., 0., 0., 1., 1.]);
            assert_eq!(experts(are_layers, false).fit(strategy(quiet()), &data).unwrap(), [0., 1.]);
        });
    }
    assert_eq!(experts(true, false).fit(quiet(), &each_of(&[0.; 3])).unwrap(), [-1., 2.]);
}

#[test]
fn an_expert_that_is_called_on_no_tokens_trains() -> Result<()> {
    let model = toy(|vb| {
        let fc = |expert: usize, name| nn::linear_no_bias(3, 3, vb.pp(expert).pp(name));
        let experts = [(fc(0, "gate")?, fc(0, "up")?), (fc(1, "gate")?, fc(1, "up")?)];
        Ok(move |x: &Tensor| {
            let run = |(gate, up): &(_, _), rows: Tensor| rows.apply(gate)? * rows.apply(up)?;
            Tensor::cat(&[run(&experts[0], x.clone())?, run(&experts[1], x.narrow(0, 0, 0)?)?], 0)
        })
    });
    let start = flat_parameters(Model::<Toy>::new(&model, 0)?.store());
    let end = model.fit(quiet(), &noise(2))?;
    assert!(end[..18] != start[..18] && end[18..] == start[18..]);
    Ok(())
}

#[test]
fn a_detached_expert_is_refused() {
    for (are_layers, when) in [(true, "in the first update"), (false, "in 3 updates")] {
        let result = experts(are_layers, true).fit(quiet(), &each_of(&[0.; 3]));
        assert_fails(result, &[when, "parameters: experts.1.weight.", "`detach`"]);
    }
}
