//! Attention, and the layers that are built on it.

use super::*;

#[test]
fn attention() {
    for_cases(|case| {
        for depth in [case.size(1..=32), case.choose(&[40, 64]), case.choose(&[72, 128, 130])] {
            let longest = if depth <= 64 { 140 } else { 70 };
            let [batch, kv_heads, group] =
                [(); 3].map(|()| case.size(1..=if depth <= 32 { 2 } else { 1 }));
            let [queries, keys] = [(); 2].map(|()| case.size(1..=longest));
            let value_depth = if case.flag() { depth } else { case.size(1..=depth) };
            let plain = ops::Attention::new().causal(case.flag()).dropout(case.choose(&[0., 0.2]));
            let padding = case.indices(&[batch, keys], 3);
            let bias = case.rng.randn((queries, keys), CPU).unwrap();
            let masks = [case.flag(), case.flag()];
            let shapes: &[&[usize]] = &[
                &[batch, kv_heads * group, queries, depth],
                &[batch, kv_heads, keys, depth],
                &[batch, kv_heads, keys, value_depth],
            ];
            case.check("attention", shapes, &|x| {
                let mut attention = plain.clone();
                if masks[0] {
                    attention = attention.key_padding(&beside(&padding, &x[0])?);
                }
                if masks[1] {
                    attention = attention.mask(&beside(&bias, &x[0])?);
                }
                attention.forward(&x[0], &x[1], &x[2])
            });
        }
        let shapes: &[&[usize]] = &[&[1, 2, 5, 8], &[1, 2, 5, 8], &[2, 5, 5]];
        case.check("capped attention with a learned bias", shapes, &|x| {
            ops::Attention::new().softcap(3.).mask(&x[2]).forward(&x[0], &x[1], &x[1])
        });
    });
}

#[test]
fn attention_to_packed_samples_where_their_heads_lie() {
    for_cases(|case| {
        let [batch, kv_heads, group] = [(); 3].map(|()| case.size(1..=2));
        let (keys, depth) = (case.choose(&[5, 90, 300]), case.choose(&[3, 16]));
        let mut starts = vec![vec![0; keys]; batch];
        for (row, token) in (0..batch).flat_map(|row| (1..keys).map(move |token| (row, token))) {
            starts[row][token] =
                if case.size(0..=70) == 0 { token } else { starts[row][token - 1] };
        }
        let plain = ops::Attention::new().causal(case.flag()).window(case.choose(&[4, 70, 1000]));
        let plain = plain.dropout(case.choose(&[0., 0.2]));
        let packed = |x: &Tensor| {
            candle::Result::Ok(plain.clone().starts(&ops::Starts::new(&starts, x.device())?))
        };
        let (heads, queries) = (kv_heads * group, case.size(1..=keys));
        let shapes: &[&[usize]] = &[
            &[batch, queries, heads, depth],
            &[batch, keys, kv_heads * depth],
            &[batch, keys, kv_heads * 8],
        ];
        case.check("merged heads", shapes, &|x| {
            packed(&x[0])?.forward_merged(&x[0], &x[1], &x[2], heads)
        });
        let qkv: &[&[usize]] = &[&[batch, keys, 3 * kv_heads * depth]];
        case.check("one projection", qkv, &|x| packed(&x[0])?.forward_qkv(&x[0], kv_heads));
        case.check("a window", qkv, &|x| plain.forward_qkv(&x[0], kv_heads));
        case.check("a cap", &[&[batch, 4, 3 * kv_heads * depth]], &|x| {
            plain.clone().softcap(3.).forward_qkv(&x[0], kv_heads)
        });
    });
}

#[test]
fn multihead_attention_to_itself_and_to_other_tokens() {
    for_cases(|case| {
        let (queries, keys, is_self) = (case.size(1..=9), case.size(1..=9), case.flag());
        let shapes: [&[usize]; 6] =
            [&[2, queries, 8], &[2, keys, 8], &[24, 8], &[24], &[8, 8], &[8]];
        case.check("multihead attention", &shapes, &|x| {
            let names = ["in_proj_weight", "in_proj_bias", "out_proj.weight", "out_proj.bias"];
            let scaled = x[2..].iter().map(|weight| (weight * 0.25).unwrap());
            let vb = VarBuilder::from_tensors(
                names.map(String::from).into_iter().zip(scaled).collect(),
                x[0].dtype(),
                x[0].device(),
            );
            let (layer, masks) = (nn::multihead_attention(8, 2, 0.1, vb)?, ops::Attention::new());
            let query = layer.forward(&x[0], &x[1], &x[1], &masks, true)?;
            if is_self { layer.forward(&query, &query, &query, &masks, true) } else { Ok(query) }
        });
    });
}

#[test]
fn a_transformer_encoder_layer() {
    for_cases(|case| {
        let (tokens, norm_first) = (case.size(1..=9), case.flag());
        let config =
            nn::TransformerConfig::new(8, 2).dim_feedforward(12).activation(Activation::Gelu);
        let config = config.norm_first(norm_first);
        let store = nn::ParamStore::new(0);
        store.build(|vb| nn::transformer_encoder_layer(config, vb)).unwrap();
        case.check("encoder layer", &[&[2, tokens, 8]], &|x| {
            let named =
                store.named_tensors().into_iter().map(|(name, weight)| (name, weight.detach()));
            let vb = VarBuilder::from_tensors(named.collect(), x[0].dtype(), x[0].device());
            nn::transformer_encoder_layer(config, vb)?.forward_t(&x[0], true)
        });
    });
}
