settings:
  hidden_size: 128
  intermediate_size: 512
  num_attention_heads: 4
  num_encoder_steps: 3
  num_decoder_steps: 3
  position_embedding: rotary
  label_smoothing: 0.1
  vocab_size: 4000
  max_steps: 2000
  eval_steps: 500
  per_device_train_batch_size: 64
  optim: muon
  learning_rate: 4.0e-3
models:
  # For any depth. Only the decoder has a head, and so can halt.
  loop:
    {halting: confidence, halting_threshold: 0.5, halting_patience: 1, input_injection: true, max_extra_steps: 3,
     num_encoder_steps: 2, num_decoder_steps: 4, step_embedding: none, norm_position: post}
  # The loop's options and width, with six layers for its six steps.
  untied:
    {halting: none, input_injection: true, layers_per_step: 3, num_encoder_steps: 1, num_decoder_steps: 1,
     step_embedding: none, norm_position: post}
  # Each word stops when the model is sure of it.
  early-exit:
    {halting: confidence, halting_in_training: true, halting_threshold: 0.6, halting_patience: 1, step_loss_exponent: 1.0,
     halting_dropout: 0, num_decoder_steps: 4, max_steps: 3000, eval_steps: 1000}
  act:
  fixed: {halting: none}
  # As deep, and narrower, for as many parameters.
  transformer:
    {halting: none, layers_per_step: 3, num_encoder_steps: 1, num_decoder_steps: 1, step_embedding: none,
     hidden_size: 88, intermediate_size: 320}
