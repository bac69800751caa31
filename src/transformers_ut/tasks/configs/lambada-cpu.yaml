settings:
  hidden_size: 128
  intermediate_size: 384
  num_attention_heads: 4
  num_decoder_steps: 6
  ponder_weight: 0.01
  ponder_warmup_steps: 500
  position_embedding: rotary
  dropout: 0
  vocab_size: 4000
  max_steps: 1800
  eval_steps: 600
  per_device_train_batch_size: 16
  optim: muon
  learning_rate: 4.0e-3
models:
  act:
  # As deep as ACT's mean came out.
  fixed: {halting: none, num_decoder_steps: 5}
  transformer: {halting: none, layers_per_step: 5, num_decoder_steps: 1, step_embedding: none}
