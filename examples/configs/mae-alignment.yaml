# One micro batch at a time through 8 IPUs, to compare with --strategy.type=single_device.
strategy:
  auto_round_num_ipus: true
  auto_stage: same_as_ipu
  stages: []
  ipus_per_replica: 8
  execution: sharded
  gradient_accumulation: 1
  replicas: 1
  device_iterations: 1
  mean: null
  available_memory_proportion: 0.15
  min_shard_elements: 8
  cache_dir: null
  update_schedule: serial
trainer: {seed: 2}
