"""Options in the forms in which reports print them and other libraries return them."""

import inspect
import shlex
from dataclasses import fields
from pathlib import Path

import numpy as np
import pytest

import vit_deploy
from vit_deploy.cli import main
from vit_deploy.engine.builder import batch_profile
from vit_deploy.pipeline.arguments import ExportArguments, export_command, flags
from vit_deploy.pipeline.options import compute_capabilities, select_layers


def test_a_range_of_layers():
    layers = [f"blocks.{index}.{name}" for index in range(24) for name in ("norm1", "mlp.fc1")]
    assert select_layers("", ["blocks.[9-11].mlp"], layers) == {f"blocks.{index}.mlp.fc1" for index in (9, 10, 11)}
    assert len(select_layers("", ["blocks.[0-23]"], layers)) == 48


@pytest.mark.parametrize(
    ("given", "expected"),
    [(89, ["89"]), (8.9, ["8.9"]), ((8, 9), ["8.9"]), ((89, 120), ["89", "120"]), ([8.9, "12.0"], ["8.9", "12.0"])],
)
def test_a_compute_capability(given, expected):
    assert compute_capabilities(given) == expected


def test_numpys_whole_numbers():
    profile = batch_profile(np.int64(16), np.int32(2))
    assert (profile.max, profile.opt, type(profile.max)) == (16, 2, int)


def test_a_printed_command_carries_every_option():
    examples = {Path: Path("a b"), int: 3, float: 0.75, str: "it's", bool: True}
    given = {}
    for name, flag in flags(ExportArguments).items():
        value = flag.choices[-1] if flag.choices else examples.get(flag.type, {"mean": 0.5})
        given[name] = (value, value) if flag.repeatable else value
    given["class_names"] = {"species": Path("a b"), "age": Path("c")}
    words = shlex.split(export_command(ExportArguments(**given)))
    parsed = main.get_command(None, "export").make_context("export", words[2:]).params
    assert {field.name: parsed[field.name] for field in fields(ExportArguments)} == given


def test_a_printed_command_leaves_out_defaults_and_names_what_cannot_be_typed():
    arguments = ExportArguments(object(), weights={"a": 1}, merge_tokens=(0, 8), token_block=0, input="uint8")
    expected = "vit-deploy export --model MODEL --weights WEIGHTS --token-block 0 --merge-tokens 0,8"
    assert export_command(arguments) == expected


def test_help_explains_each_argument():
    assert "min_cosine: The least mean cosine" in inspect.getdoc(vit_deploy.tune)
    assert inspect.signature(vit_deploy.export).parameters["precision"].annotation == str | None
