# Pretrain a tiny MPT on a CPU: `make train CONFIG=yamls/mpt_pretrain.yaml`.
algorithms:
  loss_token_weighting:
    mask_document_boundaries: true
  skip_masked_tokens: {}
callbacks:
  token_count_monitor: {}

variables:
  model: HuggingFaceTB/SmolLM2-135M-Instruct  # Only its tokenizer, whose padding is not the separator.
  data: output/data/text
max_seq_len: 128

model:
  name: mpt_causal_lm
  d_model: 64
  n_heads: 4
  n_layers: 2
  expansion_ratio: 4
  max_seq_len: ${max_seq_len}
  vocab_size: 49152
  loss_fn: torch_crossentropy
  attn_config:
    attn_impl: torch
    attn_uses_sequence_id: true
tokenizer:
  name: ${variables.model}
  kwargs:
    model_max_length: ${max_seq_len}
    eos_token: <|endoftext|>

train_loader:
  name: text
  dataset:
    local: ${variables.data}
    max_seq_len: ${max_seq_len}
    eos_token_id: 0
    shuffle: true
  drop_last: true
  num_workers: 0
  prefetch_factor: null
  persistent_workers: false
  pin_memory: false

optimizer:
  name: decoupled_adamw
  lr: 3.0e-3
  weight_decay: 0.0
scheduler:
  name: constant_with_warmup
  t_warmup: 1ba

max_duration: 30ba
global_train_batch_size: 8
device_train_microbatch_size: 2
precision: fp32
seed: 17

progress_bar: false  # run_summary draws its own.
log_to_console: false  # Set it to true to see every number at every step.
loggers:
  run_summary: {}
python_log_level: warning
log_config: false
