"""Attention for JAX, under `jit`, `grad`, `vmap` and `shard_map`. Kernels run on XLA's stream and in XLA's buffers."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from numbers import Real
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.experimental.buffer_callback import buffer_callback

from fmha_runtime.api import backward, forward, merge
from fmha_runtime.api.plans import Plan
from fmha_runtime.arrays import dlpack
from fmha_runtime.arrays.device_array import DeviceArray
from fmha_runtime.dtypes import dtype_name
from fmha_runtime.errors import ArgumentError, ArgumentTypeError
from fmha_runtime.problem.layout import Layout, row_major
from fmha_runtime.problem.merge import merge_problem, part_names
from fmha_runtime.problem.options import (
    AUX,
    DIFFERENTIABLE,
    OPTIONS,
    WITHOUT_BACKWARD,
    Form,
    Option,
    Pass,
    descale,
    options_of,
    read_settings,
    spread,
)

__all__ = ["attention", "merge_states"]

Arrays = dict[str, Any]
Settings = tuple[tuple[str, Any], ...]
"""The options that are not arrays, as names and values. They are fixed when a call is traced."""

_OPTIONS, _OF_BACKWARD = options_of(Pass.FORWARD), options_of(Pass.BACKWARD)
_ARRAYS = {name for name, option in _OPTIONS.items() if option.form is Form.INPUT}
_SETTINGS = {name for name, option in _OPTIONS.items() if option.form in (Form.SETTING, Form.SIZE)}
_WANTS_DBIAS = "return_dbias"
"""Among what is kept for the backward pass, only its name counts."""
_BY_SEQUENCE = {option.name for option in OPTIONS if option.is_by_sequence}


def attention(
    q: jax.Array, k: jax.Array, v: jax.Array, *, dropout_key: Any = None, deterministic: bool = False, **options: Any
) -> Any:
    """`fmha_runtime.attention`, with gradients from `out` and `lse` to `q`, `k`, `v`, `sinks` and `bias`.

    `dropout_key`, a key of `jax.random`, gives the `dropout_seed`.
    With `deterministic`, the gradients have the same bits on every run. XLA owns memory and streams, so there is no
    `out`, `lse`, `workspace` or `stream`.
    """
    if dropout_key is not None:
        options["dropout_seed"] = jax.random.bits(dropout_key, (2,), jnp.uint32)
    elif options.get("dropout") and options.get("dropout_seed") is None:
        raise ArgumentError("dropout was given without dropout_key, a key of jax.random")
    return_lse = options.pop("return_lse", False)
    options |= {"q": q, "k": k, "v": v, **spread(options.pop("aux", ()))}
    arrays: Arrays = {}
    settings: dict[str, Any] = {"deterministic": deterministic}
    for name, value in options.items():
        if name in _ARRAYS:
            if value is not None or name in ("q", "k", "v"):
                arrays[name] = _array(name, value)
        elif name not in _SETTINGS:
            raise ArgumentTypeError(f"fmha_runtime.jax.attention has no option {name}")
        elif any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(value)):
            raise ArgumentTypeError(f"{name} is a JAX array; need a Python value, which is static under jit")
        else:
            settings[name] = tuple(value) if isinstance(value, list) else value
    for which in (
        Pass.FORWARD,
        Pass.BACKWARD,
    ):  # jit's cache would take an invalid value for a valid one that equals it
        read_settings(which, {name: value for name, value in settings.items() if value is not None})
    out, lse = _attention(tuple(sorted(settings.items())), arrays)
    return (out, lse) if return_lse else out


def merge_states(outs: Sequence[jax.Array], lses: Sequence[jax.Array]) -> tuple[jax.Array, jax.Array]:
    """`fmha_runtime.merge_states`, in operations that XLA fuses and differentiates."""
    merge.check_parts(outs, lses)
    parts = zip((name for names in part_names(len(outs)) for name in names), (*outs, *lses), strict=True)
    merge_problem({name: Layout.of(x.shape, dtype_name(x.dtype)) for name, x in parts}, len(outs))
    stacked = jnp.stack(lses)
    is_empty = jnp.isneginf(stacked)
    has_no_keys = is_empty.all(0)
    stacked = jnp.where(has_no_keys, 0, stacked)  # or the gradient would be NaN
    weights, is_empty = (jnp.swapaxes(x, -1, -2)[..., None] for x in (jax.nn.softmax(stacked, axis=0), is_empty))
    out = (weights * jnp.where(is_empty, 0, jnp.stack([part.astype(jnp.float32) for part in outs]))).sum(0)
    return out.astype(outs[0].dtype), jnp.where(has_no_keys, -jnp.inf, jax.nn.logsumexp(stacked, axis=0))


def _array(name: str, value: Any) -> Any:
    if isinstance(value, Real) and _OPTIONS[name].may_be_number:
        return jnp.float32(descale(value, name))
    if not hasattr(value, "shape"):
        raise ArgumentTypeError(f"{name} is a {type(value).__name__}; need a JAX array")
    return value


@partial(jax.jit, static_argnums=0)
def _attention(settings: Settings, arrays: Arrays) -> tuple[jax.Array, jax.Array]:
    # Under shard_map, an array that is the same on every device gets the sum of their gradients from this cast.
    results: tuple[jax.Array, jax.Array] = _differentiable(settings, _varying_like(arrays, arrays))
    return results


def _varying_like(arrays: Arrays, others: Arrays) -> Arrays:
    """Marks arrays as varying along every manual mesh axis that any of the others varies along."""
    axes = frozenset().union(*(jax.typeof(other).manual_axis_type.varying for other in others.values()))
    missing = {name: tuple(axes - jax.typeof(array).manual_axis_type.varying) for name, array in arrays.items()}
    return {name: jax.lax.pcast(x, missing[name], to="varying") if missing[name] else x for name, x in arrays.items()}


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _differentiable(settings: Settings, arrays: Arrays) -> tuple[jax.Array, jax.Array]:
    results = _FORWARD.call(settings, arrays)
    return results["out"], results["lse"]


def _remember(settings: Settings, primals: Arrays) -> tuple[tuple[jax.Array, jax.Array], Arrays]:
    for name, primal in primals.items():
        if primal.perturbed and name not in DIFFERENTIABLE and jnp.issubdtype(primal.value.dtype, jnp.floating):
            raise ArgumentError(f"{name} needs a gradient, and only q, k, v, sinks and bias get one; use stop_gradient")
    arrays = {name: primal.value for name, primal in primals.items()}
    results = _FORWARD.call(settings, arrays)
    wishes = {_WANTS_DBIAS: None} if "bias" in primals and primals["bias"].perturbed else {}
    return (results["out"], results["lse"]), arrays | results | wishes


def _differentiate(settings: Settings, kept: Arrays, cotangents: tuple[Any, Any]) -> tuple[Arrays]:
    if obstacles := kept.keys() & WITHOUT_BACKWARD:
        raise ArgumentError(f"a call with {min(obstacles)} has no backward pass")
    dout, dlse = cotangents
    arrays = {name: array for name, array in kept.items() if name in _OF_BACKWARD and name != _WANTS_DBIAS}
    arrays["dout"] = jnp.zeros_like(kept["out"]) if isinstance(dout, SymbolicZero) else dout
    if not isinstance(dlse, SymbolicZero):
        arrays["dlse"] = dlse
    gradients = _BACKWARD.call((*settings, (_WANTS_DBIAS, _WANTS_DBIAS in kept)), arrays)
    return ({name: gradients.get(f"d{name}") for name in kept if name in _ARRAYS},)


_differentiable.defvjp(_remember, _differentiate, symbolic_zeros=True)


@dataclass(frozen=True)
class _Pass:
    """The forward or the backward pass, as a function from named arrays to named arrays."""

    plan: Callable[..., Plan]
    results: Callable[[Arrays, Mapping[str, Any]], Arrays]
    """Their shapes and dtypes."""
    options: Mapping[str, Option]
    shared: tuple[str, ...]
    """The arrays that may hold one number for each head when `vmap` joins its calls into one batch."""

    def call(self, settings: Settings, arrays: Arrays) -> Arrays:
        launch = jax.custom_batching.custom_vmap(partial(self._launch, settings))
        launch.def_vmap(partial(self._map, settings))
        results: Arrays = launch(arrays)
        return results

    def _launch(self, settings: Settings, arrays: Arrays) -> Arrays:
        options = {name: value for name, value in settings if name in self.options}
        layouts = {name: (array.shape, array.dtype) for name, array in arrays.items()}

        @cache
        def plan(gpu: int) -> Plan:
            keywords: dict[str, Any] = {name: _placeholder(name, *layout, gpu) for name, layout in layouts.items()}
            if aux := [keywords.pop(name) for name in AUX if name in keywords]:
                keywords["aux"] = aux
            return self.plan(**keywords, **options)

        def run(context: Any, results: Arrays, inputs: Arrays) -> None:
            gpu, addresses = _locate(inputs | results)
            plan(gpu).run(stream=context.stream, **addresses)

        # Planning while tracing refuses bad arguments at once, with an error of their own type.
        scratch = plan(jax.local_devices()[0].local_hardware_id or 0).workspace_bytes
        shapes = self.results(arrays, options) | {"workspace": jax.ShapeDtypeStruct((max(scratch, 16),), jnp.uint8)}
        results = buffer_callback(run, shapes, command_buffer_compatible=True)(arrays)
        del results["workspace"]
        return _varying_like(results, arrays)

    def _map(self, settings: Settings, size: int, batched: tuple[Arrays], arrays: Arrays) -> tuple[Arrays, Arrays]:
        """The rule for `vmap`: one launch over a larger batch where that is the same thing, or else a loop."""
        mapped = {name: array for name, array in arrays.items() if batched[0][name]}
        shared = {name for name in self.shared if name in arrays.keys() - mapped and arrays[name].ndim == 1}
        if size and arrays.keys() - shared <= _BY_SEQUENCE and "k" in mapped and not dict(settings).get("variant"):
            joined = dict(arrays)
            for name in arrays.keys() - shared:
                stacked = mapped[name] if name in mapped else jax.lax.broadcast(arrays[name], (size,))
                joined[name] = jax.lax.collapse(stacked, 0, 2)
            results = self.call(settings, joined)
            results = {name: x.reshape(size, len(x) // size, *x.shape[1:]) for name, x in results.items()}
        else:
            results = jax.lax.map(lambda one: self.call(settings, arrays | one), mapped)
        return results, dict.fromkeys(results, True)


def _placeholder(name: str, shape: tuple[int, ...], dtype: Any, gpu: int) -> DeviceArray:
    try:
        return DeviceArray(0, shape, dtype_name(dtype), row_major(shape), gpu)
    except ArgumentTypeError:
        raise ArgumentTypeError(f"{name} has dtype {dtype}, which no kernel takes") from None


def _locate(buffers: Mapping[str, Any]) -> tuple[int, dict[str, int]]:
    """The GPU that XLA's buffers are on, and their addresses."""
    device_type, gpu = buffers["q"].__dlpack_device__()
    if device_type != dlpack.CUDA:
        raise ArgumentError("JAX is running attention on a device that is no NVIDIA GPU")
    capsules = {name: buffer.__dlpack__() for name, buffer in buffers.items()}
    return gpu, {name: dlpack.unpack(capsule)[0].data for name, capsule in capsules.items()}


def _outputs(arrays: Arrays, options: Mapping[str, Any]) -> Arrays:
    q = arrays["q"]
    *batch, tokens, heads, _ = q.shape
    dtype = jnp.bfloat16 if q.dtype.itemsize == 1 else q.dtype
    return {
        "out": jax.ShapeDtypeStruct((*batch, tokens, heads, arrays["v"].shape[-1]), dtype),
        "lse": jax.ShapeDtypeStruct((*batch, heads, tokens), jnp.float32),
    }


def _gradients(arrays: Arrays, options: Mapping[str, Any]) -> Arrays:
    names = (name for name in DIFFERENTIABLE if name in arrays and (name != "bias" or options[_WANTS_DBIAS]))
    return {f"d{name}": jax.ShapeDtypeStruct(arrays[name].shape, arrays[name].dtype) for name in names}


_FORWARD = _Pass(partial(forward.plan, return_lse=True), _outputs, _OPTIONS, ("alibi_slopes", "sinks"))
_BACKWARD = _Pass(backward.plan_backward, _gradients, _OF_BACKWARD, ("alibi_slopes",))
