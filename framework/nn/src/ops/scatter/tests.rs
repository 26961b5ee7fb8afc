use crate::ops::Combine::{self, *};
use crate::tests::prelude::*;

const ALL: [Combine; 4] = [Sum, Mean, Max, Min];

proptest! {
    #![proptest_config(cases(48))]

    #[test]
    fn scattering(seed: u64, dims in (1..4usize, 1..6usize, 1..20usize), dim in 0..3usize, kind in 0..4usize, [include_self, is_vector]: [bool; 2]) {
        let base = <[usize; 3]>::from(dims);
        let mut source = base;
        source[dim] = 5;
        let shape = if is_vector { vec![5] } else { source.to_vec() };
        let ids = (Rng::new(seed).rand(shape, &Device::Cpu)? * base[dim] as f64)?.to_dtype(DType::U32)?;
        check(seed, &[&base, &source], |x| ops::scatter_reduce(&x[0], &ids, &x[1], dim, ALL[kind], include_self));
    }
}

#[test]
fn equals_share_the_gradient_and_a_nan_wins() -> Result<()> {
    let source = Tensor::new(&[2f32, 2., f32::NEG_INFINITY, f32::NAN, 7.], &Device::Cpu)?;
    let (source, base) =
        (autograd::requires_grad(&source)?, Tensor::new(&[9f32; 3], &Device::Cpu)?);
    let ids = Tensor::new(&[0u8, 0, 0, 2, 2], &Device::Cpu)?;
    let largest = || ops::scatter_reduce(&base, &ids, &source, 0, Max, false);
    for y in [largest()?, context::composed(largest)?] {
        assert!(values(&y)[..2] == [2., 9.] && values(&y)[2].is_nan());
        let [slopes] = autograd::Grad::of(&y).wrt([&source])?;
        assert_eq!(values(&slopes), [0.5, 0.5, 0., 1., 0.]);
    }
    Ok(())
}

#[test]
fn each_segment_is_shifted_by_its_own_maximum_and_its_index_is_checked() -> Result<()> {
    let x = Tensor::new(&[1e3f32, -1e3, 1e3, -1e3, 0.], &Device::Cpu)?;
    let ids = Tensor::new(&[0i64, 3, 0, 3, 1], &Device::Cpu)?;
    assert_eq!(values(&ops::segment_softmax(&x, &ids, 4)?), [0.5, 0.5, 0.5, 0.5, 1.]);
    assert!(
        ops::segment_softmax(&x, &ids, 3)
            .unwrap_err()
            .to_string()
            .contains("index 3 is not below 3")
    );
    assert_eq!(ops::segment_softmax(&x.narrow(0, 0, 0)?, &ids.narrow(0, 0, 0)?, 2)?.dims(), [0]);
    Ok(())
}
