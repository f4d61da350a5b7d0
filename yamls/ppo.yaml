# PPO on a CPU, with a reward for each comma: `make train CONFIG=yamls/ppo.yaml`.
algorithms:
  policy_optimization:
    objective: ppo
    reward: yamls.rewards:count_commas
    max_new_tokens: 10
    steps_per_rollout: 2
  skip_masked_tokens: {}
callbacks:
  token_count_monitor: {}

variables:
  model: distilbert/distilgpt2
  data: output/data
max_seq_len: 128

model:
  name: hf_causal_lm
  pretrained_model_name_or_path: ${variables.model}
  pretrained: true
tokenizer:
  name: ${variables.model}

train_loader:
  name: masked_finetuning
  dataset:
    data_files: ${variables.data}/prompts.jsonl
    max_seq_len: ${max_seq_len}
eval_loader:
  name: masked_finetuning
  dataset:
    data_files: ${variables.data}/prompts_eval.jsonl
    max_seq_len: ${max_seq_len}

optimizer:
  name: decoupled_adamw
  lr: 5.0e-5
  weight_decay: 0.0
scheduler:
  name: constant_with_warmup
  t_warmup: 1ba

max_duration: 16ba
eval_interval: 8ba
eval_first: true
global_train_batch_size: 16
device_train_microbatch_size: 4
device_eval_batch_size: 8
precision: fp32
seed: 17

progress_bar: false  # run_summary draws its own.
log_to_console: false  # Set it to true to see every number at every step.
loggers:
  run_summary: {}
python_log_level: warning
log_config: false
