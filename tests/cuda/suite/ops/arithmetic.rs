//! Functions of elements, sums, products, and the gradients of `Tensor` methods.

use super::*;

#[test]
fn activations() {
    use Activation::*;
    for_cases(|case| {
        let dims = [case.size(1..=5), 2 * case.size(1..=150)];
        let all = [
            Gelu,
            NewGelu,
            Relu,
            Relu2,
            Relu6,
            Silu,
            Sigmoid,
            HardSigmoid,
            Swiglu,
            Mish,
            HardSwish,
            Elu(0.7),
            LeakyRelu(0.2),
        ];
        for activation in all {
            case.check(&format!("{activation:?}"), &[&dims], &|x| {
                activation.forward(&(&x[0] * 4.)?)
            });
        }
        for (name, function) in
            [("tanh", ops::tanh as fn(&_) -> _), ("softplus", ops::softplus), ("abs", ops::abs)]
        {
            case.check(name, &[&dims], &|x| function(&x[0].t()?));
        }
        for gate in [Silu, Gelu, Relu2] {
            case.check(&format!("gated {gate:?}"), &[&dims, &dims], &|x| gate.gated(&x[0], &x[1]));
        }
        case.check("selu", &[&dims], &|x| ops::selu(&x[0], 1.6, 1.05));
        case.check("dropout", &[&dims], &|x| ops::dropout(&x[0], 0.3));
    });
}

#[test]
fn sums_and_shapes() {
    for_cases(|case| {
        let dims = [case.size(1..=4), case.choose(&[1, 7, 33, 700]), case.size(1..=40)];
        let axis = case.size(0..=2);
        case.check("sum", &[&dims], &|x| ops::sum(&x[0], axis));
        case.check("mean", &[&dims], &|x| ops::mean(&x[0], axis));
        case.check("mean_all", &[&dims], &|x| ops::mean_all(&x[0]));
        case.check("max", &[&dims], &|x| ops::max(&x[0], axis));
        case.check("transpose", &[&dims], &|x| ops::transpose(&x[0]));
        case.check("add", &[&dims, &dims[axis..]], &|x| ops::add(&x[0], &x[1]));
        case.check("residual", &[&dims], &|x| ops::add(&x[0], &ops::tanh(&x[0])?));
        let heads = case.size(1..=3);
        let merged = [2, case.size(1..=9), 3 * heads * case.size(1..=9)];
        case.check("heads", &[&merged], &|x| {
            let [q, _, v] = ops::split_heads(&x[0], heads)?;
            ops::merge_heads(&ops::add(&q, &ops::tanh(&v)?)?)
        });
    });
}

#[test]
fn softmax_and_norms_over_rows() {
    for_cases(|case| {
        for cols in [case.size(3..=40), case.size(100..=1024), case.choose(&[1027, 8300])] {
            let dims = [case.size(1..=if cols < 50 { 300 } else { 5 }), cols];
            case.check("softmax", &[&dims], &|x| ops::softmax_last_dim(&x[0]));
            case.check("log_softmax", &[&dims], &|x| ops::log_softmax(&x[0], 1));
            case.check("rms_norm", &[&dims, &[cols]], &|x| ops::rms_norm(&x[0], &x[1], 1e-5));
            case.check("layer_norm", &[&dims, &[cols], &[cols]], &|x| {
                ops::add(&x[0], &ops::layer_norm(&x[0], &x[1], &x[2], 1e-5)?)
            });
        }
        // Blocks of many rows, of which the last is not full.
        let dims = [case.choose(&[1030, 2100]), case.size(3..=12)];
        case.check("layer_norm in bands", &[&dims, &dims[1..], &dims[1..]], &|x| {
            ops::layer_norm(&x[0], &x[1], &x[2], 1e-5)
        });
        let constant = case.rng.randn(&dims, CPU).unwrap().to_dtype(DType::BF16).unwrap();
        case.check("rms_norm of a constant", &[&dims[1..]], &|x| {
            ops::rms_norm(&beside(&constant, &x[0])?, &x[0], 1e-5)
        });
        case.check("softmax of channels", &[&[2, 5, 3]], &|x| ops::softmax(&x[0], 1));
    });
}

