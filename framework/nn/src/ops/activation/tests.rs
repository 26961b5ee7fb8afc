use crate::tests::prelude::*;

proptest! {
    #![proptest_config(cases(48))]

    #[test]
    fn activations(seed: u64, rows in 1..5usize, half in 1..20usize, which in 0..ACTIVATIONS.len()) {
        let dims: &[usize] = &[rows, 2 * half];
        for activation in [ACTIVATIONS[which], ACTIVATIONS[(which + 6) % ACTIVATIONS.len()]] {
            check(seed, &[dims], |x| activation.forward(&(&x[0] * 3.)?));
        }
        check(seed, &[dims], |x| (ops::tanh(&x[0])? + ops::softplus(&x[0])?)? + ops::abs(&x[0])?);
        check_kernel(seed, &[dims], |x| ops::relu(&x[0]));
        check_kernel(seed, &[dims], |x| ops::gelu(&x[0]));
        check(seed, &[dims, &dims[1..]], |x| PReLU::new(x[1].clone(), false).forward(&x[0]));
    }

    #[test]
    fn functions(seed: u64, rows in 1..5usize, cols in 1..40usize) {
        let shapes: &[&[usize]] = &[&[rows, cols]];
        for function in [ops::exp as Function, ops::sin, ops::cos, ops::erf, ops::sqr, ops::neg, ops::sigmoid, ops::tanh] {
            check_kernel(seed, shapes, |x| function(&x[0]));
        }
        for function in [ops::log as Function, ops::sqrt, ops::recip, |x| ops::powf(x, -1.5)] {
            check(seed, shapes, |x| function(&(x[0].sqr()? + 0.5)?));
        }
        check_kernel(seed, shapes, |x| ops::affine(&x[0], -1.5, 2.));
        check_kernel(seed, shapes, |x| ops::clamp(&x[0], -0.5, 1.));
        check(seed, shapes, |x| ops::powf(&(&x[0] * 0.5)?, 3.));
    }
}

type Function = fn(&Tensor) -> Result<Tensor>;

/// A function, its definition, and the relative error that it may have.
type Definition = (Function, fn(f64) -> f64, f64);

#[test]
fn functions_are_accurate_over_the_whole_range_of_f32() -> Result<()> {
    let edges = [0., -0., f32::INFINITY, f32::NEG_INFINITY, f32::NAN, 88.72, 88.73, -103., 1.];
    let ordinary = (-20_000..20_000).map(|step| step as f32 / 997.);
    let all: Vec<_> =
        (0..=u32::MAX).step_by(65_521).map(f32::from_bits).chain(ordinary).chain(edges).collect();
    let definitions: [Definition; 10] = [
        (ops::exp, f64::exp, 2e-7),
        (ops::log, f64::ln, 3e-7),
        (ops::sin, f64::sin, 3e-7),
        (ops::cos, f64::cos, 3e-7),
        (ops::erf, libm::erf, 5e-7),
        (|x| ops::powf(x, -3.), |x| x.powi(-3), 4e-7),
        (|x| ops::powf(x, 0.3 / 0.1), |x| x.powi(3), 4e-7),
        (|x| ops::powf(x, 10_000.), |x| x.powf(10_000.), 1e-7),
        (|x| ops::powf(x, f64::INFINITY), |x| x.powf(f64::INFINITY), 0.),
        // The logarithm's error is multiplied by its size, of up to 88.
        (|x| ops::powf(x, 1.7), |x| x.powf(1.7), 2e-5),
    ];
    let x = Tensor::new(&all[..], &Device::Cpu)?;
    for isa in crate::runtime::Isa::available() {
        for (number, (function, definition, tolerance)) in definitions.into_iter().enumerate() {
            let y = crate::runtime::context::with_isa(isa, || function(&x))?.to_vec1::<f32>()?;
            for (&x, found) in all.iter().zip(y) {
                let expected = definition(x.into());
                let error = (f64::from(found) - expected).abs();
                let is_close = error <= tolerance * expected.abs().max(f32::MIN_POSITIVE.into());
                assert!(
                    is_close || found == expected as f32 || (found.is_nan() && expected.is_nan()),
                    "{isa:?}: function {number} of {x:e} is {found:e}, not {expected:e}"
                );
            }
        }
    }
    Ok(())
}

#[test]
fn slopes_at_crossed_bounds_and_at_an_overflow_are_pytorchs() -> Result<()> {
    let cases: [(Function, f64); 2] =
        [(|x| ops::clamp(x, 13., 12.), 0.), (ops::exp, f64::INFINITY)];
    let x = autograd::requires_grad(&Tensor::new(&[half::f16::from_f32(12.)], &Device::Cpu)?)?;
    for (function, expected) in cases {
        for create_graph in [false, true] {
            let [slope] =
                autograd::Grad::of(&function(&x)?).create_graph(create_graph).wrt([&x])?;
            assert_eq!(values(&slope), [expected]);
        }
    }
    Ok(())
}
