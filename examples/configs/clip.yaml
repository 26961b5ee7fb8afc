# What `clip` starts from: a small model, for Fashion-MNIST.
strategy: {type: ipu, replicas: 2}
trainer:
  max_epochs: 3
  log_every_n_steps: 1
  enable_progress_bar: false
  callbacks: [step_log, lr_monitor]
checkpoint: {every_n_steps: 500, verbose: true}
