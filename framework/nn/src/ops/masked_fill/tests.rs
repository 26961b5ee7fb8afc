use crate::tests::prelude::*;

proptest! {
    #![proptest_config(cases(32))]

    #[test]
    fn masks_that_broadcast(seed: u64, dims in (1..4usize, 1..5usize, 1..40usize), is_shared: [bool; 3], left_out in 0..3usize) {
        let dims = <[usize; 3]>::from(dims);
        let of_mask = (left_out..3).rev().map(|axis| if is_shared[axis] { 1 } else { dims[axis] });
        let mask = Rng::new(seed).randn(Vec::from_iter(of_mask), &Device::Cpu)?.gt(0.)?;
        let mask = mask.permute(Vec::from_iter((0..mask.rank()).rev()))?;
        check_kernel(seed, &[&dims], |x| ops::masked_fill(&x[0], &mask, 1.5));
    }
}

#[test]
fn it_takes_integers_and_scalars_and_refuses_a_mask_of_floats() -> Result<()> {
    let (ids, mask) =
        (Tensor::new(&[4i64, 5], &Device::Cpu)?, Tensor::new(&[0u32, 256], &Device::Cpu)?);
    assert_eq!(ops::masked_fill(&ids, &mask, -100.)?.to_vec1::<i64>()?, [4, -100]);
    let nan = Tensor::new(f32::NAN, &Device::Cpu)?;
    assert_eq!(values(&ops::masked_fill(&nan, &nan.ne(&nan)?, 2.)?), [2.]);
    assert!(ops::masked_fill(&ids, &nan, 0.).unwrap_err().to_string().contains("mask of integers"));
    Ok(())
}
