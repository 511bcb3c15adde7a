"""The cards that tests run as, in the interpreter or by proxy on a Hopper GPU."""

import os
import re
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

from fmha_runtime.api import cache
from fmha_runtime.gpu import driver
from fmha_runtime.packs import catalog
from fmha_runtime.packs.cards import TARGETS, arch_for, preferred_family
from tests.interpreter.cards import shared_bytes

CAPABILITIES = {"a100": (8, 0), "ada": (8, 9), "hopper": (9, 0), "blackwell": (10, 0), "rtx50": (12, 0)}

CHOSEN = os.environ.get("FMHA_AOT_TEST_CARD")
"""The one card that every test runs as."""
assert CHOSEN is None or CHOSEN in CAPABILITIES, f"FMHA_AOT_TEST_CARD is one of {', '.join(CAPABILITIES)}"


def target(name):
    """That of the tests' variants. Blackwell's own family has no backward pass."""
    arch = arch_for(CAPABILITIES[name])
    return ((preferred_family() == "ampere" or name == "blackwell") and TARGETS[arch].twin) or arch


@contextmanager
def changed(**facts):
    """Planning takes the card to be otherwise."""
    gpu = driver.device()
    with mock.patch.object(gpu, "card", replace(gpu.card, **facts)):
        cache.forget()
        try:
            yield
        finally:
            cache.forget()


@contextmanager
def by_proxy(name):
    """The GPU passes for another card. Its driver assembles, for itself, the PTX that each cubin was made from."""
    capability, read = CAPABILITIES[name], catalog.Pack.cubin

    def text(pack, kernel):
        read(pack, kernel)
        ptx = (pack.folder / kernel.file).with_suffix(".ptx").read_text()
        return re.sub(r"\.target sm_1\w+", ".target sm_90", ptx).encode() + b"\0"

    facts = {"capability": capability, "shared_bytes": shared_bytes(capability)}
    with changed(**facts), mock.patch.object(catalog.Pack, "cubin", text):
        yield
