use crate::tests::prelude::*;

proptest! {
    #![proptest_config(cases(24))]

    #[test]
    fn both_forms_of_target(seed: u64, samples in 1..5usize, classes in 1..40usize) {
        let dims: &[usize] = &[samples, classes];
        check(seed, &[dims, dims], |x| loss::kl_div(&x[0], &ops::softmax(&x[1], 1)?));
        check(seed, &[dims, dims], |x| loss::kl_div_with_log_target(&x[0], &x[1]));
    }
}

#[test]
fn a_class_that_cannot_occur_adds_nothing() -> Result<()> {
    let logs = Tensor::new(&[[0.25f32.ln(), f32::NEG_INFINITY]], &Device::Cpu)?;
    let target = Tensor::new(&[[1f32, 0.]], &Device::Cpu)?;
    let both = || {
        Ok([loss::kl_div(&logs, &target)?, loss::kl_div_with_log_target(&logs, &target.log()?)?])
    };
    let all: Result<_> = context::composed(both);
    for loss in all?.into_iter().chain(both()?) {
        assert_close("divergence", &values(&loss), &[4f64.ln()], 1e-6);
    }
    Ok(())
}
