settings:
  hidden_size: 96
  intermediate_size: 192
  num_attention_heads: 8
  transition: gated
  hidden_act: silu
  num_encoder_steps: 4
  position_embedding: rotary
  sinusoid_base: 100
  step_embedding: none
  dropout: 0
  facts: 70
  matching: 0.7
  max_steps: 800
  eval_steps: 100
  per_device_train_batch_size: 64
  optim: muon
  learning_rate: 3.0e-3
  weight_decay: 0.1
parts:
  qa1:
  qa2: {max_steps: 2000, eval_steps: 250}
  qa3: {facts: 130, dropout: 0.1, per_device_train_batch_size: 32}
  # Where the facts come in no order, rotation would only blur the matching.
  qa4: &unordered {position_embedding: relative}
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
  qa15: *unordered
  qa16: {<<: *unordered, matching: 0.95, num_attention_heads: 1, learning_rate: 1.0e-3}
  qa17: {<<: *unordered, max_steps: 3000, eval_steps: 250, per_device_train_batch_size: 128}
  qa18: {<<: *unordered, max_steps: 1500, eval_steps: 250}
  qa19: {<<: *unordered, max_steps: 3000, eval_steps: 250}
  qa20:
models:
  act:
  fixed: {halting: none}
  transformer: {halting: none, layers_per_step: 4, num_encoder_steps: 1}
