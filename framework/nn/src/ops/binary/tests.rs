use crate::tests::prelude::*;

type Binary = fn(&Tensor, &Tensor) -> Result<Tensor>;

proptest! {
    #![proptest_config(cases(48))]

    #[test]
    fn operators(
        seed: u64,
        dims in (1..4usize, 1..6usize, 1..40usize),
        is_kept in any::<[[bool; 3]; 2]>(),
        skipped in 0..3usize,
    ) {
        let dims = <[usize; 3]>::from(dims);
        let [a, b] = is_kept.map(|is_kept| [0, 1, 2].map(|at| if is_kept[at] { dims[at] } else { 1 }));
        let shapes: &[&[usize]] = &[&a, &b[skipped..]];
        for operator in [ops::add as Binary, ops::sub, ops::mul] {
            check_kernel(seed, shapes, |x| operator(&x[0], &x[1]));
        }
        check_kernel(seed, &[&dims, &dims], |x| ops::mul(&x[0], &x[1]));
        check(seed, shapes, |x| ops::div(&x[0], &(x[1].sqr()? + 0.5)?));
        check(seed, shapes, |x| ops::maximum(&x[0], &x[1])? - (ops::minimum(&x[1], &x[0])? * 0.5)?);
    }
}

#[test]
fn a_tie_shares_the_gradient_and_a_nan_wins() -> Result<()> {
    let a = autograd::requires_grad(&Tensor::new(&[1f32, 2., 3., 0.], &Device::Cpu)?)?;
    let b = Tensor::new(&[2f32, 2., 2., f32::NAN], &Device::Cpu)?;
    for (operator, slopes) in [
        (ops::maximum as Binary, [0., 0.5, 1.]),
        (|a, b| ops::maximum(b, a), [0., 0.5, 1.]),
        (ops::minimum, [1., 0.5, 0.]),
        (|a, b| ops::minimum(b, a), [1., 0.5, 0.]),
    ] {
        for y in [operator(&a, &b)?, crate::context::composed(|| operator(&a, &b))?] {
            assert!(values(&y)[3].is_nan());
            let [found] = autograd::Grad::of(&y).wrt([&a])?;
            assert_eq!(found.to_vec1::<f32>()?[..3], slopes);
        }
    }
    Ok(())
}
