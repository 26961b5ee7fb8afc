# CLIP with a ViT-B/32, pipelined over 8 IPUs. Give it data.captions or data.generated.
model:
  pictures: {size: 224, channels: 3, patch: 32}
  image: {width: 768, depth: 12, heads: 12}
  text: {width: 512, depth: 12, heads: 8}
  context_length: 77
  vocab_size: 49409  # CLIP's 49,408 tokens, and padding
  embed_dim: 512
  memory_size: 6
data: {batch_size: 46, workers: 8}
strategy:
  type: ipu
  replicas: 1
  gradient_accumulation: 15  # the least for 8 stages
  stages:
    - {ipu: 0, blocks: [image.0]}
    - {ipu: 1, blocks: [image.2]}
    - {ipu: 2, blocks: [image.5]}
    - {ipu: 3, blocks: [image.8]}
    - {ipu: 4, blocks: [image.11]}
    - {ipu: 5, blocks: [words]}
    - {ipu: 6, blocks: [text.1]}
    - {ipu: 7, blocks: [text.7]}
  available_memory_proportion: 0.15
  shard_optimizer_state: true
optimizer: {lr: 1.1e-3}
scheduler: {warmup_epochs: 5}
trainer: {max_epochs: 32, seed: 42, precision: 16.32, loss_scale: 1024}
