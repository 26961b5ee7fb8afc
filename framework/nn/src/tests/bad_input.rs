//! Wrong shapes and dtypes are errors, never panics.

use candle_core::{DType, Device, Module, ModuleT, Result, Tensor};
use proptest::prelude::*;

use super::{cases, on_both_paths, ones};
use crate::*;

#[test]
fn errors_name_the_layer_and_both_shapes() {
    let x = ones(&[2, 3, 4, 4]);
    let v = |len| ones(&[len]);
    let labels = |labels: &[i64]| Tensor::new(labels, &Device::Cpu).unwrap();
    on_both_paths(|| {
        let failures = [
            (Linear::new(ones(&[5, 7]), None).forward(&x), ["linear", "[2, 3, 4, 4]", "[5, 7]"]),
            (Linear::new(ones(&[5, 4]), Some(v(6))).forward(&x), ["linear", "[2, 3, 4, 4]", "[6]"]),
            (
                Linear::new(ones(&[5, 4]), None).forward(&x.to_dtype(DType::F64).unwrap()),
                ["linear", "F64", "[5, 4] is F32"],
            ),
            (
                Conv2d::new(ones(&[5, 2, 3, 3]), None, Default::default()).forward(&x),
                ["conv2d", "[2, 3, 4, 4]", "[5, 2, 3, 3]"],
            ),
            (
                Conv2d::new(ones(&[5, 3, 1, 1]), None, Default::default())
                    .forward(&x.to_dtype(DType::U8).unwrap()),
                ["conv2d", "U8", "float"],
            ),
            (
                Conv1d::new(ones(&[5, 3, 3]), None, Default::default()).forward(&x),
                ["conv1d", "[2, 3, 4, 4]", "[5, 3, 3]"],
            ),
            (
                ConvTranspose2d::new(ones(&[5, 3, 3, 3]), None, Default::default()).forward(&x),
                ["conv_transpose2d", "[2, 3, 4, 4]", "[5, 3, 3, 3]"],
            ),
            (
                BatchNorm::new_no_bias(5, v(5), v(5), 1e-5).unwrap().forward_train(&x),
                ["batch_norm", "[2, 3, 4, 4]", "[5]"],
            ),
            (
                GroupNorm::new(v(6), v(6), 6, 2, 1e-5).unwrap().forward(&x),
                ["group_norm", "[2, 3, 4, 4]", "[6]"],
            ),
            (ops::layer_norm(&x, &v(5), &v(5), 1e-5), ["layer_norm", "[2, 3, 4, 4]", "[5]"]),
            (ops::max_pool2d(&x, 5), ["max_pool2d", "[2, 3, 4, 4]", "(5, 5)"]),
            (ops::max_pool3d(&x, 2), ["max_pool3d", "[2, 3, 4, 4]", "depth, height, width"]),
            (
                MaxPool2d::new(2).padding(1).dilation(5).forward(&x),
                ["max_pool2d", "[2, 3, 4, 4]", "dilation (5, 5)"],
            ),
            (
                ops::conv3d(&x, &ones(&[5, 3, 1, 1, 1]), None, ConvConfig::new()),
                ["conv3d", "[2, 3, 4, 4]", "5 dimensions"],
            ),
            (
                ops::instance_norm(&ones(&[2, 3, 1]), None, 1e-5),
                ["instance_norm", "[2, 3, 1]", "two values"],
            ),
            (ops::weight_norm(&x, &v(2), 0), ["weight_norm", "[2, 1, 1, 1]", "got [2]"]),
            (ops::matmul(&x, &ones(&[5, 2])), ["matmul", "[2, 3, 4, 4]", "[5, 2]"]),
            (
                ops::Attention::new().forward(&x, &ones(&[2, 3, 4, 5]), &x),
                ["attention", "[2, 3, 4, 4]", "[2, 3, 4, 5]"],
            ),
            (
                rotary_emb::rope(&x, &ones(&[3, 2]), &ones(&[3, 2])),
                ["rope", "[2, 3, 4, 4]", "[3, 2]"],
            ),
            (
                Embedding::new(ones(&[5, 2]), 2).forward(&labels(&[1, 5])),
                ["embedding", "id 5", "[5, 2]"],
            ),
            (
                loss::cross_entropy(&ones(&[2, 5]), &labels(&[1, 2, 3])),
                ["cross_entropy", "[2, 5]", "[3]"],
            ),
            (
                loss::cross_entropy(&ones(&[2, 5]), &labels(&[1, 5])),
                ["cross_entropy", "label 5 of sample 1", "5 classes"],
            ),
            (loss::mse(&ones(&[2, 1]), &v(2)), ["mse", "[2, 1]", "[2]"]),
        ];
        for (result, parts) in failures {
            let message = result.expect_err(parts[0]).to_string();
            assert!(parts.iter().all(|part| message.contains(part)), "{message}");
        }
    });
}