#[test]
fn products() {
    for_cases(|case| {
        let [batch, m, k, n] = [3, 20, 40, 20].map(|most| case.size(1..=most));
        case.check("linear", &[&[batch, m, k], &[n, k], &[n]], &|x| {
            nn::Linear::new(x[1].clone(), Some(x[2].clone())).forward(&x[0])
        });
        case.check("linear twice", &[&[m, k], &[k, k]], &|x| {
            let layer = nn::Linear::transposed(x[1].clone(), None);
            ops::add(&x[0], &layer.forward(&x[0])?)
        });
        case.check("linear and a residual", &[&[batch, m, k], &[k, k], &[k]], &|x| {
            let layer = nn::Linear::new(x[1].clone(), Some(x[2].clone()));
            nn::seq_t().add(layer).add(nn::Dropout::new(0.)).forward_residual(&x[0], &x[0], true)
        });
        case.check("linear and a sigmoid", &[&[batch, m, k], &[n, k], &[n]], &|x| {
            let layer = nn::Linear::new((&x[1] / 8.)?, Some(x[2].clone()));
            nn::seq().add(layer).add(Activation::Sigmoid).forward(&x[0])
        });
        case.check("linear and GELU", &[&[m, k], &[n, k], &[n]], &|x| {
            nn::seq()
                .add(nn::Linear::new(x[1].clone(), Some(x[2].clone())))
                .add(Activation::Gelu)
                .forward(&x[0])
        });
        case.check("linear and ReLU", &[&[m, k], &[n, k]], &|x| {
            nn::seq().add(nn::Linear::new(x[1].clone(), None)).add(Activation::Relu).forward(&x[0])
        });
        case.check("matmul", &[&[batch, k, m], &[batch, n, k]], &|x| {
            ops::matmul(&x[0].t()?, &x[1].t()?)
        });
        case.check("broadcast matmul", &[&[2, batch, m, k], &[batch, k, n]], &|x| {
            ops::matmul(&x[0], &x[1])
        });
        case.check("matmul by one", &[&[batch, k, m], &[n, k]], &|x| {
            ops::matmul(&x[0].t()?, &x[1].t()?)
        });
    });
}

#[test]
fn gradients_of_tensor_methods() {
    for_cases(|case| {
        case.types = &TYPES[..1];
        let dims = [case.size(2..=3), case.size(2..=5), 6, 6];
        let picked = case.indices(&[7], dims[0]);
        let methods: [(&str, Function); 9] = [
            ("narrow and cat", &|x| {
                Tensor::cat(&[x[0].narrow(2, 1, 3)?, x[0].narrow(2, 0, 2)?, x[0].sin()?], 2)
            }),
            ("index_select", &|x| x[0].index_select(&beside(&picked, &x[0])?, 0)),
            ("max with ties", &|x| (&x[0] - x[0].detach())?.max(D::Minus1)),
            ("ops::max with ties", &|x| ops::max(&(&x[0] - x[0].detach())?, 1)),
            ("matmul", &|x| x[0].matmul(&x[0].t()?)),
            ("broadcast", &|x| x[0].broadcast_mul(&x[0].mean_keepdim(1)?)),
            ("conv2d", &|x| {
                x[0].conv2d(&x[0].narrow(2, 0, 3)?.narrow(3, 0, 3)?.contiguous()?, 1, 2, 1, 1)
            }),
            ("max_pool2d", &|x| x[0].max_pool2d(2)),
            ("avg_pool2d", &|x| x[0].avg_pool2d(2)?.upsample_nearest2d(5, 7)),
        ];
        for (name, method) in methods {
            case.check(name, &[&dims], method);
        }
    });
}

#[test]
fn second_derivatives() {
    for_cases(|case| {
        case.types = &[(DType::F32, 1e-4)];
        let labels = case.indices(&[2], 3);
        case.check("gradient penalty", &[&[2, 2, 5, 5], &[4, 2, 3, 3], &[9], &[3, 9]], &|x| {
            let image = nn::Conv2d::new(x[1].clone(), None, Default::default()).forward(&x[0])?;
            let tokens =
                ops::rms_norm(&ops::flatten_from(&ops::dropout(&image, 0.1)?, 2)?, &x[2], 1e-5)?;
            let [heads] = ops::split_heads(&tokens, 3)?;
            let mixed = ops::merge_heads(&ops::Attention::new().forward(&heads, &heads, &heads)?)?;
            let head = nn::seq().add(nn::Linear::new(x[3].clone(), None)).add(Activation::Silu);
            let logits = head.forward(&ops::mean(&ops::add(&tokens, &ops::relu(&mixed)?)?, 1)?)?;
            let loss = nn::loss::cross_entropy(&logits, &labels)?;
            let [slope] = autograd::Grad::of(&loss).create_graph(true).wrt([&x[0]])?;
            Ok(slope)
        });
        case.check("penalty on pooled groups", &[&[2, 4, 4, 4], &[4], &[4]], &|x| {
            let normed =
                nn::GroupNorm::new(x[1].clone(), x[2].clone(), 4, 2, 1e-5)?.forward(&x[0])?;
            let pooled = ops::max_pool2d(&normed, 2)?;
            let [slope] = autograd::Grad::of(&pooled.sqr()?).create_graph(true).wrt([&x[0]])?;
            Ok(slope)
        });
    });
}

#[test]
fn empty_batches_give_zeros() {
    for_cases(|case| {
        case.check("linear", &[&[0, 3], &[2, 3], &[2]], &|x| {
            nn::Linear::new(x[1].clone(), Some(x[2].clone())).forward(&ops::gelu(&x[0])?)
        });
    });
}
