use crate::tests::prelude::*;

proptest! {
    #![proptest_config(cases(48))]

    #[test]
    fn averages_and_upsampling(
        seed: u64,
        dims in (1..4usize, 1..20usize, 4..9usize, 4..9usize),
        size in (1..5usize, 1..5usize),
        stride in (1..4usize, 1..4usize),
        target in (1..12usize, 1..12usize),
        flag: bool,
    ) {
        let shape = &[&<[usize; 4]>::from(dims)[..]];
        let padding = if flag { (size.0 / 2, size.1 / 2) } else { (0, 0) };
        check_kernel(seed, shape, |x| AvgPool2d::new(size).stride(stride).padding(padding).count_include_pad(seed % 2 == 0).forward(&x[0]));
        check_kernel(seed, shape, |x| AdaptiveAvgPool2d::new(target).forward(&x[0]));
        check_kernel(seed, shape, |x| ops::upsample_bilinear2d(&x[0], target.0, target.1, flag));
        check_kernel(seed, shape, |x| Upsample2d::by_factor(stride, Interpolation::Nearest).forward(&x[0]));
        check_kernel(seed, &[&[dims.0, dims.1, dims.2]], |x| ops::upsample_nearest1d(&x[0], target.0));
    }

    #[test]
    fn averages_in_three_dimensions(
        seed: u64,
        (batch, channels) in (1..3usize, 1..20usize),
        size in (1..4usize, 1..4usize, 1..4usize),
        stride in (1..3usize, 1..4usize, 1..4usize),
        target in (1..5usize, 1..5usize, 1..8usize),
        flag: bool,
    ) {
        let shape: &[&[usize]] = &[&[batch, channels, 3, 4, 5]];
        let padding = if flag { (size.0 / 2, size.1 / 2, size.2 / 2) } else { (0, 0, 0) };
        check_kernel(seed, shape, |x| AvgPool3d::new(size).stride(stride).padding(padding).count_include_pad(seed % 2 == 0).forward(&x[0]));
        check_kernel(seed, shape, |x| AdaptiveAvgPool3d::new(target).forward(&x[0]));
        check_kernel(seed, shape, |x| AdaptiveAvgPool3d::new(1).forward(&x[0]));
    }
}
