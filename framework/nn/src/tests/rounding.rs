//! Half precision, against the conversions of the `half` crate that Candle uses.

use candle_core::{DType, Device, Module, Result, Tensor};

use super::{ones, values};
use crate::autograd::{Grad, requires_grad};
use crate::runtime::context::with_isa;
use crate::runtime::{Half, Isa, Precision, Rounding, precision};
use crate::{Linear, Rng, block, ops};

fn converted(values: &[f32], format: Half) -> Vec<f32> {
    Tensor::new(values, &Device::Cpu)
        .and_then(|x| x.to_dtype(format.dtype())?.to_dtype(DType::F32)?.to_vec1())
        .unwrap()
}

#[test]
fn nearest_rounding_is_the_formats_own() {
    let edges = [
        65504.,
        65519.996,
        65520.,
        2049.,
        2051.,
        2.9802322e-8,
        2.9802326e-8,
        f32::MAX,
        f32::INFINITY,
        -0.,
    ];
    let all: Vec<_> = (0..=u32::MAX)
        .step_by(4096 * 13)
        .chain((0..=u32::MAX).step_by(65_521))
        .map(f32::from_bits)
        .chain(edges)
        .collect();
    for (isa, format) in
        Isa::available().into_iter().flat_map(|isa| [(isa, Half::F16), (isa, Half::Bf16)])
    {
        let mut rounded = all.clone();
        with_isa(isa, || Rounding { format, key: None }.apply(&mut rounded));
        for ((value, found), expected) in all.iter().zip(rounded).zip(converted(&all, format)) {
            assert!(
                found.to_bits() == expected.to_bits() || (found.is_nan() && expected.is_nan()),
                "{value:e} in {format:?}"
            );
        }
    }
}

#[test]
fn stochastic_rounding_picks_a_neighbour_without_bias() {
    let cases = [
        (Half::F16, 1., 2f32.powi(-10)),
        (Half::F16, -3000., -2.),
        (Half::F16, 0., 2f32.powi(-24)),
        (Half::Bf16, 256., 2.),
    ];
    for (format, below, spacing) in cases {
        let round = |stream| {
            let mut values = vec![below + spacing / 4.; 40_000];
            Rounding { format, key: Some(7) }.forked(stream).apply(&mut values);
            assert!(values.iter().all(|&value| value == below || value == below + spacing));
            values.into_iter().map(|value| value != below).collect::<Vec<_>>()
        };
        let first = round(0);
        let second = round(1);
        let share = |is_counted: &dyn Fn(usize) -> bool| {
            (0..40_000).filter(|&at| is_counted(at)).count() as f64 / 40_000.
        };
        assert!(
            (share(&|at| first[at]) - 0.25).abs() < 0.008
                && (share(&|at| first[at] && second[at]) - 0.0625).abs() < 0.005
        );
        assert_eq!(first, round(0));
    }
}

/// Beyond 32,768 the f16 values are 32 apart, so adding 16 is a tie that goes to the even one.
#[test]
fn half_partials_lose_what_full_ones_keep() -> Result<()> {
    let layer = Linear::new(ones(&[1, 40_000]), None);
    let sum = |half_partials| {
        let half = Precision {
            rounding: Rounding { format: Half::F16, key: None },
            half_partials,
            is_emulated: true,
        };
        precision::with(Some(half), || layer.forward(&ones(&[1, 40_000])))
            .0
            .map(|sum| values(&sum)[0])
    };
    assert_eq!([sum(false)?, sum(true)?], [40_000., 32_768.]);
    Ok(())
}

#[test]
fn a_scratch_limit_changes_only_the_order_of_sums() -> Result<()> {
    let mut draw = {
        let mut rng = Rng::new(0);
        move |dims: &[usize]| candle_core::Var::from_tensor(&rng.randn(dims, &Device::Cpu)?)
    };
    let x = draw(&[5, 6, 9, 9])?;
    let weight = draw(&[70, 3, 3, 3])?;
    let conv = crate::Conv2d::new(
        weight.as_tensor().clone(),
        None,
        crate::Conv2dConfig { padding: 1, groups: 2, ..Default::default() },
    );
    let run = |limit| {
        block::with_scheduler(std::sync::Arc::new(block::RecomputeAll), || {
            block::limit_scratch(limit);
            let gradients = conv.forward(&x)?.sqr()?.mean_all()?.backward()?;
            Ok::<_, candle_core::Error>(
                [&x, &weight].map(|var| values(gradients.get(var).unwrap())).concat(),
            )
        })
    };
    for limit in [0, 3000, 20_000] {
        super::assert_close("gradients", &run(limit)?, &run(usize::MAX)?, 1e-5);
    }
    Ok(())
}

/// The 49 pixels leave one for the last partial sum. Small integers have exact sums.
#[test]
fn half_partials_give_a_convolution_its_gradient_whatever_the_last_part() -> Result<()> {
    let mut rng = Rng::new(0);
    let mut draw = |dims: &[usize]| rng.randn(dims, &Device::Cpu)?.round();
    let (x, dy) = (draw(&[1, 8, 7, 7])?, draw(&[1, 32, 7, 7])?);
    let weight = requires_grad(&draw(&[32, 8, 3, 3])?)?;
    let config = crate::Conv2dConfig { padding: 1, ..Default::default() };
    let conv = crate::Conv2d::new(weight.clone(), None, config);
    let gradient =
        || Grad::of(&conv.forward(&x)?).weights(&dy).wrt([&weight]).map(|[dw]| values(&dw));
    let rounding = Rounding { format: Half::F16, key: None };
    let half = Precision { rounding, half_partials: true, is_emulated: true };
    assert_eq!(precision::set(Some(half), gradient)?, crate::context::composed(gradient)?);
    Ok(())
}

#[test]
fn the_sums_within_a_statistic_do_not_overflow_f16() -> Result<()> {
    let rounding = Rounding { format: Half::F16, key: None };
    let half = Precision { rounding, half_partials: false, is_emulated: true };
    let x = Tensor::new(&[10f32, -10.].repeat(40_000)[..], &Device::Cpu)?;
    let statistics = || [ops::var(&x, 0), ops::norm(&x), ops::log_sum_exp(&x.abs().unwrap(), 0)];
    let expected = [100. * 80_000. / 79_999., 8e6f64.sqrt(), 10. + 80_000f64.ln()];
    for (found, expected) in precision::set(Some(half), statistics).into_iter().zip(expected) {
        super::assert_close("statistic", &values(&found?), &[expected], 1e-3);
    }
    Ok(())
}
