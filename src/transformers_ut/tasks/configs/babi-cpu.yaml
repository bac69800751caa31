settings:
  hidden_size: 64
  intermediate_size: 128
  num_attention_heads: 4
  num_encoder_steps: 6
  max_steps: 8000
  eval_steps: 400
  learning_rate: 2.0e-3
  warmup_steps: 200
parts:
  qa1:
  qa2:
  qa3:
  qa4:
  qa5:
  qa6:
  qa7:
  qa8:
  qa9:
  qa10:
  qa11:
  qa12:
  qa13:
  qa14:
  qa15:
  qa16:
  qa17:
  qa18:
  qa19:
  qa20:
  qa1-1k:
  qa2-1k:
models:
  act:
  fixed: {halting: none}
  transformer: {halting: none, layers_per_step: 6, num_encoder_steps: 1, step_embedding: none}
