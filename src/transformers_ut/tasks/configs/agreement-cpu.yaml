settings:
  hidden_size: 64
  intermediate_size: 128
  num_attention_heads: 4
  num_encoder_steps: 4
  position_embedding: relative
  max_steps: 2000
  learning_rate: 2.0e-3
seeds: [0, 1, 2]
models:
  act:
  fixed: {halting: none}
  transformer: {halting: none, layers_per_step: 4, num_encoder_steps: 1, step_embedding: none}
