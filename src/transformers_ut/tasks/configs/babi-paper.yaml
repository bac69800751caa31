# The paper's four regimes, each the best of 10 seeds. It gives no other settings for this task.
settings:
  hidden_size: 128
  intermediate_size: 512
  num_attention_heads: 4
  num_encoder_steps: 12
  norm_position: post
  max_steps: 50000
  per_device_train_batch_size: 128
  learning_rate: 5.0e-4
seeds: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9]
parts: {
  qa1, qa2, qa3, qa4, qa5, qa6, qa7, qa8, qa9, qa10,
  qa11, qa12, qa13, qa14, qa15, qa16, qa17, qa18, qa19, qa20,
  qa1-1k, qa2-1k, qa3-1k, qa4-1k, qa5-1k, qa6-1k, qa7-1k, qa8-1k, qa9-1k, qa10-1k,
  qa11-1k, qa12-1k, qa13-1k, qa14-1k, qa15-1k, qa16-1k, qa17-1k, qa18-1k, qa19-1k, qa20-1k,
  joint, joint-1k,
}
models:
  act:
  fixed: {halting: none}
  transformer: {halting: none, layers_per_step: 12, num_encoder_steps: 1, step_embedding: none}
