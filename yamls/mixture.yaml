# Weighted chats mixed with plain rows, on a CPU: `make train CONFIG=yamls/mixture.yaml`.
algorithms:
  loss_token_weighting: {}
  skip_masked_tokens: {}
callbacks:
  token_count_monitor: {}

variables:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  data: output/data
max_seq_len: 256

model:
  name: hf_causal_lm
  pretrained_model_name_or_path: ${variables.model}
  pretrained: true
tokenizer:
  name: ${variables.model}

train_loader:
  name: masked_finetuning
  dataset:
    sources:
      # Each message here has a weight: 0 for a wrong answer, and 2 for its correction.
      corrections:
        data_files: ${variables.data}/corrections.jsonl
      orders:
        data_files: ${variables.data}/orders.jsonl
        weight: 0.5
    max_seq_len: ${max_seq_len}
eval_loader:
  name: masked_finetuning
  dataset:
    sources:
      corrections: ${variables.data}/corrections_eval.jsonl
      orders: ${variables.data}/orders_eval.jsonl
    max_seq_len: ${max_seq_len}

optimizer:
  name: decoupled_adamw
  lr: 1.0e-4
  weight_decay: 0.0
scheduler:
  name: constant_with_warmup
  t_warmup: 1ba

max_duration: 10ba
eval_interval: 5ba
global_train_batch_size: 8
device_train_microbatch_size: 2
device_eval_batch_size: 8
precision: fp32
seed: 17

progress_bar: false  # run_summary draws its own.
log_to_console: false  # Set it to true to see every number at every step.
loggers:
  run_summary: {}
python_log_level: warning
log_config: false
