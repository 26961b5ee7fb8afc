//! Optimizers and schedules, against PyTorch and against arithmetic.

use candle_lightning::optim::*;
use candle_lightning::prelude::*;
use candle_lightning::trainer::Accelerator;
use candle_lightning::{Fitted, TrainerBuilder};

use crate::support::*;

/// Parameters of the given names and values, whose gradients are the batch, cut to their lengths.
struct Given(Vec<Tensor>);

type Start = Vec<(String, Vec<f32>, Vec<usize>)>;

impl LightningModule for Given {
    type Config = Start;
    type Batch = Tensor;

    fn new(start: &Start, vb: VarBuilder) -> Result<Self> {
        let parameter =
            |(name, values, dims): &(String, Vec<f32>, Vec<usize>)| {
                let parameter = vb.get(&dims[..], name)?;
                candle_lightning::candle::Var::from_tensor(&parameter)?
                    .set(&Tensor::from_slice(values, &dims[..], CPU)?)?;
                Ok(parameter)
            };
        start.iter().map(parameter).collect::<Result<_>>().map(Self)
    }

    fn training_step(&self, batch: &Tensor, _: &mut Step) -> Result<Tensor> {
        let term = |weights: &Tensor| {
            (weights.flatten_all()? * batch.get(0)?.narrow(0, 0, weights.elem_count())?)?.sum_all()
        };
        Ok(Tensor::stack(&self.0.iter().map(term).collect::<Result<Vec<_>, _>>()?, 0)?.sum_all()?)
    }

    fn configure_optimizers(_: &Start) -> Optimizers {
        Sgd::new(1.).into()
    }
}

fn train(
    builder: TrainerBuilder,
    start: &Start,
    gradients: Vec<Vec<f32>>,
) -> Result<Fitted<Given>> {
    builder.build()?.fit(start, &DataLoader::new(InMemory::from(gradients), 1))
}

fn vector(values: Vec<f32>) -> Start {
    vec![("weight".into(), values.clone(), vec![values.len()])]
}

#[test]
fn twenty_steps_match_pytorch() -> Result<()> {
    let expected = fixture("optimizers");
    let using = |optimizers: Optimizers| quiet().optimizers(optimizers);
    let cases = [
        ("sgd", using(Sgd::new(0.1).weight_decay(0.01).into())),
        ("momentum", using(Sgd::new(0.1).momentum(0.9).dampening(0.3).into())),
        ("nesterov", using(Sgd::new(0.1).momentum(0.9).nesterov(true).weight_decay(0.01).into())),
        ("adam", using(Adam::new(0.01).weight_decay(0.1).into())),
        ("adamw", using(AdamW::new(0.01).betas((0.8, 0.95)).eps(1e-3).weight_decay(0.1).into())),
        ("rmsprop", using(RmsProp::new(0.01).into())),
        (
            "rmsprop_centered",
            using(
                RmsProp::new(0.01).alpha(0.9).momentum(0.5).centered(true).weight_decay(0.1).into(),
            ),
        ),
        ("clip_norm", using(Sgd::new(0.1).into()).gradient_clip_val(6.)),
        (
            "clip_value",
            using(Sgd::new(0.1).into())
                .gradient_clip_val(0.5)
                .gradient_clip_algorithm(ClipAlgorithm::Value),
        ),
        (
            "one_cycle",
            using(
                OptimizerConfig::new(Sgd::new(0.1))
                    .scheduler(OneCycle::new().total_steps(21))
                    .into(),
            ),
        ),
    ];
    for ((name, builder), accelerator) in
        cases.iter().flat_map(|case| [(case, Accelerator::Cpu), (case, Accelerator::Generic)])
    {
        let fitted = train(
            builder.clone().accelerator(accelerator),
            &vector(expected["start"].to_vec1()?),
            expected["gradients"].to_vec2()?,
        )?;
        assert_close(
            name,
            &flat_parameters(fitted.model.store()),
            &values(&expected[&format!("weights/{name}")]),
            2e-6,
        );
    }
    Ok(())
}

/// The parameter is long enough to be cut into shards, whose norms must add up.
#[test]
fn lamb_follows_its_formula() -> Result<()> {
    let mut rng = nn::Rng::new(0);
    let (start, gradients) = (
        rng.randn(20_000, CPU)?.to_vec1::<f32>()?,
        rng.randn((20, 20_000), CPU)?.to_vec2::<f32>()?,
    );
    for (corrects, max_norm) in [(true, 65500.), (false, 10.), (true, 0.)] {
        let mut w: Vec<f64> = start.iter().map(|&w| w.into()).collect();
        let mut moments = vec![(0., 0.); w.len()];
        for (t, gradient) in (1..).zip(&gradients) {
            let (c1, c2) =
                if corrects { (1. - 0.9f64.powi(t), 1. - 0.999f64.powi(t)) } else { (1., 1.) };
            let direction = moments.iter_mut().zip(gradient).zip(&w).map(|(((m, v), &g), w)| {
                (*m, *v) =
                    (0.9 * *m + 0.1 * f64::from(g), 0.999 * *v + 0.001 * f64::from(g).powi(2));
                *m / c1 / ((*v / c2).sqrt() + 1e-8) + 0.01 * w
            });
            let (u, norm): (Vec<_>, _) =
                (direction.collect(), |x: &[f64]| x.iter().map(|x| x * x).sum::<f64>().sqrt());
            let ratio = if max_norm == 0. { 1. } else { norm(&w).min(max_norm) / norm(&u) };
            w.iter_mut().zip(u).for_each(|(w, u)| *w -= 0.01 * ratio * u);
        }
        let builder =
            quiet().optimizers(Lamb::new(0.01).bias_correction(corrects).max_weight_norm(max_norm));
        let found = flat_parameters(
            train(builder, &vector(start.clone()), gradients.clone())?.model.store(),
        );
        assert!(
            found.iter().zip(w).all(|(found, expected)| (found - expected).abs() < 5e-6),
            "{corrects}, {max_norm}"
        );
    }
    Ok(())
}

