settings:
  hidden_size: 128
  intermediate_size: 256
  num_attention_heads: 2
  num_decoder_steps: 4
  ponder_weight: 0.02
  ponder_warmup_steps: 1000
  position_embedding: rotary
  # Most targets are names from the passage. Convolutions show a token its predecessor, so copying is learnt early.
  transition: sepconv
  dropout: 0
  vocab_size: 4000
  max_steps: 3600
  eval_steps: 900
  per_device_train_batch_size: 8
  optim: muon
  learning_rate: 4.0e-3
models:
  act:
  # As deep as ACT's mean came out.
  fixed: {halting: none, num_decoder_steps: 3}
  transformer: {halting: none, layers_per_step: 3, num_decoder_steps: 1, step_embedding: none}
