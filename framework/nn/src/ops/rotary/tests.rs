use crate::tests::prelude::*;

proptest! {
    #![proptest_config(cases(48))]

    #[test]
    fn rotations(seed: u64, batch in 1..4usize, heads in 1..4usize, tokens in 1..6usize, half in 1..11usize, per_sample: bool) {
        let table = |purpose, like: &Tensor| {
            let dims = &[batch, tokens + 1, half][usize::from(!per_sample)..];
            Rng::keyed(seed, purpose, [0, 0]).randn(dims, &Device::Cpu)?.to_dtype(like.dtype())
        };
        for rope in [rotary_emb::rope, rotary_emb::rope_i] {
            check(seed, &[&[batch, heads, tokens, 2 * half]], |x| rope(&x[0], &table("cos", &x[0])?, &table("sin", &x[0])?));
        }
        for dims in [&[batch, tokens, heads, 2 * half][..], &[batch, tokens, heads * 2 * half]] {
            check(seed, &[dims], |x| rotary_emb::rope_thd(&x[0], &table("cos", &x[0])?, &table("sin", &x[0])?));
        }
    }
}
