# The paper gives no settings for this task. These are at the size of its base Transformer.
settings:
  norm_position: post
  max_position_offset: 400
  max_steps: 100000
  per_device_train_batch_size: 128
  learning_rate: 5.0e-4
  test_rows: 10000
parts: {copy, reverse, addition}
models:
  act:
  fixed: {halting: none}
  transformer: {halting: none, layers_per_step: 6, num_encoder_steps: 1, num_decoder_steps: 1, step_embedding: none}
