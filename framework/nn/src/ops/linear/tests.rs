use crate::tests::prelude::*;

proptest! {
    #![proptest_config(cases(48))]

    #[test]
    fn linear_layers(seed: u64, batch in 1..4usize, rows in 1..9usize, inputs in 1..40usize, outputs in 1..70usize) {
        check_kernel(seed, &[&[batch, rows, inputs], &[outputs, inputs], &[outputs]], |x| Linear::new(x[1].clone(), Some(x[2].clone())).forward(&x[0]));
        check_kernel(seed, &[&[rows, inputs], &[inputs, outputs], &[outputs]], |x| Linear::transposed(x[1].clone(), Some(x[2].clone())).forward(&x[0]));
        check_mixed(seed, &[&[batch, rows, inputs], &[outputs, inputs], &[outputs]], |x| Linear::new(x[1].clone(), Some(x[2].clone())).forward(&x[0]));
        check_kernel(seed, &[&[inputs], &[outputs, inputs]], |x| Linear::new(x[1].clone(), None).forward(&x[0]));
    }
}
