settings:
  # A state holds a place's name, its link and a letter. At 64 they crowd each other.
  hidden_size: 96
  intermediate_size: 64
  num_attention_heads: 1
  # A place's position is the name that a link must find. There are 8 * depth + 2 places.
  position_embedding: learned
  max_position_embeddings: 66
  step_embedding: none
  norm_position: post
  dropout: 0.1
  input_injection: true
  num_encoder_steps: 4
  max_extra_steps: 12
  max_steps: 1200
  eval_steps: 1200
  per_device_train_batch_size: 24
  learning_rate: 6.0e-3
  optim: muon
  weight_decay: 0.1
  curriculum: 0.7
models:
  loop: {halting: confidence, halting_threshold: 0.9, halting_patience: 4}
  # As deep as the loop ever runs in training. With post-norm, so many layers stay at chance.
  untied:
    {halting: none, layers_per_step: 16, num_encoder_steps: 1, max_extra_steps: 0, think_longer: false, norm_position: pre}
