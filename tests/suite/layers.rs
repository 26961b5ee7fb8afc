//! Every layer's values and gradients against PyTorch's; see `fixtures/generate.py`.

use candle_lightning::candle::{Module, ModuleT, Result, Tensor, Var};
use candle_lightning::nn::loss::{CrossEntropy, Reduction};
use candle_lightning::nn::ops::{Attention, Combine};
use candle_lightning::nn::*;

use crate::support::{CPU, assert_close, fixture, values};

fn norm_of(x: &[Tensor]) -> Result<BatchNorm> {
    BatchNorm::new_with_momentum(
        x[1].elem_count(),
        x[1].zeros_like()?,
        x[1].ones_like()?,
        x[1].clone(),
        x[2].clone(),
        1e-5,
        0.3,
    )
}

const OF_ATTENTION: &str = "in_proj_bias in_proj_weight out_proj.bias out_proj.weight";
const OF_ENCODER: &str = "linear1.bias linear1.weight linear2.bias linear2.weight norm1.bias norm1.weight norm2.bias \
    norm2.weight self_attn.in_proj_bias self_attn.in_proj_weight self_attn.out_proj.bias self_attn.out_proj.weight";

fn named(names: &str, weights: &[Tensor]) -> VarBuilder<'static> {
    let named = names.split(' ').map(String::from).zip(weights.iter().cloned());
    VarBuilder::from_tensors(named.collect(), weights[0].dtype(), CPU)
}

