"""Each part of a package imports only from those before it."""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]

# Parts in one string are side by side, and never import each other.
STAGES = {
    "fmha_runtime": [
        *("errors", "dtypes", "packs", "problem", "recipes", "gpu", "arrays", "api", "__init__", "torch jax"),
        *("engines", "flash_attn flash_attn_interface transformers vllm sglang", "commands", "__main__"),
    ],
    "build_kernels": [
        *("__init__", "expressions", "variant", "limits", "device", "attention", "feeds", "small"),
        *("ampere hopper blackwell", "tuning", "lists", "compiler", "packing", "command hook"),
    ],
}
ACROSS = {
    "fmha_runtime": {("commands", "command")},
    "build_kernels": {(None, "errors"), (None, "dtypes"), (None, "packs")},
}
"""Who may import which part of the other package. None is anyone."""


def parts(package):
    found = {path.relative_to(ROOT / package).parts[0] for path in (ROOT / package).rglob("*.py")}
    return {name.removesuffix(".py") for name in found}


def imports(path):
    """The dotted names that a file imports, at its top or in a function."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("package", STAGES)
def test_every_part_has_a_stage(package):
    assert parts(package) == {part for stage in STAGES[package] for part in stage.split()}


@pytest.mark.parametrize("package", STAGES)
def test_imports_go_one_way(package):
    ranks = {part: rank for rank, stage in enumerate(STAGES[package]) for part in stage.split()}
    for path in (ROOT / package).rglob("*.py"):
        own = path.relative_to(ROOT / package).parts[0].removesuffix(".py")
        for name in imports(path):
            top, part, *_ = [*name.split("."), "__init__"]
            if top == package:
                part = part if part in ranks else "__init__"
                assert part == own or ranks[part] < ranks[own], f"{path} imports {name}"
            elif top in STAGES:
                assert {(own, part), (None, part)} & ACROSS[package], f"{path} imports {name}"


def test_the_mathematics_knows_no_tensor_map():
    for path in (ROOT / "build_kernels" / "attention").rglob("*.py"):
        assert not [name for name in imports(path) if name.startswith("build_kernels.device.tma")], path
