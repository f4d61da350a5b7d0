"""One rank of `composer-masking train` without llm-foundry, in the Transformers Trainer's loop."""

from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers.integrations import integration_utils

from composer_masking.audit.yamls.reading import TRAIN_LOADER, loaders_in
from composer_masking.audit.yamls.without_foundry import has_an_adapter
from composer_masking.config import LoaderOptions
from composer_masking.data.loader import build_loader
from composer_masking.data.settings import is_remote
from composer_masking.data.usage import require_usable
from composer_masking.distributed import Ranks, on_rank_zero
from composer_masking.errors import MaskingError, NotFinite, errors_from
from composer_masking.hosts.transformers.training import loading
from composer_masking.hosts.transformers.training.arguments import (
    build_optimizer,
    training_arguments,
)
from composer_masking.hosts.transformers.training.checkpoints import Checkpoints, checksum
from composer_masking.hosts.transformers.training.stepping import Models, Stepper
from composer_masking.launch import meet_the_other_ranks
from composer_masking.patching import patched
from composer_masking.terminal import say
from composer_masking.train import guards
from composer_masking.train.completions import keep_completions
from composer_masking.train.counts import TokenLog
from composer_masking.train.export import Exporter, Trained
from composer_masking.train.folder import PLOT, Claim, digests_of_model
from composer_masking.train.summary import TRAIN_LOSS, Summarizer


def fit(config: dict[str, Any], claim: Claim) -> int | None:
    """Run a config. Return the number of any signal that has stopped it."""
    with guards.showing_warnings(has_adapter=has_an_adapter(config["model"])):
        ranks = Ranks.world(meet_the_other_ranks(config.get("dist_timeout") or 600))
        if not claim.is_resumed:
            guards.require_gentle_decay(config["optimizer"])
        return Run(loading.with_defaults(config), claim, ranks).train()


def build_loaders(
    config: Mapping[str, Any], tokenizer: Any, rows: int, ranks: Ranks
) -> dict[str, Any]:
    """Return this rank's loaders by where each is in the config. A step has ``rows`` on a rank."""
    loaders = {}
    for where, given in loaders_in(config).items():
        options = LoaderOptions(**{key: given[key] for key in given.keys() - {"name", "label"}})
        size = rows if where == TRAIN_LOADER else config["device_eval_batch_size"]
        place = {"rank": ranks.rank, "world_size": ranks.size, "seed": config["seed"]}
        with errors_from(where):
            loaders[where] = build_loader(tokenizer, size, options, **place)
    return loaders


