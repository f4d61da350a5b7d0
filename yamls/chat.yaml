# Fine-tune on chats, and export with llm-foundry's callback: `make train CONFIG=yamls/chat.yaml`.
algorithms:
  loss_token_weighting: {}
  skip_masked_tokens: {}
callbacks:
  token_count_monitor: {}
  hf_checkpointer:
    save_folder: output/chat
    huggingface_folder_name: final
    save_interval: 1dur
    precision: float32

variables:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  data: output/data/chat.jsonl
max_seq_len: 512

model:
  name: hf_causal_lm
  pretrained_model_name_or_path: ${variables.model}
  pretrained: true
tokenizer:
  name: ${variables.model}

train_loader:
  name: masked_finetuning
  dataset:
    data_files: ${variables.data}
    max_seq_len: ${max_seq_len}

optimizer:
  name: decoupled_adamw
  lr: 1.0e-4
  weight_decay: 0.0
scheduler:
  name: constant_with_warmup
  t_warmup: 1ba

max_duration: 1ep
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
