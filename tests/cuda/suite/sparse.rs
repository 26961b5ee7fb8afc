//! Sparse gradients on one GPU and on several.

use candle_lightning::prelude::*;
use candle_lightning_strategies::{DataParallel, FullySharded};

use crate::gpu::{gpu, several_devices};
use crate::recommender::assert_trains_as_pytorch;
use crate::support::quiet;
use crate::workloads::on_cuda;

#[test]
fn one_device_trains_as_pytorch_does() {
    let _gpu = gpu();
    assert_trains_as_pytorch(
        on_cuda(quiet()).strategy(SingleDevice::new().gradient_accumulation(4)),
    );
}

#[test]
fn several_devices_do_too() {
    let _gpu = gpu();
    let several = || on_cuda(quiet()).devices(several_devices());
    let parallel = DataParallel::new().replicas(2).gradient_accumulation(2);
    assert_trains_as_pytorch(several().strategy(parallel.clone()));
    assert_trains_as_pytorch(
        several().strategy(parallel.shard_optimizer_state(true).min_shard_elements(1)),
    );
    assert_trains_as_pytorch(
        several().strategy(FullySharded::new().replicas(2).gradient_accumulation(2)),
    );
}
