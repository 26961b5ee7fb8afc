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
