use crate::tests::prelude::*;

proptest! {
    #![proptest_config(cases(48))]

    #[test]
    fn lookups(seed: u64, batch in 1..4usize, tokens in 1..6usize, width in 1..11usize) {
        let ids = (Rng::new(seed).rand((batch, 7), &Device::Cpu)? * tokens as f64)?.to_dtype(DType::I64)?.t()?;
        check_kernel(seed, &[&[tokens, width]], |x| Embedding::new(x[0].clone(), width).forward(&ids));
        check(seed, &[&[2, tokens, width]], |x| ops::index_select(&x[0], &ids.flatten_all()?, 1));
    }
}
