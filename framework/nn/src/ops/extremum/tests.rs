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

#[test]
fn the_others_get_zero_whatever_the_gradient_and_the_input_have_become() -> Result<()> {
    for create_graph in [false, true] {
        let x = candle_core::Var::new(&[0f32, -1.], &Device::Cpu)?;
        let y = ops::sqrt(&ops::max(&x, 0)?)?;
        x.set(&Tensor::new(&[5f32, 7.], &Device::Cpu)?)?;
        let [slopes] = autograd::Grad::of(&y).create_graph(create_graph).wrt([x.as_tensor()])?;
        assert_eq!(values(&slopes), [f64::INFINITY, 0.]);
    }
    Ok(())
}
