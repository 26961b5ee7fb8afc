use crate::tests::prelude::*;

proptest! {
    #![proptest_config(cases(48))]

    #[test]
    fn extrema(seed: u64, dims in (1..4usize, 1..20usize, 1..20usize), dim in 0..3usize) {
        let shape = &[&<[usize; 3]>::from(dims)[..]];
        check_kernel(seed, shape, |x| ops::max(&x[0], dim));
        check_kernel(seed, shape, |x| ops::min(&x[0], dim));
    }
}

#[test]
fn the_first_of_equals_and_the_first_nan_get_the_gradient() -> Result<()> {
    let rows = Tensor::new(&[[1f32, 3., 3.], [5., f32::NAN, f32::NAN]], &Device::Cpu)?;
    let x = autograd::requires_grad(&rows)?;
    for y in [ops::max(&x, 1)?, ops::max(&x.t()?, 0)?, ops::neg(&ops::min(&x.neg()?, 1)?)?] {
        let found = y.to_vec1::<f32>()?;
        assert!(found[0] == 3. && found[1].is_nan());
        let [slopes] = autograd::Grad::of(&y).wrt([&x])?;
        assert_eq!(slopes.to_vec2::<f32>()?, [[0., 1., 0.]; 2]);
    }
    Ok(())
}
