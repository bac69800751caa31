# The paper gives no settings for this task. These are at the size of its base Transformer.
settings:
  norm_position: post
  vocab_size: 10000
  max_steps: 50000
  per_device_train_batch_size: 128
  learning_rate: 2.0e-4
models:
  act:
  fixed: {halting: none}
  transformer: {halting: none, layers_per_step: 6, num_encoder_steps: 1, step_embedding: none}
