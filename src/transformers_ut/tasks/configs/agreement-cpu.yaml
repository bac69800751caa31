settings:
  hidden_size: 64
  intermediate_size: 128
  num_attention_heads: 4
  num_encoder_steps: 4
  position_embedding: relative
  transition: sepconv
  # With so few rows most nouns are rare, and only their endings tell their number.
  tokens: subwords
  vocab_size: 1000
  max_steps: 2000
  learning_rate: 2.0e-3
models:
  act:
  fixed: {halting: none}
  transformer: {halting: none, layers_per_step: 4, num_encoder_steps: 1, step_embedding: none}