fn every_layer(x: &Tensor, w: &Tensor, [a, b, c]: [usize; 3]) -> Vec<Result<Tensor>> {
    let padding = a;
    let stride = b;
    let dilation = c;
    let groups = b;
    let output_padding = a % 2;
    let channels = x.dims().get(1).copied().unwrap_or(1);
    let per_channel = ones(&[channels]);
    let ids = w.to_dtype(DType::U32).unwrap();
    vec![
        Linear::new(w.clone(), None).forward(x),
        Conv1d::new(
            w.clone(),
            None,
            Conv1dConfig { padding, stride, dilation, groups, ..Default::default() },
        )
        .forward(x),
        Conv2d::new(
            w.clone(),
            None,
            Conv2dConfig { padding, stride, dilation, groups, ..Default::default() },
        )
        .forward(x),
        ConvTranspose1d::new(
            w.clone(),
            None,
            ConvTranspose1dConfig { padding, output_padding, stride, dilation, groups },
        )
        .forward(x),
        ConvTranspose2d::new(
            w.clone(),
            None,
            ConvTranspose2dConfig { padding, output_padding, stride, dilation },
        )
        .forward(x),
        MaxPool2d::new(c).stride(b).padding(a).forward(x),
        AvgPool2d::new(c).stride(b).padding(a).forward(x),
        AdaptiveMaxPool2d::new((a, b)).forward(x),
        AdaptiveAvgPool2d::new((a, b)).forward(x),
        MaxPool2d::new(2).stride(b).padding(a).dilation((c, 1)).forward(x),
        MaxPool3d::new((c, 1, 2)).stride(b).padding((a, 0, 1)).dilation(b).forward(x),
        AvgPool3d::new((c, c, 1)).stride(b).padding((a, a, 0)).forward(x),
        AdaptiveMaxPool3d::new((a, b, c)).forward(x),
        AdaptiveAvgPool3d::new((a, b, c)).forward(x),
        ops::conv3d(
            x,
            w,
            None,
            ConvConfig::new().padding((a, 0, 1)).stride((b, c, 1)).dilation((c, 1, b)),
        ),
        ops::conv_transpose3d(
            x,
            w,
            None,
            ConvTransposeConfig::new().padding((a, 0, 0)).stride((b, 1, c)).dilation((c, b, 1)),
        ),
        ops::instance_norm(x, None, 1e-5),
        ops::weight_norm(x, w, a),
        ops::upsample_bilinear2d(x, a, b, true),
        BatchNorm::new_no_bias(channels, per_channel.clone(), per_channel.clone(), 1e-5)
            .and_then(|norm| seq_t().add(norm).add(MaxPool2d::new(c)).forward_t(x, a == 0)),
        BatchNorm::new_no_bias(channels, per_channel.clone(), per_channel.clone(), 1e-5)
            .and_then(|norm| norm.forward_t(x, a == 0)),
        GroupNorm::new(per_channel.clone(), per_channel, channels, b, 1e-5)
            .and_then(|norm| norm.forward(x)),
        ops::rms_norm(x, w, 1e-5),
        PReLU::new(w.clone(), false).forward(x),
        Embedding::new(x.clone(), c).forward(&ids),
        ops::matmul(x, w),
        ops::add(x, w),
        ops::Attention::new().causal(a == 0).forward(x, w, w),
        ops::Attention::new().mask(&w.detach()).forward(x, x, x),
        ops::split_heads::<2>(x, b).and_then(|[_, part]| ops::merge_heads(&part)),
        ops::merge_heads(x),
        rotary_emb::rope(x, &w.detach(), &w.detach()),
        ops::softmax(x, a),
        ops::mean(x, a),
        ops::transpose(x),
        ops::swiglu(x),
        ops::dropout(x, 0.5),
        loss::cross_entropy(x, &ids),
        loss::huber(x, w, 1.),
    ]
}

proptest! {
    #![proptest_config(cases(30_000))]

    /// The kernels check their bounds, so a read outside them would be a panic.
    #[test]
    fn no_shape_or_setting_causes_a_panic(
        x in prop::collection::vec(prop_oneof![1 => Just(0), 8 => 1..4usize], 0..6),
        w in prop::collection::vec(prop_oneof![1 => Just(0), 12 => 1..3usize], 0..6),
        settings in prop::array::uniform3(prop_oneof![2 => Just(0), 8 => Just(1), 4 => Just(2), 1 => Just(1 << 40), 1 => Just(usize::MAX)]),
    ) {
        let [x, w] = [x, w].map(|dims| candle_core::Var::ones(dims, DType::F32, &Device::Cpu).unwrap());
        for output in parallel::with_threads(1, || every_layer(&x, &w, settings)).into_iter().flatten() {
            prop_assert!(parallel::with_threads(1, || ops::sum_all(&output)?.backward()).is_ok() || output.elem_count() == 0);
        }
    }
}

#[test]
fn a_product_of_no_terms_is_zero_in_every_type() -> Result<()> {
    for dtype in [DType::F32, DType::BF16, DType::F16] {
        let product =
            ops::matmul(&ones(&[3, 0]).to_dtype(dtype)?, &ones(&[0, 4]).to_dtype(dtype)?)?;
        assert_eq!(product.to_dtype(DType::F32)?.to_vec2::<f32>()?, [[0.; 4]; 3]);
    }
    Ok(())
}

#[test]
fn a_part_of_an_empty_batch_has_an_empty_gradient() -> Result<()> {
    let x = autograd::requires_grad(&ones(&[0, 5, 48]))?;
    let [_, _, values] = ops::split_heads(&x, 4)?;
    for part in [values, x.narrow(2, 16, 16)?] {
        assert_eq!(autograd::grad(&part, [&x])?[0].dims(), x.dims());
    }
    Ok(())
}
