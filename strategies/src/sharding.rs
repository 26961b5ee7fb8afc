use candle_lightning::{Result, ensure_config};

/// PopTorch's default: smaller tensors gain too little from being divided.
pub(crate) const MIN_SHARD_ELEMENTS: usize = 8192;

pub(crate) fn check(is_sharded: bool, min_elements: usize) -> Result<()> {
    ensure_config!(
        is_sharded || min_elements == MIN_SHARD_ELEMENTS,
        "strategy.min_shard_elements needs strategy.shard_optimizer_state"
    );
    Ok(())
}
