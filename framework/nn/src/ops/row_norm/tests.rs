use crate::tests::prelude::*;

proptest! {
    #![proptest_config(cases(48))]

    #[test]
    fn norms(seed: u64, batch in 2..5usize, side in 3..7usize, width in 4..24usize) {
        let tokens: &[usize] = &[batch, side, width];
        check_kernel(seed, &[tokens, &tokens[2..], &tokens[2..]], |x| ops::layer_norm(&x[0], &x[1], &x[2], 1e-5));
        check_kernel(seed, &[tokens, &tokens[2..]], |x| ops::rms_norm(&x[0], &x[1], 1e-5));
    }
}
