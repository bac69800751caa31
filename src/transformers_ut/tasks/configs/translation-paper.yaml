# WMT14, with about as many parameters as the base Transformer. An update is about 25,000 tokens a side on one device.
settings:
  hidden_size: 1024
  intermediate_size: 4096
  num_attention_heads: 16
  label_smoothing: 0.1
  vocab_size: 32000
  max_length: 256
  subset: de-en
  max_steps: 100000
  per_device_train_batch_size: 100
  gradient_accumulation_steps: 8
  learning_rate: 7.0e-4
  warmup_steps: 4000
  lr_scheduler_type: inverse_sqrt
models:
  act:
  fixed: {halting: none}
  transformer:
    {halting: none, layers_per_step: 6, num_encoder_steps: 1, num_decoder_steps: 1, step_embedding: none,
     hidden_size: 512, intermediate_size: 2048, num_attention_heads: 8}
