settings:
  hidden_size: 192
  intermediate_size: 768
  num_attention_heads: 4
  num_encoder_steps: 4
  num_decoder_steps: 4
  label_smoothing: 0.1
  vocab_size: 5000
  max_steps: 5000
  per_device_train_batch_size: 64
  learning_rate: 2.0e-3
models:
  act:
  fixed: {halting: none}
  # As deep, and narrower, for about as many parameters.
  transformer:
    {halting: none, layers_per_step: 4, num_encoder_steps: 1, num_decoder_steps: 1, step_embedding: none,
     hidden_size: 112, intermediate_size: 448}
