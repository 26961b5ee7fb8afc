//! MPI's sums and its roll call, on more than two ranks.

use std::time::Duration;

use candle_lightning::checkpoint::Tensors;
use candle_lightning::prelude::*;
use candle_lightning::strategy::Instances;
use candle_lightning_strategies::connect;

use super::{launch, on_ranks};
use crate::support::*;

/// The lengths lie on both sides of where sums go in slices, in pieces and in turns, and most do not divide among the ranks.
#[test]
fn sums_of_any_length_are_right_on_three_ranks() {
    on_ranks("collectives::sums_of_any_length_are_right_on_three_ranks", 3, |instances| {
        for len in [1u32, 2, 2_999, 3_000, 3_002, 48_000, 48_001, 2_000_003] {
            let own = (0..len).map(|place| (place << instances.rank()) as f32);
            let own = Tensors::from([("values".into(), Tensor::from_iter(own, CPU)?)]);
            let expected: Vec<_> = (0..len).map(|place| f64::from(7 * place)).collect();
            assert!(values(&instances.sum_tensors(own)?["values"]) == expected, "at {len}");
        }
        Ok(())
    });
}

#[test]
fn the_ranks_that_hang_are_named_once() {
    let hanging = |instances: Instances| {
        connect(Duration::from_secs(1))?;
        if [0, 2].contains(&instances.rank()) {
            std::thread::sleep(Duration::from_secs(600));
        }
        instances.gather(()).map(drop)
    };
    if let Some((status, output)) =
        launch("collectives::the_ranks_that_hang_are_named_once", 4, hanging)
    {
        assert!(
            status == Some(1)
                && output.contains("error on rank 1: ranks 0, 2 have not answered")
                && output.matches("not answered").count() == 1,
            "{output}"
        );
    }
}
