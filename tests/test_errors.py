"""An error is data: its problem and its cure stay apart, on every rank."""

import ast

import pytest
import torch

from composer_masking import MaskingError
from composer_masking.distributed import Ranks, from_every_rank
from composer_masking.launch import run_on_ranks
from tests.support.ranks import is_last_rank
from tests.test_package import SOURCES

TAKE_A_PROBLEM = "MaskingError MaskingWarning NeedsSetting NotFinite BadArgument PastLimit warn"


def problems_with_a_cure_inside(source):
    for node in ast.walk(ast.parse(source)):
        is_a_call = isinstance(node, ast.Call) and node.args
        if is_a_call and ast.unparse(node.func).rpartition(".")[2] in TAKE_A_PROBLEM.split():
            problem = ast.unparse(node.args[0])
            yield from [problem] if "; " in problem or "\\n" in problem else []


def test_no_problem_has_its_cure_inside():
    assert list(problems_with_a_cure_inside("host.warn(f'{key} is off; turn it on')"))
    assert not [each for path in SOURCES for each in problems_with_a_cure_inside(path.read_text())]


def fail():
    raise MaskingError("it is wrong", "mend it")


def parts_of_the_error(how):
    share = {"together": Ranks.world(torch.device("cpu")).together, "objects": from_every_rank}[how]
    with pytest.raises(MaskingError) as raised:
        share(fail if is_last_rank() else tuple)
    return raised.value.problem, raised.value.cure


@pytest.mark.parametrize("how", ["together", "objects"])
def test_another_rank_gets_both_parts(two_ranks, how):
    assert two_ranks.run(parts_of_the_error, how)[0] == ("on rank 1: it is wrong", "mend it")


@pytest.mark.slow
def test_so_does_the_process_that_has_started_the_ranks():
    with pytest.raises(MaskingError) as raised:
        run_on_ranks(2, fail, if_one_dies="")
    assert (raised.value.problem, raised.value.cure) == ("it is wrong", "mend it")