fn rates(
    schedule: impl Schedule + 'static,
    builder: TrainerBuilder,
    script: &Script,
    steps_per_epoch: u32,
) -> Result<Vec<f64>> {
    let (spy, rates) = Spy::at("on_train_batch_end", |run| run.learning_rates()[0].1);
    let builder =
        builder.optimizers(OptimizerConfig::new(Sgd::new(1.)).scheduler(schedule)).callback(spy);
    script.fit(builder, &(numbers(0..steps_per_epoch, 1), numbers([0], 1))).map(|_| rates.take())
}

#[test]
fn schedules_match_pytorch_and_learn_the_length_of_the_run() -> Result<()> {
    let (expected, epochs, script) =
        (fixture("optimizers"), |epochs: usize| quiet().max_epochs(epochs), &script());
    let plateau =
        ReduceOnPlateau::new("val_loss").factor(0.5).patience(1).cooldown(1).min_factor(0.1);
    let cases = [
        ("constant", rates(Constant::new().warmup_steps(4), epochs(1), script, 20)?),
        ("linear", rates(Linear::new().warmup_epochs(0.8), epochs(4), script, 5)?),
        (
            "cosine",
            rates(
                Cosine::new().warmup_steps(4).final_factor(0.1),
                epochs(9).max_steps(20),
                script,
                7,
            )?,
        ),
        ("step", rates(StepDecay::new().step_size(3).gamma(0.5), epochs(20), script, 1)?),
        (
            "exponential",
            rates(Exponential::new().gamma(0.8).interval(Interval::Step), epochs(2), script, 10)?,
        ),
        ("one_cycle", rates(OneCycle::new(), epochs(2), script, 10)?),
        (
            "plateau",
            rates(
                plateau,
                epochs(20),
                &Script::with_val_losses(&values(&expected["plateau_metric"])),
                1,
            )?,
        ),
    ];
    cases.iter().for_each(|(name, rates)| {
        assert_close(name, rates, &values(&expected[&format!("rates/{name}")]), 1e-7)
    });
    Ok(())
}

/// Lightning counts the batches within an epoch here, and fires once in four updates.
#[test]
fn a_step_schedule_counts_updates() -> Result<()> {
    let builder = quiet().max_epochs(2).strategy(SingleDevice::new().gradient_accumulation(2));
    let every_third = StepDecay::new().step_size(3).gamma(0.5).interval(Interval::Step);
    assert_eq!(rates(every_third, builder, &script(), 8)?, [1., 1., 1., 0.5, 0.5, 0.5, 0.25, 0.25]);
    Ok(())
}

fn layers() -> Start {
    let one = |name: &str, dims: &[usize]| (name.to_owned(), vec![1.], dims.to_vec());
    vec![
        one("body.0.weight", &[1, 1]),
        one("body.0.bias", &[1]),
        one("body.1.weight", &[1, 1]),
        one("head.weight", &[1, 1]),
    ]
}

#[test]
fn groups_apply_in_order_by_name_and_rank() -> Result<()> {
    let config = OptimizerConfig::new(Sgd::new(0.5).weight_decay(0.5))
        .group(ParamGroup::max_rank(1).weight_decay(0.))
        .group(ParamGroup::named(["body"]).lr_scale(0.5).frozen(true))
        .group(ParamGroup::named(["*.0"]).frozen(false))
        .group(ParamGroup::named(["head"]).optimizer(Box::new(Adam::new(0.125))));
    let fitted = train(quiet().optimizers(config), &layers(), vec![vec![2.]])?;
    assert_close(
        "weights",
        &flat_parameters(fitted.model.store()),
        &[1. - 0.25 * 2.5, 1. - 0.25 * 2., 1., 0.875],
        1e-7,
    );
    Ok(())
}

#[test]
fn weight_decay_can_follow_a_schedule() -> Result<()> {
    let rising = OptimizerConfig::new(Sgd::new(1.).weight_decay(0.25))
        .weight_decay_scheduler(Linear::new().final_factor(3.));
    let fitted = train(quiet().optimizers(rising), &vector(vec![1.]), vec![vec![0.]; 2])?;
    assert_eq!(flat_parameters(fitted.model.store()), [0.75 * 0.5]);
    Ok(())
}

#[test]
fn senseless_settings_are_refused_before_training() {
    let refused = |optimizers: Optimizers, parts| {
        assert_eq!(
            assert_fails(train(quiet().optimizers(optimizers), &layers(), vec![vec![0.]]), parts)
                .exit_code(),
            2
        )
    };
    refused(Sgd::new(-1.).into(), &["optimizer.lr", "-1"]);
    refused(Adam::new(f64::NAN).into(), &["optimizer.lr", "NaN"]);
    refused(Adam::new(1.).betas((0.9, 1.)).into(), &["optimizer.betas"]);
    refused(Sgd::new(1.).nesterov(true).into(), &["nesterov needs a momentum"]);
    refused(
        OptimizerConfig::new(Sgd::new(1.)).group(ParamGroup::named(["bod"])).into(),
        &["\"bod\" matches none", "body.0.weight"],
    );
    refused(
        OptimizerConfig::new(Sgd::new(1.))
            .scheduler(Cosine::new().warmup_steps(1).warmup_epochs(1.))
            .into(),
        &["not both"],
    );
    let endless = quiet().max_epochs(candle_lightning::trainer::Count::UNLIMITED);
    assert_fails(rates(Cosine::new(), endless, &script(), 1), &["scheduler.total_steps"]);
}
