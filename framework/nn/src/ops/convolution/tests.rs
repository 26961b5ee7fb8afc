use crate::tests::prelude::*;

proptest! {
    #![proptest_config(cases(48))]

    #[test]
    fn convolutions(
        seed: u64,
        (batch, groups, inputs, outputs) in (1..4usize, 1..4usize, 1..4usize, 1..7usize),
        (rows, cols, extra_height, extra_width) in (1..4usize, 1..4usize, 0..5usize, 0..5usize),
        (padding, stride, dilation) in (0..3usize, 1..4usize, 1..3usize),
    ) {
        let height = (rows - 1) * dilation + 1 + extra_height;
        let width = (cols - 1) * dilation + 1 + extra_width;
        let conv2d = |groups| move |x: &[Tensor]| {
            let config = Conv2dConfig { padding, stride, dilation, groups, ..Default::default() };
            Conv2d::new(x[1].clone(), x.get(2).cloned(), config).forward(&x[0])
        };
        let all_in = groups * inputs;
        let all_out = groups * outputs;
        check_kernel(seed, &[&[batch, all_in, height, width], &[all_out, inputs, rows, cols], &[all_out]], conv2d(groups));
        check_kernel(seed, &[&[batch, all_out, height, width], &[all_out, 1, rows, cols]], conv2d(all_out));
        check_kernel(seed, &[&[batch, all_in, width], &[all_out, inputs, cols], &[all_out]], |x| {
            let config = Conv1dConfig { padding, stride, dilation, groups, ..Default::default() };
            Conv1d::new(x[1].clone(), Some(x[2].clone()), config).forward(&x[0])
        });
        let output_padding = seed as usize % stride.max(dilation);
        let height = height + 2 * padding;
        let width = width + 2 * padding;
        check_kernel(seed, &[&[batch, all_in, width], &[all_in, outputs, cols], &[all_out]], |x| {
            let config = ConvTranspose1dConfig { padding, output_padding, stride, dilation, groups };
            ConvTranspose1d::new(x[1].clone(), Some(x[2].clone()), config).forward(&x[0])
        });
        check_kernel(seed, &[&[batch, inputs, height, width], &[inputs, outputs, rows, cols]], |x| {
            ConvTranspose2d::new(x[1].clone(), None, ConvTranspose2dConfig { padding, output_padding, stride, dilation }).forward(&x[0])
        });
    }

    #[test]
    fn each_axis_has_its_own_window(
        seed: u64,
        (batch, groups, inputs, outputs) in (1..3usize, 1..3usize, 1..3usize, 1..3usize),
        (size, dilation) in ([1..3usize, 1..4usize, 1..4usize], (1..3usize, 1..3usize, 1..3usize)),
        (stride, padding) in ((1..3usize, 1..3usize, 1..4usize), (0..2usize, 0..3usize, 0..2usize)),
    ) {
        let (all_in, all_out) = (groups * inputs, groups * outputs);
        let volume = [batch, all_in, 3, 5, 6];
        let image = [batch, all_in, 5, 6];
        let filters = |outer: usize, inner: usize, axes: usize| [&[outer, inner], &size[3 - axes..]].concat();
        let flat = |(_, down, across): (usize, usize, usize)| (down, across);
        let config = ConvConfig::new().stride(stride).padding(padding).dilation(dilation);
        check_kernel(seed, &[&volume, &filters(all_out, inputs, 3), &[all_out]], |x| {
            ops::conv3d(&x[0], &x[1], Some(&x[2]), config.groups(groups))
        });
        check_kernel(seed, &[&volume, &filters(all_in, 1, 3)], |x| ops::conv3d(&x[0], &x[1], None, config.groups(all_in)));
        check_kernel(seed, &[&image, &filters(all_out, inputs, 2)], |x| {
            let config = ConvConfig::new().stride(flat(stride)).padding(flat(padding)).dilation(flat(dilation));
            ops::conv2d(&x[0], &x[1], None, config.groups(groups))
        });
        let extra = (stride.0 - 1, 0, seed as usize % stride.2);
        check_kernel(seed, &[&volume, &filters(all_in, outputs, 3), &[all_out]], |x| {
            let config = ConvTransposeConfig::new().stride(stride).padding(padding).dilation(dilation);
            ops::conv_transpose3d(&x[0], &x[1], Some(&x[2]), config.output_padding(extra).groups(groups))
        });
        check_kernel(seed, &[&image, &filters(all_in, outputs, 2)], |x| {
            let config = ConvTransposeConfig::new().stride(flat(stride)).padding(flat(padding)).dilation(flat(dilation));
            ops::conv_transpose2d(&x[0], &x[1], None, config.output_padding(flat(extra)).groups(groups))
        });
        check_mixed(seed, &[&[batch, 16, 3, 5, 6], &filters(outputs, 16, 3)], |x| ops::conv3d(&x[0], &x[1], None, config));
    }

    /// They have several vectors of channels, and several blocks of pixels along either axis.
    #[test]
    fn large_depthwise_convolutions(
        seed: u64,
        (channels, height, width) in prop::sample::select(vec![(83, 5, 4), (2, 40, 19), (3, 3, 530)]),
        (padding, stride) in (0..3usize, 1..3usize),
    ) {
        let config = Conv2dConfig { padding, stride, groups: channels, ..Default::default() };
        check_mixed(seed, &[&[2, channels, height, width], &[channels, 1, 3, 2], &[channels]], |x| {
            let conv = || Conv2d::new(x[1].clone(), Some(x[2].clone()), config).forward(&x[0]);
            if x[0].dtype() == DType::F64 { crate::context::composed(conv) } else { conv() }
        });
    }

    #[test]
    fn convolutions_in_mixed_precision(
        seed: u64,
        (batch, groups, outputs) in (1..4usize, 1..3usize, 1..40usize),
        inputs in prop::sample::select(vec![3, 16, 32, 48]),
        (rows, cols, height, width) in (1..4usize, 1..4usize, 5..9usize, 5..9usize),
        (padding, stride, dilation) in (0..3usize, 1..3usize, 1..3usize),
    ) {
        let image: &[usize] = &[batch, groups * inputs, height, width];
        check_mixed(seed, &[image, &[groups * outputs, inputs, rows, cols], &[groups * outputs]], |x| {
            let config = Conv2dConfig { padding, stride, dilation, groups, ..Default::default() };
            Conv2d::new(x[1].clone(), Some(x[2].clone()), config).forward(&x[0])
        });
        check_mixed(seed, &[image, &[groups * inputs, 16, rows, cols]], |x| {
            let config = ConvTranspose2dConfig { padding, output_padding: 0, stride, dilation };
            ConvTranspose2d::new(x[1].clone(), None, config).forward(&x[0])
        });
    }
}
