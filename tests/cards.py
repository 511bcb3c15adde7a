"""The cards that tests run as, in the interpreter or by proxy on a Hopper GPU."""

import os
import re
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

from fmha_runtime.api import cache
from fmha_runtime.gpu import driver
from fmha_runtime.packs import catalog
from tests.interpreter.cards import shared_bytes

CAPABILITIES = {"a100": (8, 0), "ada": (8, 9), "hopper": (9, 0), "blackwell": (10, 0), "rtx50": (12, 0)}
AMPERE_FAMILY = ("a100", "ada", "rtx50")

CHOSEN = os.environ.get("FMHA_AOT_TEST_CARD")
"""The one card that every test runs as."""
assert CHOSEN is None or CHOSEN in CAPABILITIES, f"FMHA_AOT_TEST_CARD is one of {', '.join(CAPABILITIES)}"


@contextmanager
def by_proxy(name):
    """The GPU passes for another card. Its driver assembles, for itself, the PTX that each cubin was made from."""
    gpu, capability, read = driver.device(), CAPABILITIES[name], catalog.Pack.cubin
    card = replace(gpu.card, capability=capability, shared_bytes=shared_bytes(capability))

    def text(pack, kernel):
        read(pack, kernel)
        ptx = (pack.folder / kernel.file).with_suffix(".ptx").read_text()
        return re.sub(r"\.target sm_1\w+", ".target sm_90", ptx).encode() + b"\0"

    with mock.patch.object(gpu, "card", card), mock.patch.object(catalog.Pack, "cubin", text):
        cache.forget()
        try:
            yield
        finally:
            cache.forget()
