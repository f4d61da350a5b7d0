"""`composer-masking check`: read the YAML, and start the ranks. This imports none of the stack."""

import tempfile
from functools import partial
from pathlib import Path
from typing import Any

from composer_masking.audit.report import CheckReport, CheckRequest
from composer_masking.audit.yamls.precheck import precheck_before_imports
from composer_masking.audit.yamls.reading import read_config, the_trainer
from composer_masking.errors import MaskingWarning
from composer_masking.launch import run_on_ranks
from composer_masking.lookup import beside
from composer_masking.terminal import quietly


def run_check(request: CheckRequest) -> CheckReport:
    config = read_config(request.path, request.overrides)
    with quietly(), beside(request.path):
        precheck_before_imports(config, "check")
    with tempfile.TemporaryDirectory() as folder:
        arguments = request, config, Path(folder)
        if request.world_size == 1:
            return _check_on_this_rank(*arguments)
        work = partial(_check_on_this_rank, *arguments)
        return run_on_ranks(request.world_size, work, if_one_dies="try --shrink or --rows")


def _check_on_this_rank(
    request: CheckRequest, config: dict[str, Any], scratch: Path
) -> CheckReport:
    with quietly() as caught, beside(request.path):
        if the_trainer() == "composer":
            from composer_masking.hosts.composer.check import building

            report = building.build_and_check(request, config, scratch)
        else:
            from composer_masking.hosts.transformers.training import checking

            report = checking.build_and_check(request, config)
    warnings = (each.message for each in caught)
    about_keys = (each for each in warnings if isinstance(each, MaskingWarning) and each.key)
    report.notes += dict.fromkeys(map(str, about_keys))
    return report
