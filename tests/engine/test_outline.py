"""The outlines of docs/architecture.md run as they are written."""

import math
import re
from pathlib import Path

import pytest

from tests.models.test_families import TREE, expected
from tests.objectives.test_on_the_engine import pairs
from tests.support.engine import bare, gradient_of
from tests.support.reference import relative_error
from tests.support.runs import TOLERANCE
from tests.support.tiny import tiny_transformer

PAGE = Path(__file__).parents[2] / "docs/architecture.md"
STEP, OBJECTIVE = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)


def test_a_step():
    exec(STEP, names := {"model": bare("llama"), "batch": TREE})
    right = expected("llama", TREE)
    assert names["plan"].kept_positions > 0
    assert float(names["loss"]) == pytest.approx(right.losses["total"], rel=TOLERANCE)
    assert relative_error(gradient_of(names["model"]), right.gradient) <= TOLERANCE


def test_a_step_of_an_objective():
    model, reference = (tiny_transformer("llama", vocab_size=258) for _ in range(2))
    exec(OBJECTIVE, names := {"model": model, "reference": reference, "batch": pairs(range(4))})
    assert names["logs"]["preference/loss"] == pytest.approx(math.log(2))
    assert gradient_of(model).norm() > 0
