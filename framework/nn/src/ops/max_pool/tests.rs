use crate::tests::prelude::*;

proptest! {
    #![proptest_config(cases(48))]

    #[test]
    fn max_pooling(
        seed: u64,
        dims in (1..4usize, 1..20usize, 4..9usize, 4..9usize),
        size in (1..5usize, 1..5usize),
        stride in (1..4usize, 1..4usize),
        target in (1..12usize, 1..12usize),
        flag: bool,
    ) {
        let shape = &[&<[usize; 4]>::from(dims)[..]];
        let padding = if flag { (size.0 / 2, size.1 / 2) } else { (0, 0) };
        check_kernel(seed, shape, |x| MaxPool2d::new(size).stride(stride).padding(padding).forward(&x[0]));
        check_kernel(seed, shape, |x| AdaptiveMaxPool2d::new(target).forward(&x[0]));
    }

    #[test]
    fn dilated_and_in_three_dimensions(
        seed: u64,
        (batch, channels) in (1..3usize, 1..20usize),
        size in (1..3usize, 1..4usize, 1..4usize),
        stride in (1..3usize, 1..4usize, 1..4usize),
        dilation in (1..3usize, 1..3usize, 1..3usize),
        target in (1..5usize, 1..5usize, 1..8usize),
        flag: bool,
    ) {
        let padding = if flag { (size.0 / 2, size.1 / 2, size.2 / 2) } else { (0, 0, 0) };
        let pool = MaxPool3d::new(size).stride(stride).padding(padding).dilation(dilation);
        // Overlapping windows sum their gradients in each of the two passes, so bf16 rounds those twice.
        check(seed, &[&[batch, channels, 3, 5, 6]], |x| pool.forward(&x[0]));
        check(seed, &[&[batch, channels, 3, 5, 6]], |x| AdaptiveMaxPool3d::new(target).forward(&x[0]));
        let flat = |(_, down, across): (usize, usize, usize)| (down, across);
        let pool = MaxPool2d::new(flat(size)).stride(flat(stride)).padding(flat(padding)).dilation(flat(dilation));
        check_kernel(seed, &[&[batch, channels, 5, 6]], |x| pool.forward(&x[0]));
    }
}

#[test]
fn the_first_of_equals_in_a_volume_gets_the_gradient() -> Result<()> {
    let x = Tensor::new(&[0f32, 0., 0., 1., 1., 1., 1., 1.], &Device::Cpu)?;
    let x = autograd::requires_grad(&x.reshape((1, 1, 2, 2, 2))?)?;
    let [gradient] = autograd::grad(&ops::max_pool3d(&x, 2)?.sum_all()?, [&x])?;
    assert_eq!(values(&gradient), [0., 0., 0., 1., 0., 0., 0., 0.]);
    Ok(())
}
