settings:
  hidden_size: 128
  intermediate_size: 512
  num_attention_heads: 4
  num_decoder_steps: 6
  position_embedding: rotary
  dropout: 0
  vocab_size: 4000
  max_steps: 4000
  per_device_train_batch_size: 16
  learning_rate: 2.0e-3
models:
  act:
  fixed: {halting: none}
  transformer: {halting: none, layers_per_step: 6, num_decoder_steps: 1, step_embedding: none}
