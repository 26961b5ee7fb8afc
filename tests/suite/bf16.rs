//! `bf16-mixed` on a CPU, where products take bf16 and nothing is emulated.

use candle_lightning::TrainerBuilder;
use candle_lightning::candle::{self, D};
use candle_lightning::nn::autograd::{Grad, requires_grad};
use candle_lightning::nn::internal::precision::{self, Half, Rounding};
use candle_lightning::nn::{RNN, context, ops};
use candle_lightning::prelude::*;
use candle_lightning::trainer::Precision;
use candle_lightning_examples::models::{Arch, Classifier, Hparams};
use candle_lightning_strategies::{DataParallel, Ipu};

use crate::support::*;

type Op = fn(&[Tensor]) -> candle::Result<Tensor>;

fn linear(x: &[Tensor]) -> candle::Result<Tensor> {
    nn::Linear::new(x[1].clone(), x.get(2).cloned()).forward(&x[0])
}

fn conv(x: &[Tensor], stride: usize, padding: usize) -> candle::Result<Tensor> {
    let config = nn::Conv2dConfig { stride, padding, ..Default::default() };
    nn::Conv2d::new(x[1].clone(), None, config).forward(&x[0])
}

fn conv_transpose(x: &[Tensor]) -> candle::Result<Tensor> {
    let config = nn::ConvTranspose2dConfig { stride: 2, ..Default::default() };
    nn::ConvTranspose2d::new(x[1].clone(), None, config).forward(&x[0])
}

fn lstm(x: &[Tensor]) -> candle::Result<Tensor> {
    let names = ["weight_ih_l0", "weight_hh_l0", "bias_ih_l0", "bias_hh_l0"].map(String::from);
    let weights = names.into_iter().zip(x[1..].iter().cloned()).collect();
    let vb = VarBuilder::from_tensors(weights, DType::F32, &Device::Cpu);
    let layer = nn::lstm(8, 8, Default::default(), vb)?;
    layer.states_to_tensor(&layer.seq(&x[0])?)
}

const OPS: [(&str, Op); 14] = [
    ("linear", linear),
    ("linear_of_few_rows", linear),
    ("matmul", |x| ops::matmul(&x[0], &x[1])),
    ("conv", |x| conv(x, 2, 1)),
    ("conv_of_pixels", |x| conv(x, 1, 0)),
    ("conv_of_colours", |x| conv(x, 1, 0)),
    ("conv_transpose", conv_transpose),
    ("attention", |x| ops::Attention::new().causal(true).forward(&x[0], &x[1], &x[2])),
    ("gated", |x| ops::swiglu(&linear(x)?)),
    ("lstm", lstm),
    ("layer_norm", |x| ops::layer_norm(&x[0], &x[1], &x[2], 1e-5)),
    ("softmax", |x| ops::softmax(&x[0], D::Minus1)),
    ("gelu", |x| ops::gelu_erf(&x[0])),
    ("cross_entropy", |x| nn::loss::cross_entropy(&x[0], &Tensor::arange(0u32, 9, x[0].device())?)),
];

#[test]
fn each_op_is_as_close_to_f64_as_under_pytorchs_autocast() -> Result<()> {
    /// What is left of the error where neither side rounds to bf16.
    const F32_ERROR: f64 = 5e-7;
    let fixture = fixture("autocast");
    let rounding = Rounding { format: Half::Bf16, key: None };
    let mixed = precision::Precision { rounding, half_partials: false, is_emulated: false };
    for (name, op) in OPS {
        let get = |part: &str| &fixture[&format!("{name}.{part}")];
        let theirs = values(get("errors"));
        let inputs = (0..theirs.len() - 1).map(|at| requires_grad(get(&format!("input{at}"))));
        let inputs = inputs.collect::<candle::Result<Vec<_>>>()?;
        let run = || {
            let y = precision::with(Some(mixed), || op(&inputs)).0?;
            let gradients = Grad::of(&y).weights(get("dy")).wrt_all(&Vec::from_iter(&inputs))?;
            Ok::<_, Error>([vec![y], gradients].concat())
        };
        for results in [run()?, context::portable(run)?] {
            for (at, (found, theirs)) in results.iter().zip(&theirs).enumerate() {
                let exact = values(get(&format!("exact{at}")));
                let ours = drift(&values(found), &exact, &vec![0.; exact.len()]);
                println!("{name} {at}: {ours:.2e} beside {theirs:.2e}");
                assert!(ours <= theirs.max(F32_ERROR), "{name} {at}: {ours:e} beside {theirs:e}");
            }
        }
    }
    Ok(())
}