class Run(transformers.TrainerCallback):
    """All of a run that is ours: its steps, its logs, its export, and its state in a checkpoint."""

    def __init__(self, config: dict[str, Any], claim: Claim, ranks: Ranks) -> None:
        self.config, self._claim, self._ranks = config, claim, ranks
        if ranks.size == 1:
            config.pop("fsdp_config", None)
        self._options, tokenizer = loading.read_options(config), loading.build_tokenizer(config)
        rows = config["global_train_batch_size"] // ranks.size
        self.loaders = build_loaders(config, tokenizer, rows, ranks)
        self.loader = self.loaders.pop(TRAIN_LOADER)
        for loader in (self.loader, *self.loaders.values()):
            usage = config["model"]["name"] == "hf_t5", self.loader.dataset_info
            require_usable(loader.dataset_info, self._options, *usage, loader is self.loader)
        self._models = Models.build(config, self._options, tokenizer, ranks.device)
        on_rank_zero(lambda: claim.require_same_model(digests_of_model(self._models.trained)))
        self._summary, self._tokens = Summarizer(), TokenLog()
        self._exporter = Exporter(**config["callbacks"]["model_export"])
        self._request, self._signal = guards.StopRequest(ranks), 0
        if is_remote(folder := config["save_folder"].replace("{run_name}", config["run_name"])):
            raise MaskingError("a remote save_folder needs llm-foundry", "give a local one")
        kept = config.get("save_num_checkpoints_to_keep", -1)
        self._checkpoints = Checkpoints(Path(folder).expanduser(), kept)

    def train(self) -> int | None:
        config, checkpoints, model = self.config, self._checkpoints, self._models.trained
        self._resumed = on_rank_zero(lambda: checkpoints.latest) if self._claim.is_resumed else None
        if self._resumed is None:
            may_overwrite = bool(config.get("save_overwrite"))
            on_rank_zero(lambda: checkpoints.require_free(may_overwrite=may_overwrite))
        if (config.get("fsdp_config") or {}).get("activation_checkpointing"):
            model.activation_checkpointing_enable({"use_reentrant": False})
        arguments = training_arguments(
            config, checkpoints.folder, len(self.loader), has_evaluation=bool(self.loaders)
        )
        with errors_from("the Transformers Trainer"):
            self._trainer = _Trainer(self, model, arguments)
        if "fsdp_config" in config and not self._trainer.is_fsdp_enabled:
            raise MaskingError("the Transformers Trainer shards only on GPUs", "drop fsdp_config")
        try:
            # The loggers would put "train/" before each of our keys.
            with self._request.listening(), patched(integration_utils, rewrite_logs=dict):
                self._trainer.train(self._resumed and str(self._resumed))
                if not self._signal:
                    with self._stepper.running():
                        self._exporter.finish(self._trained())
        except BaseException as error:
            self._summary.abandon()
            if not isinstance(error, NotFinite):
                raise
            on_rank_zero(checkpoints.go_back if error.blames_the_weights else lambda: None)
            raise guards.note_divergence(error, self._claim, self._trainer.optimizer) from None
        on_rank_zero(checkpoints.accept_the_latest)
        if not self._signal:
            on_rank_zero(lambda: self._claim.note(has_diverged=False))
        if self._ranks.rank == 0:
            self._summary.finish()
            self._summary.report(self._step, self.loader.dataset_info, [self._exporter])
            self._summary.draw(self._claim.folder / PLOT)
        return self._signal or None

    # What the Trainer leaves to us.

    def take_gradient(self, batch: Any) -> float:
        stepper, dataset_info = self._stepper, self.loader.dataset_info
        self._logs = stepper.train(batch, dataset_info, self._step)
        self._logs |= self._tokens.of_step(stepper.engine.latest_plan, dataset_info, self._ranks)
        self._logs["lr"] = self._trainer.optimizer.param_groups[0]["lr"]
        self._keep_completions(self._step + 1, "train")
        if self._ranks.rank == 0:
            self._checkpoints.accept_the_latest()
        return self._logs[TRAIN_LOSS]

    def log_step(self, norm: float) -> dict[str, float]:
        logs = {**self._logs, "gradient_norm": norm}
        self._summary.log_metrics(logs, self._step - 1)  # As Composer numbers them.
        self._summary.show_step(self._step, self._step / self._trainer.state.max_steps)
        return logs

    def evaluate(self) -> dict[str, float]:
        logs, most = dict[str, float](), self.config.get("eval_subset_num_batches", -1)
        for number, (where, loader) in enumerate(self.loaders.items()):
            label = "/".join(filter(None, ["eval", loaders_in(self.config)[where].get("label")]))
            loader.sampler.set_epoch(self._step)  # As Composer does.
            metrics = self._stepper.evaluate(loader, None if most < 0 else most)
            self._keep_completions(self._step, label)
            logs |= {f"metrics/{label}/{key}": value for key, value in metrics.items()}
            if number == 0:
                with self._stepper.running():
                    self._exporter.consider(self._trained(), metrics)
        self._summary.log_metrics(logs, self._step)
        return logs

    def begin_checkpoint(self, folder: Path) -> None:
        objective = self._options.objective
        state = {
            "objective": objective and objective.state_dict(),
            "summary": self._summary.state_dict(),
            "tokens": vars(self._tokens),
            "checksum": checksum(self._models.trained, self._ranks),
        }
        on_rank_zero(lambda: self._checkpoints.begin(folder, state))

    # The Trainer's events.

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        trainer, config = self._trainer, self.config
        self._models.place_the_frozen(self._ranks.device, shards=trainer.is_fsdp_enabled)
        parts = config, trainer.accelerator.scaler, trainer.optimizer
        self._stepper = Stepper(trainer.model_wrapped, self._models, self._options, *parts)
        transformers.set_seed(config["seed"] + self._ranks.rank)  # For each rank's own dropout.
        if self._resumed is not None:
            self._resume(self._resumed)
        source = config["model"]["pretrained_model_name_or_path"]
        self._exporter.open(source, self._step, has_evaluation=bool(self.loaders))
        with self._stepper.running():
            self._exporter.begin(self._trained())
        if self._step >= state.max_steps:
            say(guards.HAS_ENDED)
            control.should_training_stop = True
            return
        if self._resumed is not None:
            say(f"Resuming after step {self._step:,}.")
        elif self.loaders and config.get("eval_first"):
            trainer.evaluate()
        if self._ranks.rank == 0:
            self._summary.open_the_bar(self._step / state.max_steps)

    def on_epoch_begin(self, *_: Any, **__: Any) -> None:
        self.loader.sampler.set_epoch(self._step // len(self.loader))

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if (number := self._request.agreed()) and self._step < state.max_steps:
            self._signal, control.should_save, control.should_training_stop = number, True, True

    def on_save(self, *_: Any, **__: Any) -> None:
        self._ranks.gather()  # Every rank has written its part.
        whole = self._checkpoints.folder / f"checkpoint-{self._step}"
        on_rank_zero(lambda: self._checkpoints.point_to(whole))

    @property
    def _step(self) -> int:
        return self._trainer.state.global_step

    def _resume(self, checkpoint: Path) -> None:
        trainer, state = self._trainer, self._checkpoints.read(checkpoint)
        # The Trainer only warns of weights that it has not found.
        if state["checksum"] != checksum(self._models.trained, self._ranks):
            raise MaskingError(
                f"the weights of {str(checkpoint)!r} have not been loaded as they were saved",
                "resume with the releases of Transformers and PEFT that wrote it",
            )
        if self._options.objective is not None:
            self._options.objective.load_state_dict(state["objective"])
        self._summary.load_state_dict(state["summary"])
        self._tokens = TokenLog(**state["tokens"])
        groups = trainer.first_groups
        guards.restore_rates(trainer.optimizer, [trainer.lr_scheduler], [g["lr"] for g in groups])
        for group, first in zip(trainer.optimizer.param_groups, groups, strict=True):
            group["weight_decay"] = first["weight_decay"]  # It may have been divided by the rate.

    def _keep_completions(self, step: int, loader: str) -> None:
        objective, name = self._options.objective, self.config["run_name"]
        if objective is not None and (table := keep_completions(objective, step, name, loader)):
            print(f"completions/{loader}", *table[1] * (self._ranks.rank == 0), sep="\n")

    def _trained(self) -> Trained:
        engine, first = self._stepper.engine, next(iter(self.loaders.values()), None)
        return Trained(engine.host, engine.driver, self._step, self.loader, first, self._copy)

    @torch.no_grad()
    def _copy(self) -> tuple[Any, Any]:
        """Build the model again at full precision, and give it the weights that were trained."""
        model, tokenizer = self._models.trained, self._models.trained.tokenizer
        self._stepper.engine.host.reshard()
        copies: list[Any] = []

        def build() -> None:
            changes: dict[str, Any] = {"load_in_4bit": False, "use_flash_attention_2": False}
            attention = self.config["model"].get("attn_implementation")
            changes |= {} if attention == "sdpa" else {"attn_implementation": None}
            copies.append(
                loading.build_model(self.config, tokenizer, torch.device("cpu"), **changes)
            )

        on_rank_zero(build)
        targets = copies[0].state_dict() if copies else {}
        trained = [(name, each) for name, each in model.named_parameters() if each.requires_grad]
        for name, value in trained:
            whole = value.full_tensor() if isinstance(value, DTensor) else value
            if copies:
                targets[name].copy_(whole)
        return next(iter(copies), None), tokenizer


class _Trainer(transformers.Trainer):
    """A Trainer with a Run's loader, gradient and evaluation."""

    def __init__(self, run: Run, model: nn.Module, arguments: Any) -> None:
        self._run = run
        evaluated = run.loaders or None
        super().__init__(model, arguments, eval_dataset=evaluated, callbacks=[run])

    def get_train_dataloader(self) -> Any:
        return self._run.loader

    def get_batch_samples(self, batches: Iterator[Any], *_: Any) -> tuple[list[Any], None]:
        # The loop would run one more step of a run that has ended.
        return [next(batches)] * (not self.control.should_training_stop), None

    def create_optimizer(self, *_: Any) -> Any:
        self.optimizer = build_optimizer(self.model, self._run.config["optimizer"])
        #: The settings of each group, before any checkpoint has replaced them.
        self.first_groups: list[Any] = [
            dict(group, params=None) for group in self.optimizer.param_groups
        ]
        return self.optimizer

    def create_scheduler(self, *args: Any, **named: Any) -> Any:
        scheduler = super().create_scheduler(*args, **named)
        # Composer reads a schedule before it counts a step, so each rate comes one step later.
        factor, *others = scheduler.lr_lambdas
        scheduler.lr_lambdas = [lambda step: factor(max(step - 1, 0))] * (1 + len(others))
        return scheduler

    def training_step(self, model: nn.Module, batch: Any, *_: Any) -> Tensor:
        return torch.tensor(self._run.take_gradient(batch), device=self.args.device)

    def evaluate(self, *_: Any, **__: Any) -> dict[str, float]:
        self.control.should_evaluate = False
        self._report(metrics := self._run.evaluate())
        return metrics

    def log(self, logs: dict[str, float], *_: Any) -> None:
        if "loss" in logs:
            self._report(self._run.log_step(logs["grad_norm"]))

    def save_model(self, output_dir: str, **options: Any) -> None:
        self._run.begin_checkpoint(Path(output_dir))
        # The Trainer would save some weights under their names on the hub, and not load those.
        save = partial(self.model.save_pretrained, save_original_format=False)
        with patched(self.model, save_pretrained=save):
            super().save_model(output_dir, **options)

    def _report(self, logs: dict[str, float]) -> None:
        super().log({**logs})
        self.state.log_history.clear()  # Each checkpoint would hold it all.
