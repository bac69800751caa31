settings:
  hidden_size: 64
  intermediate_size: 128
  num_attention_heads: 2
  num_encoder_steps: 3
  num_decoder_steps: 3
  dropout: 0
  max_steps: 4000
  learning_rate: 3.0e-3
  curriculum: 0.3
  repetitive: 0.5
  # Convolutions alone know where a token stands, so nothing depends on the length.
  transition: sepconv
  self_attention: false
  position_embedding: relative
parts:
  copy:
  reverse:
  # Sums cannot be followed by their digits, so they need positions. These restart after the plus sign, whose id is 3.
  addition:
    {transition: gated, hidden_act: silu, self_attention: true, position_embedding: sinusoidal, sinusoid_base: 1000,
     max_position_offset: 400, position_restart_token_id: 3, step_embedding: none, repetitive: 0, curriculum: 0.5,
     optim: muon, weight_decay: 0.1}
models:
  act:
  fixed: {halting: none}
  transformer: &transformer
    {halting: none, layers_per_step: 3, num_encoder_steps: 1, num_decoder_steps: 1, step_embedding: none}
  paper-act: &paper
    {transition: ffn, self_attention: true, position_embedding: sinusoidal, max_position_offset: 400, norm_position: post,
     repetitive: 0, hidden_act: relu, sinusoid_base: 10000, step_embedding: sinusoidal, position_restart_token_id: null}
  paper-fixed: {<<: *paper, halting: none}
  paper-transformer: {<<: [*transformer, *paper]}
