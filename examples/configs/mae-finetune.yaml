# Fine-tuning, with one stage on each of 8 IPUs. Give it a pre-trained checkpoint as `weights`.
model: {task: finetune}
data: {batch_size: 4}
fresh_layers: [head]
unused_weights: [decoder]
strategy:
  auto_round_num_ipus: true
  auto_stage: same_as_ipu
  stages: []
  ipus_per_replica: 8
  gradient_accumulation: 15  # 8, or the least for the pipeline's 8 stages
  inference: {execution: sharded}
  reduction: mean
  mean: null
  available_memory_proportion: 0.12
  shard_optimizer_state: true
  min_shard_elements: 8
  update_schedule: serial
trainer: {limit_val_batches: 1.0}
