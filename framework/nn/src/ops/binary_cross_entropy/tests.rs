use crate::tests::prelude::*;

proptest! {
    #![proptest_config(cases(48))]

    #[test]
    fn losses_of_each_element(seed: u64, samples in 2..9usize, classes in 1..40usize) {
        let dims: &[usize] = &[samples, classes];
        for loss in [loss::mse, loss::l1, loss::binary_cross_entropy_with_logit, |a: &Tensor, b: &Tensor| loss::huber(a, b, 0.8)] {
            check(seed, &[dims, dims], |x| loss(&x[0], &x[1]));
        }
    }
}
