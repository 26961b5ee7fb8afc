use crate::tests::prelude::*;

proptest! {
    #![proptest_config(cases(48))]

    #[test]
    fn losses(seed: u64, samples in 2..9usize, classes in 1..40usize, smoothing in prop_oneof![Just(0.), 0.0..1.0], weighted: bool, reduction in 0..3usize) {
        let mut rng = Rng::new(seed);
        let labels: Vec<_> = (0..samples).map(|sample| if sample == 1 { -100 } else { rng.random_range(0..classes as i64) }).collect();
        let labels = Tensor::new(labels, &Device::Cpu)?;
        let options = CrossEntropy::new().label_smoothing(smoothing).reduction([Reduction::Mean, Reduction::Sum, Reduction::None][reduction]);
        let options = if weighted { options.class_weights(&(rng.rand(classes, &Device::Cpu)? + 0.5)?) } else { options };
        let dims: &[usize] = &[samples, classes];
        check_kernel(seed, &[dims], |x| options.forward(&x[0], &labels));
        check_kernel(seed, &[dims], |x| options.nll(&x[0], &labels));
    }
}
