"""Stands in for build_kernels/tuning.py in the toy project."""

from dataclasses import dataclass, replace

UNUSED_BY_KERNELS = 1


@dataclass(frozen=True)
class Kind:
    modules: dict
    companions: object = lambda spec: []

    @property
    def sources(self):
        return dict.fromkeys(self.modules, self)


@dataclass(frozen=True)
class Tuning:
    tile_k: int = 128

    def shared_bytes(self, spec):
        return 1024


def prepare(spec):
    return [replace(spec, kind="backward_prepare", head_dim=128, value_dim=128)]


KINDS = {
    "forward": Kind({"sm_90a": "build_kernels.toy.forward"}),
    "decode": Kind({"sm_90a": "build_kernels.toy.forward"}, lambda spec: [replace(spec, kind="combine")]),
    "combine": Kind({"sm_90a": "build_kernels.toy.combine"}),
    "backward": Kind({"sm_90a": "build_kernels.toy.forward"}, prepare),
    "backward_prepare": Kind({"sm_90a": "build_kernels.toy.combine"}),
}


def tuning_for(spec, overrides):
    if spec.arch not in KINDS[spec.kind].modules:
        raise ValueError(f"there is no {spec.kind} kernel for {spec.arch}")
    return replace(Tuning(tile_k=64 if spec.head_dim == 256 else 128), **overrides)