fn forward(case: &str, x: &[Tensor]) -> Result<Tensor> {
    let (weight, bias) = (x.get(1).unwrap_or(&x[0]).clone(), x.get(2).cloned());
    let labels = Tensor::new(&[2i64, 0, -100, 4, 2], CPU)?;
    let attend = |options: Attention| options.forward(&x[0], &x[1], &x[2]);
    let padded =
        Attention::new().key_padding(&Tensor::new(&[[1u8, 1, 1, 1, 0], [1, 1, 0, 0, 0]], CPU)?);
    let is_padding = Tensor::new(&[[0u8, 0, 0, 0, 1], [0, 0, 1, 1, 1]], CPU)?;
    let torch_padded = Attention::new().key_padding_mask(&is_padding);
    let encoder = TransformerConfig::new(4, 2).dim_feedforward(6);
    let ids = Tensor::new(&[[3u32, 2], [0, 2], [3, 0], [1, 0], [3, 1]], CPU)?.t()?;
    let scatter =
        |combine| ops::scatter_reduce(&x[0], &ids, &x[1], 1, combine, case.ends_with("with self"));
    let ctc = |reduction| {
        let labels = Tensor::new(&[[2u32, 2, 1], [3, 0, 0], [1, 3, 0]], CPU)?;
        let (frames, lengths) =
            (Tensor::new(&[7u32, 4, 1], CPU)?, Tensor::new(&[3u32, 1, 2], CPU)?);
        let ctc = loss::Ctc::new().zero_infinity(true).reduction(reduction);
        ctc.forward(&ops::log_softmax(&x[0], 2)?, &labels, &frames, &lengths)
    };
    match case {
        "linear" => Linear::new(weight, bias).forward(&x[0]),
        "matmul" => ops::matmul(&x[0], &x[1]),
        "conv1d" => Conv1d::new(
            weight,
            bias,
            Conv1dConfig { stride: 2, padding: 2, dilation: 2, groups: 2, ..Default::default() },
        )
        .forward(&x[0]),
        "conv2d" => Conv2d::new(
            weight,
            bias,
            Conv2dConfig { stride: 2, padding: 1, groups: 2, ..Default::default() },
        )
        .forward(&x[0]),
        "depthwise" => Conv2d::new(
            weight,
            bias,
            Conv2dConfig { padding: 2, dilation: 2, groups: 3, ..Default::default() },
        )
        .forward(&x[0]),
        "conv_transpose1d" => {
            let config = ConvTranspose1dConfig {
                stride: 2,
                padding: 1,
                output_padding: 1,
                groups: 2,
                dilation: 1,
            };
            ConvTranspose1d::new(weight, bias, config).forward(&x[0])
        }
        "conv_transpose2d" => ConvTranspose2d::new(
            weight,
            bias,
            ConvTranspose2dConfig { dilation: 2, output_padding: 1, ..Default::default() },
        )
        .forward(&x[0]),
        "max_pool2d" => MaxPool2d::new(3).stride(2).padding(1).forward(&x[0]),
        "avg_pool2d" => AvgPool2d::new(3).stride(2).padding(1).forward(&x[0]),
        "avg_pool2d_inside" => {
            AvgPool2d::new((3, 2)).stride(2).padding(1).count_include_pad(false).forward(&x[0])
        }
        "adaptive_avg_pool2d" => AdaptiveAvgPool2d::new((3, 4)).forward(&x[0]),
        "adaptive_max_pool2d" => AdaptiveMaxPool2d::new((3, 4)).forward(&x[0]),
        "nearest1d" => ops::upsample_nearest1d(&x[0], 7),
        "nearest2d" => ops::upsample_nearest2d(&x[0], 10, 4),
        "bilinear" | "bilinear_corners" => {
            ops::upsample_bilinear2d(&x[0], 10, 4, case != "bilinear")
        }
        "batch_norm" | "batch_norm_rows" => {
            let norm = norm_of(x)?;
            norm.forward_t(&x[0], true)? + (norm.forward_t(&x[0], false)? * 2.)?
        }
        "fused_batch_norm" => seq_t()
            .add(norm_of(x)?)
            .add(Activation::Relu)
            .add(MaxPool2d::new(3).stride(2).padding(1))
            .forward_t(&x[0], true),
        "layer_norm" => LayerNorm::new(weight, x[2].clone(), 1e-5).forward(&x[0]),
        "rms_norm" => RmsNorm::new(weight, 1e-5).forward(&x[0]),
        "group_norm" => GroupNorm::new(weight, x[2].clone(), 6, 2, 1e-5)?.forward(&x[0]),
        "embedding" => {
            Embedding::new(weight, 3).forward(&Tensor::new(&[[3u32, 0, 3], [1, 3, 4]], CPU)?)
        }
        "prelu" => PReLU::new(weight, false).forward(&x[0]),
        "softmax" => ops::softmax(&x[0], 1),
        "log_softmax" => ops::log_softmax(&x[0], 1),
        "attention" | "attention_grouped" => attend(Attention::new()),
        "attention_causal" => ops::sdpa(&x[0], &x[1], &x[2], None, true, 0.3, 1.),
        "attention_padded" => attend(padded),
        "multihead" => multihead_attention(4, 2, 0.5, named(OF_ATTENTION, &x[3..]))?.forward(
            &x[0],
            &x[1],
            &x[2],
            &torch_padded,
            false,
        ),
        "encoder" => transformer_encoder_layer(encoder, named(OF_ENCODER, &x[1..]))?.forward(
            &x[0],
            &torch_padded,
            false,
        ),
        "encoder, norm first" => {
            let config = encoder.activation(Activation::Gelu).norm_first(true);
            transformer_encoder_layer(config, named(OF_ENCODER, &x[1..]))?.forward(
                &x[0],
                &Attention::new().causal(true),
                false,
            )
        }
        "attention_biased" => attend(Attention::new().mask(&x[3])),
        "rope" => rotary_emb::rope(&x[0], &x[1], &x[2]),
        "rope_i" => rotary_emb::rope_i(&x[0], &x[1], &x[2]),
        "rope_thd" => rotary_emb::rope_thd(&x[0], &x[1], &x[2]),
        "cross_entropy" => loss::cross_entropy(&x[0], &labels),
        "cross_entropy_options" => CrossEntropy::new()
            .class_weights(&Tensor::new(&[0.5f32, 1., 2., 1.5, 0.25], CPU)?)
            .label_smoothing(0.2)
            .forward(&x[0], &labels),
        "cross_entropy_each" => CrossEntropy::new()
            .ignore_index(2)
            .reduction(Reduction::None)
            .forward(&x[0], &labels.maximum(0i64)?),
        "nll" => loss::nll(&x[0], &labels),
        "bce" => loss::binary_cross_entropy_with_logit(&(&x[0] * 8.)?, &ops::sigmoid(&x[1])?),
        "mse" => loss::mse(&x[0], &x[1]),
        "l1" => loss::l1(&x[0], &x[1]),
        "huber" => loss::huber(&x[0], &x[1], 0.7),
        "leaky_relu" => ops::leaky_relu(&x[0], 0.2),
        "elu" => ops::elu(&x[0], 1.5),
        "selu" => ops::selu(&x[0], 1.673_263_2, 1.050_701),
        "gelu_erf" => Activation::Gelu.forward(&x[0]),
        "gelu" => Activation::NewGelu.forward(&x[0]),
        "tanh" => ops::tanh(&x[0]),
        "softplus" => ops::softplus(&x[0]),
        "abs" => ops::abs(&x[0]),
        "cumsum" => ops::cumsum(&x[0], 1),
        "log_sum_exp" => ops::log_sum_exp(&(&x[0] * 50.)?, 1),
        "topk" => Ok(ops::topk(&x[0], 3, 1)?.values),
        "masked_fill" => ops::masked_fill(&x[0], &ids.eq(3u32)?, -2.5),
        "index_reduce" => ops::scatter_reduce(&x[0], &ids.get(0)?, &x[1], 1, Combine::Max, true),
        "segment_softmax" => ops::segment_softmax(&x[0], &ids.get(0)?, 4),
        "kl_div" => loss::kl_div(&x[0], &ops::softmax(&x[1], 1)?),
        "kl_div_log" => loss::kl_div_with_log_target(&x[0], &x[1]),
        "ctc mean" => ctc(Reduction::Mean),
        "ctc sum" => ctc(Reduction::Sum),
        "ctc none" => ctc(Reduction::None),
        _ if case.starts_with("scatter sum") => scatter(Combine::Sum),
        _ if case.starts_with("scatter mean") => scatter(Combine::Mean),
        _ if case.starts_with("scatter amax") => scatter(Combine::Max),
        _ if case.starts_with("scatter amin") => scatter(Combine::Min),
        _ if let Some(equation) = case.strip_prefix("einsum") => {
            ops::einsum(equation, &Vec::from_iter(x))
        }
        name => serde_json::from_value::<Activation>(name.replace('_', "").into())
            .expect(name)
            .forward(&x[0]),
    }
}

