settings:
  hidden_size: 64
  intermediate_size: 256
  num_attention_heads: 4
  num_encoder_steps: 3
  num_decoder_steps: 3
  dropout: 0
  max_steps: 4000
  learning_rate: 3.0e-3
  nesting: 2
parts:
  copy: &recall {length: 15, max_steps: 1000}
  double: *recall
  reverse: *recall
  program: &programs {length: 1, transition: sepconv, optim: muon, max_steps: 2500, eval_steps: 500}
  control: *programs
  addition: {length: 2, nesting: 1}
models:
  act:
  fixed: {halting: none}
  transformer: {halting: none, layers_per_step: 3, num_encoder_steps: 1, num_decoder_steps: 1, step_embedding: none}
