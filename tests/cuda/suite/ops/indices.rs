//! Ops that take ids or labels.

use super::*;

#[test]
fn losses() {
    for_cases(|case| {
        let dims = [case.size(2..=9), case.choose(&[2, 10, 131, 1500])];
        let labels = case.indices(&dims[..1], dims[1]);
        let class_weights = (case.rng.rand(dims[1], CPU).unwrap() + 0.5).unwrap();
        let mut loss = CrossEntropy::new()
            .ignore_index(values(&labels)[0] as i64 + i64::from(dims[1] == 2) * 5)
            .label_smoothing(case.choose(&[0., 0.1]))
            .reduction(case.choose(&[Reduction::Mean, Reduction::Sum, Reduction::None]));
        if case.flag() {
            loss = loss.class_weights(&class_weights);
        }
        case.check("cross_entropy", &[&dims], &|x| loss.forward(&x[0], &beside(&labels, &x[0])?));
        case.check("nll", &[&dims], &|x| loss.nll(&x[0], &labels));
        case.check("mse", &[&dims, &dims], &|x| nn::loss::mse(&x[0], &x[1]));
        case.check("huber", &[&dims, &dims], &|x| nn::loss::huber(&x[0], &x[1], 0.8));
        case.check("binary", &[&dims, &dims], &|x| {
            nn::loss::binary_cross_entropy_with_logit(&x[0], &x[1])
        });
    });
}

#[test]
fn accuracy_counts_as_on_the_cpu() {
    for_cases(|case| {
        let dims = [case.size(1..=300), case.choose(&[2, 10, 1100])];
        let scores = (case.rng.randn(&dims, CPU).unwrap() * 2.).unwrap().round().unwrap();
        let labels = case.indices(&dims[..1], dims[1]);
        let k = case.size(1..=dims[1] / 2);
        let found = metrics::top_k_accuracy(&scores.to_device(&case.device).unwrap(), &labels, k);
        assert_eq!(found.unwrap(), metrics::top_k_accuracy(&scores, &labels, k).unwrap());
    });
}

#[test]
fn embeddings_and_rotations() {
    for_cases(|case| {
        let table = [case.size(1..=30), case.choose(&[1, 6, 64, 131])];
        let count = case.size(1..=50);
        let ids = case.indices(&[2, count], table[0]);
        case.check("embedding", &[&table], &|x| {
            nn::Embedding::new(x[0].clone(), table[1]).forward(&beside(&ids, &x[0])?)
        });
        case.check("embedding with padding and a tied head", &[&table], &|x| {
            let words = nn::Embedding::new(x[0].clone(), table[1]).padding_idx(Some(0));
            words.forward(&beside(&ids, &x[0])?)?.apply(&words.tied_head(None))
        });
        let dims = [2, case.size(1..=5), case.size(1..=5), 2 * case.choose(&[1, 5, 9, 16])];
        let angles_dims = [2, 6, dims[3] / 2];
        let first_axis = case.size(0..=1);
        let angles = case.rng.randn(&angles_dims[first_axis..], CPU).unwrap();
        let ropes = [rotary_emb::rope, rotary_emb::rope_i, rotary_emb::rope_thd];
        for rope in ropes {
            case.check("rope", &[&dims], &|x| {
                rope(&x[0], &beside(&angles.cos()?, &x[0])?, &beside(&angles.sin()?, &x[0])?)
            });
        }
    });
}

#[test]
fn an_output_layer_with_any_number_of_classes_and_its_loss() {
    for_cases(|case| {
        let (rows, width, classes) = (case.size(2..=20), case.choose(&[7, 16]), case.size(2..=40));
        let (labels, at_a_time) = (case.indices(&[rows], classes), case.choose(&[3, 99]));
        let is_transposed = case.flag();
        case.check(
            "linear_cross_entropy",
            &[&[rows, width], &[classes, width], &[classes]],
            &|x| {
                let (weight, bias) = ((&x[1] / 4.)?, Some(x[2].clone()));
                let head = match is_transposed {
                    true => nn::Linear::transposed(weight.t()?, bias),
                    false => nn::Linear::new(weight, bias),
                };
                nn::loss::linear_cross_entropy_by(
                    at_a_time,
                    &x[0],
                    &head,
                    &beside(&labels, &x[0])?,
                )?
                .to_dtype(x[0].dtype())
            },
        );
    });
}

#[test]
fn choosing_scattering_and_summing_over_paths() {
    use ops::Combine::*;
    for_cases(|case| {
        let dims @ [rows, len, cols] = [case.size(1..=3), case.size(4..=40), case.size(3..=9)];
        let (ids, mask) = (case.indices(&[len], 3), case.indices(&[len, 1], 2));
        let (combine, include_self) = (case.choose(&[Sum, Mean, Max, Min]), case.flag());
        case.check("cumsum", &[&dims], &|x| ops::cumsum(&x[0], 1));
        case.check("index_select", &[&dims], &|x| ops::index_select(&x[0], &ids, 2));
        case.check("topk", &[&dims], &|x| Ok(ops::topk(&x[0], 3, 1)?.values));
        case.check("masked_fill", &[&dims], &|x| ops::masked_fill(&x[0], &mask, 0.5));
        case.check("einsum", &[&dims, &[len, len]], &|x| {
            ops::einsum("bij,ii->jb", &[&x[0], &x[1]])
        });
        case.check("scatter_reduce", &[&[rows, 4, cols], &dims], &|x| {
            ops::scatter_reduce(&x[0], &ids, &x[1], 1, combine, include_self)
        });
        case.check("segment_softmax", &[&[len, cols]], &|x| ops::segment_softmax(&x[0], &ids, 3));
        case.check("kl_div", &[&dims, &dims], &|x| nn::loss::kl_div_with_log_target(&x[0], &x[1]));
        let mode = case.choose(&[nn::BagMode::Sum, nn::BagMode::Mean, nn::BagMode::Max]);
        let offsets = Tensor::new(&[0u32, 3, 3], CPU).unwrap();
        let shapes: [&[usize]; 2] = [&[3, cols], &[len]];
        case.check("embedding_bag", &shapes[..1 + usize::from(mode == nn::BagMode::Sum)], &|x| {
            let layer = nn::EmbeddingBag::new(x[0].clone(), mode).padding_idx(Some(1));
            layer.forward_bags(&ids, Some(&offsets), x.get(1))
        });
        let (labels, frames, lengths) =
            (case.indices(&[rows, 3], 2), case.indices(&[rows], len), case.indices(&[rows], 4));
        let ctc = nn::loss::Ctc::new().blank(2).zero_infinity(true);
        case.check("ctc", &[&dims], &|x| ctc.forward(&x[0], &labels, &frames, &lengths));
    });
}