fn assert_all_match() {
    let all = fixture("layers");
    let cases: Vec<_> = all.keys().filter_map(|name| name.strip_suffix("/output")).collect();
    assert_eq!(cases.len(), 90);
    for case in cases {
        let get = |part: String| all.get(&format!("{case}/{part}"));
        let inputs: Vec<_> = (0..)
            .map_while(|i| get(format!("input{i}")))
            .map(|input| Var::from_tensor(input).unwrap().into_inner())
            .collect();
        let (output, expected) =
            (forward(case, &inputs).expect(case), get("output".into()).unwrap());
        assert_eq!(output.dims(), expected.dims(), "{case}");
        assert_close(case, &values(&output), &values(expected), 1e-5);
        let gradients = (output * get("weights".into()).unwrap())
            .unwrap()
            .sum_all()
            .unwrap()
            .backward()
            .unwrap();
        for (i, input) in inputs.iter().enumerate() {
            let expected = values(get(format!("gradient{i}")).unwrap());
            assert_close(
                &format!("{case}, gradient {i}"),
                &values(gradients.get(input).unwrap()),
                &expected,
                1e-5,
            );
        }
    }
}

#[test]
fn tuned() {
    assert_all_match();
    context::portable(assert_all_match);
}

#[test]
fn composed() {
    context::composed(assert_all_match);
}
