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
  max_steps: 800
  eval_steps: 100
  per_device_train_batch_size: 32
  optim: muon
  learning_rate: 3.0e-3
  weight_decay: 0.1
parts:
  # Where the facts' order matters: faster turns tell which is the latest, and convolutions which is the next.
  qa1: &story {sinusoid_base: 100, transition: sepconv}
  qa2: {<<: *story, max_steps: 2500, eval_steps: 250}
  qa3: {<<: *story, facts: 130, dropout: 0.1, max_steps: 500}
  qa4:
  qa5: *story
  qa6: *story
  qa7: {<<: *story, max_steps: 1500, eval_steps: 250}
  qa8: *story
  qa9: *story
  qa10: *story
  qa11: *story
  qa12: *story
  qa13: *story
  qa14: *story
  qa15: {matching: 0.7}
  # One wide head that starts out matching names, with no positions to blur it.
  qa16:
    {matching: 0.95, num_attention_heads: 1, position_embedding: relative, step_embedding: none, norm_position: pre,
     transition: gated, hidden_act: silu, learning_rate: 1.0e-3, per_device_train_batch_size: 64, max_steps: 1000}
  qa17: {max_steps: 4000, eval_steps: 250, per_device_train_batch_size: 64, dropout: 0.1}
  qa18: {matching: 0.7, max_steps: 1500, eval_steps: 250}
  qa19: {max_steps: 3000, eval_steps: 250, per_device_train_batch_size: 64}
  qa20:
models:
  act:
  fixed: {halting: none}
  transformer: {halting: none, layers_per_step: 4, num_encoder_steps: 1, step_embedding: none}
