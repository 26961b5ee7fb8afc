use crate::tests::prelude::*;

proptest! {
    #![proptest_config(cases(48))]

    #[test]
    fn attention(
        seed: u64,
        (batch, kv_heads, group, depth) in (1..3usize, 1..3usize, 1..3usize, 1..10usize),
        queries in prop_oneof![4 => 1..20usize, 1 => 97..110usize],
        keys in prop_oneof![4 => 1..20usize, 1 => 97..110usize],
        (causal, padded, masked, drops) in any::<(bool, bool, bool, bool)>(),
    ) {
        let coin = |dims: &[usize]| Rng::new(seed).rand(dims, &Device::Cpu).unwrap().lt(0.7).unwrap();
        let mut options = ops::Attention::new().causal(causal).dropout(if drops { 0.3 } else { 0. });
        options = if padded { options.key_padding(&coin(&[batch, keys])) } else { options };
        options = if masked { options.mask(&coin(&[kv_heads * group, queries, keys])) } else { options };
        let shapes: [&[usize]; 3] = [&[batch, kv_heads * group, queries, depth], &[batch, kv_heads, keys, depth], &[batch, kv_heads, keys, depth + 1]];
        check_kernel(seed, &shapes, |x| options.forward(&x[0], &x[1], &x[2]));
        check(seed, &[&[batch, keys % 20 + 1, 3 * kv_heads * depth], &[keys % 20 + 1]], |x| {
            let [q, k, v] = ops::split_heads(&x[0], kv_heads)?;
            ops::merge_heads(&ops::sdpa(&q, &k, &v, Some(&x[1]), causal, 0.5, 2.)?)
        });
    }
}

/// The mask says by arithmetic what the starts and the window mean.
#[test]
fn starts_and_a_window_hide_what_their_mask_does() -> Result<()> {
    let rows = [vec![130, 1, 99], vec![7, 223]];
    let starts = rows.map(|lengths| {
        let ends =
            lengths.into_iter().scan(0, |end, len| Some((std::mem::replace(end, *end + len), len)));
        Vec::from_iter(ends.flat_map(|(start, len)| vec![start; len]))
    });
    let mut rng = Rng::new(0);
    let mut draw =
        |tokens, width| autograd::requires_grad(&rng.randn((2, tokens, width), &Device::Cpu)?);
    for (queries, causal, window, is_packed) in [
        (230, true, 999, true),
        (230, false, 40, true),
        (3, true, 110, true),
        (200, true, 17, false),
    ] {
        let [q, k, v] = [draw(queries, 4 * 9)?, draw(230, 2 * 9)?, draw(230, 2 * 5)?];
        let is_seen = |at: usize| {
            let (row, place, key) =
                (at / (queries * 230), at / 230 % queries + 230 - queries, at % 230);
            let is_together = !is_packed || starts[row][place] == starts[row][key];
            u8::from(is_together && place.abs_diff(key) < window && (key <= place || !causal))
        };
        let mask = Tensor::from_iter((0..2 * queries * 230).map(is_seen), &Device::Cpu)?;
        let run = |attention: &ops::Attention| {
            let y = context::with_rng(Rng::new(1), || {
                attention.clone().dropout(0.2).forward_merged(&q, &k, &v, 4)
            })?;
            let [dq, dk, dv] = autograd::Grad::of(&y.sqr()?).wrt([&q, &k, &v])?;
            Ok::<_, candle_core::Error>([y, dq, dk, dv].map(|x| values(&x)).concat())
        };
        let expected = run(&ops::Attention::new().mask(&mask.reshape((2, 1, queries, 230))?))?;
        let mut attention = ops::Attention::new().causal(causal).window(window);
        if is_packed {
            attention = attention.starts(&ops::Starts::new(&starts, &Device::Cpu)?);
        }
        assert_close("the kernel", &run(&attention)?, &expected, 1e-5);
        assert_close("the composed form", &context::composed(|| run(&attention))?, &expected, 1e-5);
    }
    for falling_or_ahead in [vec![0, 1, 0], vec![0, 2, 2]] {
        assert!(ops::Starts::new(&[falling_or_ahead], &Device::Cpu).is_err());
    }
    Ok(())
}

#[test]
fn heads_that_share_packed_keys_match_the_composed_form_in_both_precisions() -> Result<()> {
    let mut rng = Rng::new(0);
    let mut draw = |heads, tokens, depth| {
        autograd::requires_grad(&rng.randn((2, heads, tokens, depth), &Device::Cpu)?)
    };
    let [q, k, v] = [draw(6, 101, 17)?, draw(2, 131, 17)?, draw(2, 131, 24)?];
    let run = || {
        let y = ops::Attention::new().causal(true).forward(&q, &k, &v)?;
        let [dq, dk, dv] = autograd::Grad::of(&y.sqr()?).wrt([&q, &k, &v])?;
        Ok::<_, candle_core::Error>([y, dq, dk, dv].map(|x| values(&x)))
    };
    let expected = context::composed(run)?;
    for isa in crate::runtime::Isa::available() {
        // bf16 has 8 bits.
        for (is_mixed, tolerance) in [(false, 1e-5), (true, 2e-2)] {
            let found = crate::runtime::context::with_isa(isa, || in_bf16(is_mixed, run))?;
            for (found, expected) in found.iter().zip(&expected) {
                assert_close(&format!("{isa:?}"), found, expected, tolerance);
            }
        }
    }
    Ok(())
}
