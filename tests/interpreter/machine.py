"""Runs a launch: admits blocks, chooses which warp goes next, and lands asynchronous work as late as it can."""

import random

import numpy as np

from . import access, bulk, cards, chunks, control, mma, tcgen05, wgmma  # noqa: F401 (they register their instructions)
from .block import Block
from .decode import decode
from .errors import Deadlock, Fault, Unsupported, require

USUAL_RESIDENT_BLOCKS, MOST_RESIDENT_BLOCKS = 2, 132
RESHUFFLE_CHANCE = 0.05
PARAMETERS_START = 0x7D00_0000_0000


class Launch:
    """A kernel's PTX on a grid along x. `seed` chooses how warps and asynchronous work interleave.

    Given a `capability`, it is held to what such a card has.
    """

    def __init__(self, text, memory, parameters, blocks, threads, shared_bytes, cluster=1, seed=0, capability=None):
        program, self.steps = decode(text)
        self.program, self.memory = program, memory
        self.blocks, self.threads, self.shared_bytes = blocks, threads, shared_bytes
        require(program.sizes == list(map(len, parameters)), f"the kernel's parameters have sizes {program.sizes}")
        require(0 < threads == program.directives.get("reqntid", threads) <= 1024, f"{threads} threads are refused")
        require(threads % 32 == 0, "a block ends in a part of a warp", Unsupported)
        require(blocks > 0 and blocks % cluster == 0, f"{blocks} blocks do not make clusters of {cluster}")
        room = cards.shared_bytes(capability)
        lacking = {opcode for opcode in program.opcodes if capability and not cards.has(capability, opcode)}
        require(shared_bytes <= room, f"a block cannot have {shared_bytes} bytes of shared memory")
        require(not lacking, f"compute capability {capability} lacks {sorted(lacking)}")
        addresses = {name: PARAMETERS_START + offset for name, offset in program.offsets.items()}
        self.parameter_at = dict(zip(addresses.values(), parameters, strict=True))
        values = {f"*{name}": int.from_bytes(self.parameter_at[at][:8], "little") for name, at in addresses.items()}
        self.symbols = addresses | values
        self.overlaps = "griddepcontrol.wait" in program.opcodes
        self.random, self.warps, self.resident = random.Random(seed), [], 0
        self.unstarted = [range(first, first + cluster) for first in reversed(range(0, blocks, cluster))]
        self.in_flight = []  # functions that complete asynchronous work, in any order
        self.unwritten = {}  # the bulk stores that no thread has waited for, and whether each adds

    @np.errstate(all="ignore")
    def run(self):
        """The first warp that can run does, in an order that is reshuffled now and then: so some get far ahead."""
        while self.warps or self.unstarted:
            if self.unstarted and self.resident < USUAL_RESIDENT_BLOCKS:
                self._admit()
            if self.random.random() < RESHUFFLE_CHANCE:
                self.random.shuffle(self.warps)
                if self.in_flight and self.random.random() < RESHUFFLE_CHANCE:
                    self._land()
            if warp := next((warp for warp in self.warps if warp.wait is None or warp.wait.ready()), None):
                self._advance(warp)
            elif self.in_flight:
                self._land()
            elif self.unstarted and self.resident < MOST_RESIDENT_BLOCKS:  # a warp may be spinning on a later block
                self._admit()
            else:
                self.warps.sort(key=lambda warp: (warp.block.index, warp.index))
                raise Deadlock("\n".join(f"{warp} waits for {warp.wait.reason}" for warp in self.warps))
        while self.in_flight:  # a commit that no one waited for
            self._land()
        for copy, adds in self.unwritten.items():
            copy.store(adds)

    def _admit(self):
        cluster = []
        for index in self.unstarted.pop():
            self.warps += Block(self, index, cluster).warps
        self.resident += len(cluster)
        self.random.shuffle(self.warps)

    def _land(self):
        self.in_flight.pop(self.random.randrange(len(self.in_flight)))()

    def _advance(self, warp):
        try:
            warp.wait = next(warp.running)
        except StopIteration:
            self.warps.remove(warp)
        except Fault as fault:
            raise type(fault)(f"{warp}: {fault}") from None
