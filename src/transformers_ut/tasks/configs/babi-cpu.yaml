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
  matching: 0.7
  max_steps: 800
  eval_steps: 100
  per_device_train_batch_size: 32
  optim: muon
  learning_rate: 3.0e-3
  weight_decay: 0.1
parts:
  qa1:
  qa2: {max_steps: 3000, eval_steps: 250}
  qa3: {facts: 130, dropout: 0.1}
  qa4:
  qa5:
  qa6:
  qa7: {max_steps: 1500, eval_steps: 250}
  qa8:
  qa9:
  qa10:
  qa11:
  qa12:
  qa13:
  qa14:
  qa15:
  # One wide head that starts out matching names, with no positions to blur it.
  qa16:
    {matching: 0.95, num_attention_heads: 1, position_embedding: relative, step_embedding: none, norm_position: pre,
     learning_rate: 1.0e-3, max_steps: 1500, eval_steps: 250}
  qa17: {matching: 0, max_steps: 4000, eval_steps: 250, per_device_train_batch_size: 64, dropout: 0.1}
  qa18: {max_steps: 1500, eval_steps: 250}
  qa19: {matching: 0, max_steps: 3000, eval_steps: 250, per_device_train_batch_size: 64}
  qa20:
models:
  act:
  fixed: {halting: none}
  transformer: {halting: none, layers_per_step: 4, num_encoder_steps: 1, step_embedding: none}
