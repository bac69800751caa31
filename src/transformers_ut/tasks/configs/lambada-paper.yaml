# The paper gives no settings for this task. These are at the size of its base Transformer.
settings:
  norm_position: post
  num_decoder_steps: 12
  vocab_size: 32000
  context: 256
  validation_rows: 4869
  max_steps: 200000
  per_device_train_batch_size: 32
  learning_rate: 5.0e-4
models:
  act:
  fixed: {halting: none, num_decoder_steps: 6}
  fixed-8: {halting: none, num_decoder_steps: 8}
  fixed-9: {halting: none, num_decoder_steps: 9}
  transformer: {halting: none, layers_per_step: 6, num_decoder_steps: 1, step_embedding: none}