fn train(hparams: &Hparams, builder: TrainerBuilder) -> Vec<f64> {
    let trainer = builder.optimizers(Sgd::new(0.05).momentum(0.9)).build().unwrap();
    flat_parameters(trainer.fit::<Classifier>(hparams, &clothes(59, 3, 0.)).unwrap().model.store())
}

fn mixed() -> TrainerBuilder {
    quiet().precision(Precision::Bf16Mixed)
}

/// It is one update. Later ones magnify a last bit of a weight to one of bf16 wherever that rounds the other way.
#[test]
fn layouts_and_processors_agree_and_the_ipu_keeps_its_own_numerics() -> Result<()> {
    for hparams in [tiny(Arch::Mlp), tiny(Arch::Vit), Hparams { channels: 16, ..tiny(Arch::Cnn) }] {
        let start = flat_parameters(Model::<Classifier>::new(&hparams, 0)?.store());
        let train = |hparams, builder: TrainerBuilder| train(hparams, builder.max_steps(1));
        let alone = || SingleDevice::new().gradient_accumulation(6);
        let expected = train(&hparams, mixed().strategy(alone()));
        assert_eq!(train(&hparams, mixed().strategy(alone())), expected);
        let apart = |found: Vec<f64>| drift(&found, &expected, &start);
        let replicated =
            |replicas| DataParallel::new().replicas(replicas).gradient_accumulation(6 / replicas);
        let drifts = [
            apart(train(&hparams, mixed().strategy(replicated(2)))),
            apart(train(&hparams, mixed().strategy(replicated(3)))),
            apart(train(&hparams, mixed().strategy(alone().recompute(hparams.arch == Arch::Vit)))),
            apart(context::portable(|| train(&hparams, mixed().strategy(alone())))),
        ];
        let in_f32 = apart(train(&hparams, quiet().strategy(alone())));
        println!("{:?}: {drifts:?}, and {in_f32} from f32", hparams.arch);
        assert!(drifts.iter().all(|&drift| drift < 1e-3) && in_f32 > 1e-3, "{drifts:?} {in_f32}");
        assert!(
            apart(train(&hparams, mixed().strategy(Ipu::new().gradient_accumulation(6)))) > 1e-3
        );
    }
    Ok(())
}

#[test]
fn a_run_resumes_bit_for_bit_and_on_a_processor_without_bf16() -> Result<()> {
    let hparams = tiny(Arch::Vit);
    let start = flat_parameters(Model::<Classifier>::new(&hparams, 0)?.store());
    let unbroken = train(&hparams, mixed().max_steps(5));
    let resumed = |moves: bool| {
        let root = temp_dir();
        let builder = writing_to(root.path()).precision(Precision::Bf16Mixed).resume("last");
        train(&hparams, builder.clone().max_steps(3));
        let finish = || train(&hparams, builder.max_steps(5));
        if moves { context::portable(finish) } else { finish() }
    };
    assert_eq!(resumed(false), unbroken);
    let [moved, in_f32] = [resumed(true), train(&hparams, quiet().max_steps(5))];
    assert!(drift(&moved, &unbroken, &start) < drift(&in_f32, &unbroken, &start) / 2.);
    Ok(())
}
