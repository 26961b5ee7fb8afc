# Pre-training, which `mae` starts from. The encoder and the decoder each cross the 4 IPUs.
model: {task: pretrain}
strategy:
  type: ipu
  auto_round_num_ipus: true
  min_shard_elements: 4  # the IPUs of a replica; for strategy.shard_optimizer_state
  auto_stage: auto_increment
  stages:
    - {ipu: 0, blocks: [encoder.0]}
    - {ipu: 1, blocks: [encoder.2]}
    - {ipu: 2, blocks: [encoder.4]}
    - {ipu: 3, blocks: [encoder.6]}
    - {ipu: 0, blocks: [decoder.0]}
    - {ipu: 1, blocks: [decoder.1]}
    - {ipu: 2, blocks: [decoder.2]}
    - {ipu: 3, blocks: [decoder.3]}
  gradient_accumulation: 15  # 8, or the least for the pipeline's 8 stages
  mean: running
  available_memory_proportion: 0.15
  cache_dir: plan_cache
  merge_all_reduce: true
  update_schedule: overlapped
trainer: {max_epochs: 2, seed: 42, log_every_n_steps: 10, limit_val_batches: 32}
