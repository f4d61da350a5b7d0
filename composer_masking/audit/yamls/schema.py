"""The keys and names that llm-foundry takes, which otherwise only its slow import could tell.

A test holds each table to its source.
"""

PRECISIONS = ("fp32", "amp_fp16", "amp_bf16", "amp_fp8")
TIME_UNITS = ("iter", "ep", "ba", "sp", "tok", "dur", "sec")
SWITCHES = """
    accumulate_train_batch_on_tokens autoresume cuda_load_lazy eval_first expandable_segments
    flatten_metadata load_strict_model_weights load_weights_only log_config log_to_console
    only_composer_checkpoint only_hf_checkpoint progress_bar save_overwrite save_weights_only
    spin_dataloaders
""".split()
INTEGERS = """
    eval_subset_num_batches max_seq_len n_gpus save_num_checkpoints_to_keep seed
    train_subset_num_batches
""".split()
DURATIONS = ["max_duration", "eval_interval", "save_interval", "console_log_interval"]
TRAIN_KEYS = [
    *SWITCHES,
    *INTEGERS,
    *DURATIONS,
    *"""
    algorithms callbacks code_paths compile_config device_eval_batch_size device_train_batch_size
    device_train_grad_accum device_train_microbatch_size dist_timeout eval_gauntlet
    eval_gauntlet_str eval_loader eval_loaders fsdp_config global_train_batch_size icl_seq_len
    icl_subset_num_batches icl_tasks icl_tasks_str load_ignore_keys load_path loggers
    max_split_size_mb metadata model optimizer precision profiler python_log_level run_name
    save_filename save_folder save_ignore_keys save_latest_filename scheduler tokenizer tp_config
    train_loader variables
    """.split(),
]
FSDP_KEYS = """
    activation_checkpointing activation_checkpointing_reentrant activation_cpu_offload auto_wrap
    backward_prefetch backward_prefetch_limit cpu_offload data_parallel_replicate_degree
    data_parallel_shard_degree forward_prefetch forward_prefetch_limit ignored_modules
    keep_low_precision_grads limit_all_gathers load_monolith_rank0_only load_planner mixed_precision
    process_group save_planner sharded_ckpt_prefix_dir sharding_strategy state_dict_type
    sync_module_states te_checkpoint_wrapper te_shard_fp8_weight use_orig_params verbose
""".split()
LORA_KEYS = """
    alpha_pattern auto_mapping base_model_name_or_path bias corda_config eva_config exclude_modules
    fan_in_fan_out inference_mode init_lora_weights layer_replication layers_pattern
    layers_to_transform loftq_config lora_alpha lora_bias lora_dropout megatron_config megatron_core
    modules_to_save peft_type r rank_pattern revision runtime_config target_modules task_type
    trainable_token_indices use_dora use_rslora
""".split()
#: Under ``dataset``, the keys that only ``masked_finetuning`` reads, and those that it does not.
OUR_DATASET_KEYS = """
    as_chat chat_template chat_template_kwargs check_rows data_files holdout ignore_columns
    pad_to_multiple_of prompts_only reading_version sources too_long validation_fraction
""".split()
THEIR_DATASET_KEYS = ["batch_size", "mlm_probability"]
#: llm-foundry takes these out before it calls the registered function.
TAKEN_OUT = {"name", "label", "master_weights_dtype", "disable_grad", "param_groups"}

_HUGGING_FACE = (
    "pretrained_model_name_or_path pretrained trust_remote_code use_auth_token config_overrides "
    "init_device additional_train_metrics"
)
_LOADER = "dataset num_workers drop_last pin_memory prefetch_factor persistent_workers timeout"
#: For each registry, llm-foundry's own names, and their arguments where those are checked early.
REGISTRIES: dict[str, dict[str, str | None]] = {
    "models": {
        "hf_causal_lm": f"{_HUGGING_FACE} pretrained_lora_id_or_path use_flash_attention_2 "
        "load_in_8bit peft_config use_train_metrics allow_embedding_resizing "
        "additional_eval_metrics should_save_peft_only attn_implementation",
        "hf_t5": _HUGGING_FACE,
        **dict.fromkeys(
            "mpt_causal_lm openai_causal_lm fmapi_causal_lm openai_chat fmapi_chat "
            "finetune_embedding_model contrastive_lm".split()
        ),
    },
    "optimizers": {
        "decoupled_adamw": "lr betas eps weight_decay amsgrad",
        "decoupled_lionw": "lr betas weight_decay",
        "clip_lion": "lr betas weight_decay outlier_threshold",
        "adalr_lion": "lr betas weight_decay outlier_threshold timeout lr_penalty min_scale",
        "no_op": "",
    },
    "schedulers": {
        "constant_with_warmup": "t_warmup alpha t_max scale_warmup",
        "cosine_with_warmup": "t_warmup t_max alpha_f scale_warmup",
        "linear_decay_with_warmup": "t_warmup alpha_i alpha_f t_max scale_warmup",
        "inv_sqrt_with_warmup": None,
    },
    "dataloaders": {"finetuning": _LOADER, "text": _LOADER, "contrastive_pairs": None},
    "algorithms": {
        "gradient_clipping": "clipping_type clipping_threshold",
        **dict.fromkeys(["alibi", "gated_linear_units", "low_precision_layernorm"]),
    },
    "callbacks": dict.fromkeys(
        """
        async_eval curriculum_learning dataset_swap early_stopper env_logging eval_output_logging
        fdiff_metrics generate_callback global_lr_scaling hf_checkpointer kill_loss_spike
        layer_freezing load_checkpoint loss_perp_v_len lr_monitor mbmoe_tok_per_expert
        memory_monitor memory_snapshot mono_checkpoint_saver nan_monitor oom_observer
        optimizer_monitor run_timeout runtime_estimator scheduled_gc speed_monitor
        system_metrics_monitor
        """.split()
    ),
    "loggers": dict.fromkeys("in_memory_logger inmemory mlflow mosaicml tensorboard wandb".split()),
}
