use crate::tests::prelude::*;

proptest! {
    #![proptest_config(cases(24))]

    #[test]
    fn running_sums(seed: u64, dims in (1..4usize, 1..20usize, 1..20usize), dim in 0..3usize) {
        check_kernel(seed, &[&<[usize; 3]>::from(dims)], |x| ops::cumsum(&x[0], dim));
    }
}

#[test]
fn small_terms_and_the_counts_of_a_mask_are_not_lost() -> Result<()> {
    let terms = Tensor::new(&[16_777_216f32, 1., 1.], &Device::Cpu)?;
    assert_eq!(values(&ops::cumsum(&terms, 0)?)[2], 16_777_218.);
    let mask = Tensor::ones(300, DType::U8, &Device::Cpu)?;
    assert_eq!(values(&ops::cumsum(&mask, 0)?)[299], 300.);
    assert_eq!(ops::cumsum(&terms.narrow(0, 0, 0)?, 0)?.dims(), [0]);
    Ok(())
}
