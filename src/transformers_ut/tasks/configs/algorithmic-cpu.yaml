settings:
  hidden_size: 64
  intermediate_size: 128
  num_attention_heads: 4
  num_encoder_steps: 2
  num_decoder_steps: 2
  position_embedding: aligned
  step_embedding: none
  dropout: 0
  max_steps: 200
  learning_rate: 3.0e-3
  curriculum: 0.3
  validation_length: 80
parts:
  copy:
  reverse:
  # Positions restart after the plus sign, whose id is 3, so that digits of one rank share a position.
  # Half the heads count from the end, to no use here. With only two others, both can settle on a wrong column.
  addition:
    {position_restart_token_id: 3, num_attention_heads: 8, max_steps: 2000, curriculum: 0.5, optim: muon, weight_decay: 0.1}
models:
  act: &short {per_device_train_batch_size: 16, eval_steps: 1200}
  fixed: {<<: *short, halting: none}
  transformer: {<<: *short, halting: none, layers_per_step: 2, num_encoder_steps: 1, num_decoder_steps: 1}
  paper-act: &paper
    {position_embedding: sinusoidal, max_position_offset: 400, position_restart_token_id: null, step_embedding: sinusoidal,
     norm_position: post, num_attention_heads: 2, num_encoder_steps: 3, num_decoder_steps: 3, max_steps: 4000,
     validation_length: 200}
  paper-fixed: {<<: *paper, halting: none}
  paper-transformer:
    {<<: *paper, halting: none, layers_per_step: 3, num_encoder_steps: 1, num_decoder_steps: 1, step_embedding: none}
