"""What each compute capability has, from the PTX manual's target notes and the programming guide's table of limits."""

import functools
import re

_SHARED_KIB = {(7, 5): 64, (8, 0): 163, (8, 6): 99, (8, 7): 163, (8, 9): 99, (12, 0): 99, (12, 1): 99}

_HAS = {
    r"e4m3": lambda capability: capability >= (8, 9),
    r"^(elect|griddepcontrol|stmatrix|mapa|barrier\.cluster|fence\.(proxy\.async|mbarrier_init)|prefetch\.tensormap)"
    r"|\.bulk|::cluster|^mbarrier\.(try_wait|.*expect_tx)|^(min|max)\.relu|^(add|sub|mul).*\.bf16": (
        lambda capability: capability >= (9, 0)
    ),
    r"^wgmma": lambda capability: capability == (9, 0),
    r"^setmaxnreg": lambda capability: capability >= (9, 0),
    r"^tcgen05": lambda capability: capability[0] == 10,
    r"\.f32x2": lambda capability: capability >= (10, 0),
}


def shared_bytes(capability):
    """The most that a block can have."""
    return _SHARED_KIB.get(capability, 227) << 10


@functools.cache
def has(capability, opcode):
    return all(is_there(capability) for pattern, is_there in _HAS.items() if re.search(pattern, opcode))
