//! Convolutions, pooling and norms over the channels of pictures.

use super::*;

#[test]
fn convolutions() {
    for_cases(|case| {
        let [groups, inputs, outputs, size, stride] =
            [2, 9, 5, 3, 2].map(|most| case.size(1..=most));
        let dilation = case.size(1..=2);
        let padding = case.size(0..=size - 1);
        let image = [case.size(1..=3), groups * inputs, case.size(5..=9), case.size(5..=9)];
        let weight = [groups * outputs, inputs, size, size];
        case.check("conv2d", &[&image, &weight, &weight[..1]], &|x| {
            let config =
                nn::Conv2dConfig { padding, stride, dilation, groups, ..Default::default() };
            nn::Conv2d::new(x[1].clone(), Some(x[2].clone()), config).forward(&x[0])
        });
        case.check("pointwise conv2d", &[&image, &[outputs, image[1], 1, 1]], &|x| {
            nn::Conv2d::new(x[1].clone(), None, Default::default()).forward(&x[0])
        });
        case.check("conv1d", &[&image[..3], &weight[..3]], &|x| {
            let config =
                nn::Conv1dConfig { padding, stride, dilation, groups, ..Default::default() };
            nn::Conv1d::new(x[1].clone(), None, config).forward(&x[0])
        });
        let output_padding = stride - 1;
        case.check(
            "conv_transpose2d",
            &[&image, &[image[1], outputs, size, size], &[outputs]],
            &|x| {
                let config =
                    nn::ConvTranspose2dConfig { padding, output_padding, stride, dilation };
                nn::ConvTranspose2d::new(x[1].clone(), Some(x[2].clone()), config).forward(&x[0])
            },
        );
        case.check("conv_transpose1d", &[&image[..3], &[image[1], outputs, size]], &|x| {
            let config =
                nn::ConvTranspose1dConfig { padding, output_padding, stride, dilation, groups };
            nn::ConvTranspose1d::new(x[1].clone(), None, config).forward(&x[0])
        });
    });
}

#[test]
fn pooling() {
    for_cases(|case| {
        let image = [case.size(1..=3), case.size(1..=10), case.size(4..=11), case.size(4..=11)];
        let size = case.size(2..=3);
        let stride = case.size(1..=4);
        let padding = case.size(0..=1);
        let output = (case.size(1..=13), case.size(1..=13));
        let align_corners = case.flag();
        let layers: [(&str, &dyn Module); 6] = [
            ("max", &nn::MaxPool2d::new(size).stride(stride).padding(padding)),
            ("adaptive max", &nn::AdaptiveMaxPool2d::new(output)),
            ("average", &nn::AvgPool2d::new(size).stride(stride).padding(padding)),
            ("adaptive average", &nn::AdaptiveAvgPool2d::new(output)),
            ("nearest", &nn::Upsample2d::to_size(output, Interpolation::Nearest)),
            (
                "bilinear",
                &nn::Upsample2d::to_size(output, Interpolation::Bilinear { align_corners }),
            ),
        ];
        for (name, layer) in layers {
            case.check(name, &[&image], &|x| layer.forward(&x[0]));
        }
        // Most windows then have several equal winners.
        case.check("ties", &[&image], &|x| ops::max_pool2d(&(&x[0] - x[0].detach())?, 2));
    });
}

#[test]
fn norms_over_channels() {
    fn batch_norm(x: &[Tensor]) -> candle::Result<nn::BatchNorm> {
        let ones = x[1].ones_like()?;
        nn::BatchNorm::new(
            x[1].dim(0)?,
            (&ones * 0.5)?,
            (ones * 2.)?,
            x[1].clone(),
            x[2].clone(),
            1e-5,
        )
    }
    for_cases(|case| {
        let groups = case.size(1..=3);
        let channels = groups * case.choose(&[1, 4, 7, 50]);
        let side = if channels < 10 { 30 } else { 6 };
        let image = [case.size(2..=4), channels, case.size(4..=side), case.size(4..=side)];
        let shapes: &[&[usize]] = &[&image, &[channels], &[channels]];
        for train in [true, false] {
            case.check("batch_norm", shapes, &|x| batch_norm(x)?.forward_t(&x[0], train));
        }
        case.check("running statistics", shapes, &|x| {
            let norm = batch_norm(x)?;
            norm.forward_t(&x[0], true)?;
            norm.forward_t(&x[0], false)
        });
        case.check("group_norm", shapes, &|x| {
            nn::GroupNorm::new(x[1].clone(), x[2].clone(), channels, groups, 1e-5)?.forward(&x[0])
        });
        let with_relu = |x: &[Tensor]| {
            Ok::<_, candle::Error>(nn::seq_t().add(batch_norm(x)?).add(Activation::Relu))
        };
        case.check("batch_norm and ReLU", shapes, &|x| with_relu(x)?.forward_t(&x[0], true));
        // In 16 bits the normalised values tie where the exact ones do not, as they do in PyTorch.
        case.types = &TYPES[..1];
        case.check("batch_norm, ReLU and pooling", shapes, &|x| {
            with_relu(x)?.add(nn::MaxPool2d::new(3).stride(2)).forward_t(&x[0], true)
        });
    });
}

/// The patches of each of the two pictures take 69 MB, which is more than half of what is unfolded at a time.
#[test]
fn a_convolution_in_several_slices() {
    let gpu = gpu();
    Case::in_f32(&gpu.device).check("conv2d", &[&[2, 4, 153, 153], &[2, 4, 15, 15]], &|x| {
        nn::Conv2d::new(x[1].clone(), None, Default::default()).forward(&x[0])
    });
}
