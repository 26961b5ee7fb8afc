use super::normalise;
use crate::ops::image::Image;
use crate::tests::prelude::*;

proptest! {
    #![proptest_config(cases(48))]

    #[test]
    fn in_both_orders(seed: u64, batch in 1..4usize, channels in 1..20usize, side in 3..8usize, axes in 1..4usize, is_affine: bool) {
        let dims = [&[batch, channels], &[side + 2, 2, side][..axes]].concat();
        let vector = [channels];
        let shapes = &[&dims[..], &vector, &vector][..if is_affine { 3 } else { 1 }];
        check_kernel(seed, shapes, |x| ops::instance_norm(&x[0], x.get(1).zip(x.get(2)), 1e-5));
        check(seed, shapes, |x| {
            let image = Image::ChannelsLast(Image::from(&x[0]).operand("test")?);
            let y = normalise(image, x.get(1).zip(x.get(2)), 1e-5)?.into_channels_first()?;
            assert_close("channels last", &values(&y), &values(&ops::instance_norm(&x[0], x.get(1).zip(x.get(2)), 1e-5)?), 1e-5);
            Ok(y)
        });
    }
}
