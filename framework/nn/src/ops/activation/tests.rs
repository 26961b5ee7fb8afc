use crate::tests::prelude::*;

proptest! {
    #![proptest_config(cases(48))]

    #[test]
    fn activations(seed: u64, rows in 1..5usize, half in 1..20usize, which in 0..ACTIVATIONS.len()) {
        let dims: &[usize] = &[rows, 2 * half];
        for activation in [ACTIVATIONS[which], ACTIVATIONS[(which + 6) % ACTIVATIONS.len()]] {
            check(seed, &[dims], |x| activation.forward(&(&x[0] * 3.)?));
        }
        check(seed, &[dims], |x| (ops::tanh(&x[0])? + ops::softplus(&x[0])?)? + ops::abs(&x[0])?);
        check_kernel(seed, &[dims], |x| ops::relu(&x[0]));
        check_kernel(seed, &[dims], |x| ops::gelu(&x[0]));
        check(seed, &[dims, &dims[1..]], |x| PReLU::new(x[1].clone(), false).forward(&x[0]));
    }
}
