settings:
  hidden_size: 32
  intermediate_size: 64
  num_attention_heads: 2
  transition: sepconv
  norm_position: post
  dropout: 0
  bits: 8
  curriculum: 0.5
  max_steps: 4000
  learning_rate: 3.0e-3
parts:
  consecutive:
  interleaved:
    {input_injection: true, max_extra_steps: 8, dropout: 0.1, max_steps: 1600, per_device_train_batch_size: 16,
     optim: muon, learning_rate: 5.0e-3, weight_decay: 0.1, eval_steps: 800, validation_rows: 2000, test_rows: 500,
     long_carries: true}
models:
  # The reduction: no attention, no positions, a convolution, and as many steps as symbols.
  neural-gpu: &reduction
    {halting: input_length, self_attention: false, position_embedding: relative, step_embedding: none}
  # The same with a layer for each of the 17 symbols of the longest training input.
  untied: {<<: *reduction, halting: none, layers_per_step: 17, num_encoder_steps: 1, max_extra_steps: 0}
  act:
  fixed: {halting: none}
  transformer: {halting: none, layers_per_step: 6, num_encoder_steps: 1, max_extra_steps: 0, step_embedding: none}
