"""Traces one kernel into a cubin and its manifest entry. Needs no GPU.

A kernel's module defines a class `Kernel`, made from a specialization and its tuning. Its `Arguments` is a tree of
dataclasses whose leaves become the parameters, and its `run` is traced with that tree.
"""

from __future__ import annotations

import hashlib
import importlib
import inspect
import re
import tempfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import astuple
from pathlib import Path
from typing import Any, get_type_hints

from cutlass import BFloat16, Float32, GridConstant, Int32, Int64, cute
from cutlass.experimental.cuda import tensor_map as dsl_maps

from build_kernels.attention.changes import Custom, General
from build_kernels.attention.lists import Sparse
from build_kernels.attention.variants import Applied, aux_tree
from build_kernels.compiler.built import Built
from build_kernels.device.shared import LINE
from build_kernels.device.target import tracing_for
from build_kernels.device.tma import TensorMap
from build_kernels.device.tracing import Pointer, ptx
from build_kernels.tuning import KINDS, tuning_for
from build_kernels.variant import Variant
from fmha_runtime.packs.manifest import AXES, PARAMETER_BYTES, Kernel, Parameter, Spec

_LEAVES: dict[Any, Any] = {
    TensorMap: "tensor_map",
    Pointer: "pointer",
    Int32: "int32",
    Int64: "int64",
    Float32: "float32",
}
_DSL_TYPES = {
    "tensor_map": GridConstant[dsl_maps.TensorMap],
    "pointer": Int64,
    "int32": Int32,
    "int64": Int64,
    "float32": Float32,
}


def compile_kernel(spec: Spec, overrides: Mapping[str, Any] | None = None, variant: Variant | None = None) -> Built:
    tuning = tuning_for(spec, overrides or {})
    source = importlib.import_module(KINDS[spec.kind].modules[spec.arch]).Kernel(spec, tuning)
    trees = [
        source.Arguments,
        *[General] * spec.general,
        *[Sparse] * spec.sparse,
        *([aux_tree(variant)] if variant else []),
    ]
    declared = [parameter for tree in trees for parameter in _parameters(source, tree, "")]
    zeros = getattr(source, "always_zero", ())  # such integers are no parameters, and the code behind them is dropped
    parameters = tuple(parameter for parameter in declared if parameter.name not in zeros)

    def body(*leaves: Any) -> None:
        given = iter(leaves)
        remaining = (Int32(0) if parameter.name in zeros else next(given) for parameter in declared)
        arguments, *others = (_grow(tree, remaining) for tree in trees)
        by_type = {type(other): other for other in others}
        custom = Custom(Applied.of(variant, others[-1]) if variant else None, by_type.get(General), by_type.get(Sparse))
        with tracing_for(spec.arch):
            source.run(arguments, *[custom] * KINDS[spec.kind].takes_variants)

    name = re.sub(r"[^0-9A-Za-z]+", "_", "_".join(["fmha", *(str(part) for part in astuple(spec) if part)]))
    with tempfile.TemporaryDirectory() as folder:
        options = f"--gpu-arch {spec.arch} --divmod-semantics=legacy --keep-cubin --keep-ptx --dump-dir '{folder}'"
        plain_compiler = cute.compile[cute.DisableCuteExtCompile]  # the extension's passes only take time
        built = plain_compiler(_launcher(source, body, parameters, name), Int64(0), options=options)
        cubin = next(Path(folder).glob("*.cubin")).read_bytes()
        text = next(Path(folder).glob("*.ptx")).read_text().rstrip("\0")
    kernel = Kernel(
        spec=spec,
        symbol=next(iter(built.kernel_info)),
        file=f"{name}.cubin",
        size=len(cubin),
        sha256=hashlib.sha256(cubin).hexdigest(),
        threads=source.threads,
        cluster=source.cluster,
        shared_bytes=source.shared_bytes,
        tile_q=source.tile_q,
        tile_k=source.tile_k,
        parameters=parameters,
        waits_for_predecessor="griddepcontrol.wait" in text,
        aux_dtypes=variant.aux_dtypes if variant else (),
        aux_ranks=variant.aux_ranks if variant else (),
        group_rows=getattr(source, "group_rows", 0),
        blocks_per_sm=_blocks_per_sm(source),
    )
    return Built(kernel, cubin, text)


def _blocks_per_sm(source: Any) -> int:
    return getattr(source, "blocks_per_sm", 1)


def _parameters(source: Any, tree: Any, prefix: str) -> Iterator[Parameter]:
    for field, annotation in get_type_hints(tree, include_extras=True).items():
        name, kind = prefix + field, _LEAVES.get(annotation)
        if kind is None:
            yield from _parameters(source, annotation, name + ".")
        elif annotation is TensorMap:
            tile = source.tiles[name]
            box = (tile.panel_columns, tile.rows, tile.rows, 1)
            yield Parameter(name, kind, PARAMETER_BYTES[kind], axes=AXES, box=box, swizzle=LINE)
        else:
            yield Parameter(name, kind, PARAMETER_BYTES[kind])


def _grow(tree: Any, leaves: Iterator[Any]) -> Any:
    if tree is TensorMap:
        return TensorMap(_used(next(leaves).get_ptr().toint()))
    if tree in _LEAVES:
        return _used(next(leaves))
    return tree(*(_grow(kind, leaves) for kind in get_type_hints(tree, include_extras=True).values()))


def _used(value: Any) -> Any:
    """The tracer drops a parameter that nothing reads."""
    ptx("", value)
    return value


def _launcher(source: Any, body: Callable[..., None], parameters: tuple[Parameter, ...], name: str) -> Any:
    """Host code that is traced and never run."""
    positional = inspect.Parameter.POSITIONAL_OR_KEYWORD
    declared = [inspect.Parameter(f"p{i}", positional, annotation=_DSL_TYPES[p.kind]) for i, p in enumerate(parameters)]
    vars(body)["__signature__"] = inspect.Signature(declared)
    kernel = cute.kernel(preprocess=False)(body)
    kernel.set_name_prefix(name, remove_cutlass_symbol=True, keep_mangled_name=False)

    def launch(seed: Int64) -> None:
        values = [_placeholder(parameter, seed + 16 * i) for i, parameter in enumerate(parameters)]
        cluster = {"cluster": (source.cluster, 1, 1)} if source.cluster > 1 else {}
        blocks = Int32(seed) * source.cluster  # the compiler would fold a constant into the kernel
        shape: dict[str, Any] = {"grid": (blocks, 1, 1), "block": (source.threads, 1, 1), **cluster}
        shape |= {"preferred_smem_carveout": 100}  # or the DSL looks for a GPU to work it out from
        kernel(*values).launch(**shape, smem=source.shared_bytes, min_blocks_per_mp=_blocks_per_sm(source))

    return cute.jit(preprocess=False)(launch)


def _placeholder(parameter: Parameter, seed: Int64) -> Any:
    """The tracer merges parameters that are given the same value, so each gets its own."""
    if parameter.kind == "tensor_map":
        return dsl_maps.create_tensor_map_tiled(seed, BFloat16, [64, 64], [8], [64, 64])
    return _DSL_TYPES[parameter.kind](seed)
