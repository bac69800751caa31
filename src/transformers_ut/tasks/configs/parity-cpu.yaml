settings:
  hidden_size: 48
  intermediate_size: 96
  # Convolutions alone, with no signal of place or step: nothing tells the block how long the input is.
  transition: sepconv
  self_attention: false
  position_embedding: aligned
  step_embedding: none
  norm_position: post
  # Without dropout a faint signal runs ahead of the answer and grows, until far bits are sure and wrong.
  dropout: 0.1
  input_injection: true
  num_encoder_steps: 8
  max_extra_steps: 6
  max_steps: 1200
  eval_steps: 1200
  per_device_train_batch_size: 16
  learning_rate: 1.0e-2
  optim: muon
  weight_decay: 0.1
  # If the rows grow faster, some seeds settle for fewer than three bits a step, and make rare errors.
  curriculum: 0.6
models:
  loop: {halting: confidence, halting_threshold: 0.99, halting_patience: 4}
  # As deep as the loop ever runs in training. It runs once, so it has no use for injection or halting.
  untied: {halting: none, layers_per_step: 14, num_encoder_steps: 1, max_extra_steps: 0, think_longer: false}
