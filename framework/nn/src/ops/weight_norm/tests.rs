use super::{SingularVectors, as_matrix};
use crate::tests::prelude::*;

proptest! {
    #![proptest_config(cases(48))]

    #[test]
    fn weight_norm(seed: u64, dims in [2..6usize, 2..20usize, 2..5usize], dim in 0..3usize) {
        let mut magnitude = [1; 3];
        magnitude[dim] = dims[dim];
        check_kernel(seed, &[&dims, &magnitude], |x| ops::weight_norm(&x[0], &x[1], dim));
    }

    #[test]
    fn spectral_norm(seed: u64, dims in [2..6usize, 2..20usize, 2..5usize], dim in 0..2usize) {
        check(seed, &[&dims], |x| {
            // The offset keeps the singular value along these vectors away from 0.
            let weight = (&x[0] + 3.)?;
            let matrix = as_matrix("test", &weight, dim)?;
            let row = |axis| Tensor::ones((1, matrix.dim(axis)?), matrix.dtype(), &Device::Cpu)? * 0.1;
            SingularVectors { left: row(0)?, right: row(1)? }.normalise(&weight, &matrix)
        });
    }
}
