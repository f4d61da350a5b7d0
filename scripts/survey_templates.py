"""Load a few conversations under each chat template of a folder, and check what is trained.

    python scripts/survey_templates.py FOLDER [--show]

FOLDER holds NAME.jinja files and tokens.json, which gives for each NAME its `special` and `added`
tokens, its `eos`, and the token that must `stop` an answer. The check shares nothing with the
loader: it asks Transformers for each answer's prompt. The exit status is 1 if any case is wrong.
"""

import argparse
import contextlib
import copy
import itertools
import json
import re
import sys
import tempfile
import warnings
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import transformers

from composer_masking import MaskingError, build_masked_finetuning_loader

OUTCOMES = ("trained", "warned", "refused", "wrong")
PROPERTIES = {"port": {"type": "string", "description": "Its name."}}
FUNCTION = {
    "name": "tides",
    "description": "Look a tide up.",
    "parameters": {"type": "object", "properties": PROPERTIES, "required": ["port"]},
}


def conversations() -> dict[str, dict[str, Any]]:
    """Each text is one word that occurs nowhere else, and starts with Zed."""

    def says(role: str, content: str, **more: Any) -> dict[str, Any]:
        return {"role": role, "content": content, **more}

    def tool_use(**more: Any) -> dict[str, Any]:
        function = {"name": "tides", "arguments": {"port": "Zedport"}}
        call = {"id": "abc123xyz", "type": "function", "function": function}
        calling = says("assistant", "", tool_calls=[call], **more)
        result = says("tool", "Zedresult", tool_call_id=call["id"], name="tides")
        tools = [{"type": "function", "function": FUNCTION}]
        return {"messages": [question, calling, result, answer], "tools": tools}

    question, answer = says("user", "Zedtide?"), says("assistant", "Zedhigh.")
    later = [says("user", "Zedwhen?"), says("assistant", "Zednoon.")]
    return {
        "plain": {"messages": [question, answer]},
        "multi-turn": {"messages": [says("system", "Zedbrief."), question, answer, *later]},
        "reasoning": {"messages": [question, {**answer, "reasoning_content": "Zedmoon."}, *later]},
        "tool": tool_use(),
        "tool, reasoning": tool_use(reasoning_content="Zedmoon."),
    }


def judge(tokenizer: Any, stop: str, row: dict[str, Any], **arguments: Any) -> tuple[str, str]:
    """The outcome, and the loader's message or the fault."""
    arguments["date_string"] = "1 May 2020"  # Or the loader gives today's, as llm-foundry does.
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        (path := Path(folder) / "row.jsonl").write_text(json.dumps(row))
        dataset = {"data_files": str(path), "max_seq_len": 8192, "chat_template_kwargs": arguments}
        dataset["hf_kwargs"] = {"cache_dir": folder}
        try:
            (batch,) = build_masked_finetuning_loader(tokenizer, 1, dataset).dataloader
        except MaskingError as error:
            return "refused", str(error).partition("line 1: ")[2]
    said = "\n".join(str(each.message) for each in caught if "masked_" in str(each.message))
    for fault in faults(tokenizer, stop, row, batch, arguments):
        excuse = {"prompt": "whole prompt", "stop": "teaches a stop"}.get(fault.split()[0])
        if not (excuse and excuse in said):
            return "wrong", fault
    return "warned" if said else "trained", said


def faults(
    tokenizer: Any, stop: str, row: dict[str, Any], batch: Any, arguments: dict[str, Any]
) -> Iterator[str]:
    runs = []
    for tokens, weights in zip(batch["input_ids"].tolist(), batch["loss_mask"], strict=True):
        for is_trained, run in itertools.groupby(enumerate(weights), lambda each: bool(each[1])):
            places = [place for place, _ in run]
            runs += [(tokens[: places[0]], tokens[places[0] : places[-1] + 1])] * is_trained
    answers = [at for at, message in enumerate(row["messages"]) if message["role"] == "assistant"]
    if len(runs) != len(answers):
        yield f"{len(runs)} stretches are trained for {len(answers)} answers"
    for at, (before, trained) in zip(
        answers, sorted(runs, key=_turns_before(tokenizer)), strict=False
    ):
        message, text = row["messages"][at], tokenizer.decode(trained)
        if sorted(re.findall(r"Zed[a-z]+", text)) != sorted(re.findall(r"Zed[a-z]+", str(message))):
            yield f"message {at} trains {text!r}"
        if before not in prompts(tokenizer, row["messages"][:at], row.get("tools"), arguments):
            yield f"prompt of message {at} ends {tokenizer.decode(before[-12:])!r}"
        is_special = trained[-1] in tokenizer.all_special_ids
        if not (is_special and ("tool_calls" in message or stop in text)):
            yield f"stop is missing from {text!r}"


def _turns_before(tokenizer: Any) -> Any:
    return lambda run: len(set(re.findall(r"Zed[a-z]+", tokenizer.decode(run[0]))))


def prompts(tokenizer: Any, messages: Any, tools: Any, arguments: Any) -> Iterator[list[int]]:
    """Inference's, in each form that a server may give a call to the template."""
    for content, spell in itertools.product(("", None), (dict, json.dumps)):
        formed = copy.deepcopy(messages)
        for message in filter(lambda each: "tool_calls" in each, formed):
            message["content"], function = content, message["tool_calls"][0]["function"]
            function["arguments"] = spell(function["arguments"])
        for listed in [tools] if tools else [None, []]:
            with contextlib.suppress(Exception):
                yield tokenizer.apply_chat_template(
                    formed, listed, add_generation_prompt=True, **arguments
                )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--show", action="store_true", help="Print each warning and refusal.")
    options = parser.parse_args()
    base = transformers.AutoTokenizer.from_pretrained(options.tokenizer)
    counts: Counter[tuple[str, str]] = Counter()
    for name, tokens in json.loads((options.folder / "tokens.json").read_text()).items():
        tokenizer = copy.deepcopy(base)
        tokenizer.add_tokens(tokens["added"])
        special = {"eos_token": tokens["eos"], "additional_special_tokens": tokens["special"]}
        tokenizer.add_special_tokens({**special, "bos_token": "<s>"})
        tokenizer.chat_template = (options.folder / f"{name}.jinja").read_text()
        for kind, row in conversations().items():
            outcome, said = judge(tokenizer, tokens["stop"], row)
            if cure := re.search(r"chat_template_kwargs: {(\w+): (\w+)}", said):
                after, still = judge(tokenizer, tokens["stop"], row, **{cure[1]: cure[2] == "true"})
                if after in ("refused", "wrong") or "prompt" in still.replace("of the prompt", ""):
                    outcome, said = "wrong", f"{cure[0]} does not cure it: {still}"
            counts[kind, outcome] += 1
            if outcome == "wrong" or (options.show and said):
                print(f"{name}, {kind}: {outcome}: {said}")
    print(f"{'':16}", *(f"{outcome:>8}" for outcome in OUTCOMES))
    for kind in conversations():
        print(f"{kind:16}", *(f"{counts[kind, outcome]:8}" for outcome in OUTCOMES))
    sys.exit(any(outcome == "wrong" for _, outcome in +counts))


if __name__ == "__main__":
    main()
