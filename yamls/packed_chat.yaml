# Multi-turn chats, packed two to a row, on a CPU: `make train CONFIG=yamls/packed_chat.yaml`.
# The chats of a row attend to each other, as they do without this library. To train them apart,
# set isolate_documents: true in loss_token_weighting.
algorithms:
  loss_token_weighting: {}
  skip_masked_tokens: {}
callbacks:
  token_count_monitor: {}

variables:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  data: output/data/chat.jsonl
max_seq_len: 384

model:
  name: hf_causal_lm
  pretrained_model_name_or_path: ${variables.model}
  pretrained: true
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
    packing_ratio: 2.0
    target_responses: all
  drop_last: true
  num_workers: 0
  prefetch_factor: null
  persistent_workers: false
  pin_memory: false

optimizer:
  name: decoupled_adamw
  lr: 1.0e-4
  weight_decay: 0.0
scheduler:
  name: constant_with_warmup
  t_warmup: 1ba

max_duration: 10ba
global_train_batch_size: 4
device_train_microbatch_size: 1
precision: fp32
seed: 17

progress_bar: false  # run_summary draws its own.
log_to_console: false  # Set it to true to see every number at every step.
loggers:
  run_summary: {}
python_log_level: warning
log_config: false
