settings:
  hidden_size: 32
  intermediate_size: 64
  num_attention_heads: 2
  transition: sepconv
  norm_position: post
  dropout: 0
  bits: 8
  curriculum: 0.5
  max_steps: 4000
  learning_rate: 3.0e-3
parts: {consecutive, interleaved}
models:
  # The reduction: no attention, no positions, a convolution, and as many steps as symbols.
  neural-gpu: {halting: input_length, self_attention: false, position_embedding: relative, step_embedding: none}
  act:
  fixed: {halting: none}
  transformer: {halting: none, layers_per_step: 6, num_encoder_steps: 1, step_embedding: none}
