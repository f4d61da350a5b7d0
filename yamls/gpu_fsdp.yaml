# Fine-tune an 8B model on one node of 8 GPUs: `composer -c llmfoundry train yamls/gpu_fsdp.yaml`.
# NOT RUN ON A GPU. The tests run `composer-masking check --shrink` on it, with a Llama config.
# It needs llm-foundry's `gpu` extra. Point variables.data at your own prompts and responses.
algorithms:
  loss_token_weighting: {}
  skip_masked_tokens: {}
  gradient_clipping:
    clipping_type: norm
    clipping_threshold: 1.0
callbacks:
  token_count_monitor: {}
  lr_monitor: {}
  speed_monitor:
    window_size: 10

variables:
  model: Qwen/Qwen3-8B
  data: output/data/orders.jsonl
max_seq_len: 4096

model:
  name: hf_causal_lm
  pretrained_model_name_or_path: ${variables.model}
  pretrained: true
  init_device: mixed
  use_flash_attention_2: true
tokenizer:
  name: ${variables.model}
  kwargs:
    model_max_length: ${max_seq_len}

train_loader:
  name: finetuning
  dataset:
    hf_name: json
    hf_kwargs:
      data_files: ${variables.data}
    split: train
    max_seq_len: ${max_seq_len}
    decoder_only_format: true
    shuffle: true
  drop_last: true
  num_workers: 8

optimizer:
  name: decoupled_adamw
  lr: 5.0e-6
  betas: [0.9, 0.95]
  weight_decay: 0.0
scheduler:
  name: cosine_with_warmup
  t_warmup: 0.03dur
  alpha_f: 0.1

max_duration: 2ep
global_train_batch_size: 128
device_train_microbatch_size: 2
precision: amp_bf16
seed: 17

fsdp_config:
  sharding_strategy: FULL_SHARD
  mixed_precision: PURE
  activation_checkpointing: true
  activation_checkpointing_reentrant: false
  state_dict_type: sharded

save_folder: output/checkpoints
save_interval: 1ep
save_num_checkpoints_to_keep: 1
python_log_level: info
