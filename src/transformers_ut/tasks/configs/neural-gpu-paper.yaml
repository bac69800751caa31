# The paper does not run its reduction. This has the 20 bits that the Neural GPU was trained on.
settings:
  hidden_size: 128
  intermediate_size: 256
  transition: sepconv
  norm_position: post
  dropout: 0.05
  bits: 20
  curriculum: 0.3
  max_steps: 100000
  learning_rate: 1.0e-3
parts: {consecutive}
models:
  # The reduction: no attention, no positions, a convolution, and as many steps as symbols.
  neural-gpu: {halting: input_length, self_attention: false, position_embedding: relative, step_embedding: none}
  act:
  fixed: {halting: none}
  transformer: {halting: none, layers_per_step: 6, num_encoder_steps: 1, step_embedding: none}
