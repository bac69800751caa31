settings:
  hidden_size: 96
  intermediate_size: 192
  num_attention_heads: 4
  num_encoder_steps: 4
  norm_position: post
  position_embedding: rotary
  step_embedding: learned
  dropout: 0
  facts: 70
  max_steps: 3000
  eval_steps: 250
  per_device_train_batch_size: 64
  optim: muon
  learning_rate: 3.0e-3
  weight_decay: 0.1
parts:
  # Most tasks share their skills, and are learnt far sooner together than one by one.
  joint: &joint {matching: 0.7, sinusoid_base: 100, max_steps: 8000, eval_steps: 2000}
  joint-renamed: {<<: *joint, layers_per_step: 2, num_encoder_steps: 3, halted_keys: projected}
  # These three do not, and need more passes than the joint run gives them. Induction also needs one wide head that
  # starts out matching names, with no positions to blur it.
  qa16:
    {matching: 0.95, num_attention_heads: 1, position_embedding: relative, step_embedding: none, norm_position: pre,
     transition: gated, hidden_act: silu, learning_rate: 1.0e-3, max_steps: 4000}
  qa17: {max_steps: 4000, dropout: 0.1}
  qa19:
models:
  loop: {halting: confidence, halting_threshold: 0.99, halting_patience: 1}
  act:
  fixed: {halting: none}
  transformer: {halting: none, layers_per_step: 4, num_encoder_steps: 1, step_embedding: none}
