"""The key of a kernel: a digest of all that decides its cubin, found without importing the DSL."""

from __future__ import annotations

import ast
import hashlib
import importlib.util
from functools import lru_cache
from pathlib import Path

from build_kernels import tuning
from build_kernels.lists.request import Request
from fmha_runtime.packs import manifest

ROOT = Path(__file__).parents[2]

_COMPILER = "build_kernels.compiler.compile"
_LEFT_OUT = (
    "build_kernels.tuning",  # reaches the key through the module and the tuning that it gives
    "fmha_runtime.packs.manifest",  # through its two versions
    "fmha_runtime.packs.cards",  # through the tuning
    "fmha_runtime.errors",  # changes no cubin
)


def key(request: Request, dsl_version: str) -> str:
    module = tuning.KINDS[request.spec.kind].modules[request.spec.arch]
    settings = (request.spec, request.tuning, request.variant, dsl_version, manifest.FORMAT, manifest.CONVENTION)
    return hashlib.sha256(repr((settings, sorted(texts(module).items()))).encode()).hexdigest()[:12]


def texts(module: str) -> dict[str, str]:
    """The project's source that compiling `module`'s kernel reads, by module."""
    found: dict[str, str] = {}
    pending = [module, _COMPILER]
    while pending:
        name = pending.pop()
        if name not in found and name not in _LEFT_OUT and (path := _path(name)):
            found[name] = path.read_text(encoding="utf-8")
            package = name if path.name == "__init__.py" else name.rpartition(".")[0]
            pending += [package, *_imports(found[name], package)]
    return found


def _path(module: str) -> Path | None:
    """The file of one of the project's modules. The top-level packages hold nothing that is traced."""
    if not module.startswith(("build_kernels.", "fmha_runtime.")):
        return None
    stem = ROOT.joinpath(*module.split("."))
    return next((path for path in (stem / "__init__.py", stem.with_suffix(".py")) if path.is_file()), None)


@lru_cache(maxsize=256)
def _imports(text: str, package: str) -> tuple[str, ...]:
    """Every dotted name that a module imports. Not all are modules."""
    try:
        nodes = list(ast.walk(ast.parse(text)))
    except SyntaxError:
        return ()  # compiling reports it, for just the kernels that import this module
    names: list[str] = []
    for node in nodes:
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            origin = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            names += [origin, *(f"{origin}.{alias.name}" for alias in node.names)]
    return tuple(names)
