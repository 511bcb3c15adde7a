"""Runs a launch: admits blocks, chooses which warp goes next, and lands asynchronous work as late as it can."""

import collections
import math
import random

import numpy as np

from . import access, arithmetic, bulk, control, tcgen05, wgmma  # noqa: F401 (they register their instructions)
from .block import Cluster
from .decode import decode
from .errors import Deadlock, Fault, Unsupported
from .shared import START

MOST_SHARED_BYTES = 227 * 1024
MOST_RESIDENT_BLOCKS = 132
USUAL_RESIDENT_BLOCKS = 2
RESHUFFLE_CHANCE = 0.05


def _place(variables, start):
    offsets = {}
    for variable in variables:
        offsets[variable.name] = -(-start // variable.alignment) * variable.alignment
        start = offsets[variable.name] + variable.size
    return offsets, start


def _shape(program, directive, default):
    return (*program.directives.get(directive, default), 1, 1)[:3]


class Launch:
    parameters_start = 0x7D00_0000_0000

    def __init__(self, program, memory, grid, block, shared_bytes, parameters, cluster):
        self.memory, self.grid, self.block = memory, tuple(grid), tuple(block)
        self.steps, self.layout = decode(program)
        self.parameter_addresses, end = _place(program.parameters, self.parameters_start)
        self.shared_offsets, dynamic = _place(sorted(program.shared, key=lambda variable: not variable.size), START)
        self.shared_size = dynamic + shared_bytes
        self.cluster_size = _shape(program, "reqnctapercluster", (cluster,))[0]
        self._check(program, parameters)
        self.parameters = np.zeros(end - self.parameters_start, np.uint8)
        for address, value in zip(self.parameter_addresses.values(), parameters, strict=True):
            self.read(address, len(value))[:] = np.frombuffer(value, np.uint8)
        resident_threads = math.prod(block) * _shape(program, "minnctapersm", (1,))[0]
        self.register_count = _shape(program, "maxnreg", (min(256, 65536 // resident_threads // 8 * 8),))[0]
        self.waits_for_predecessor = any(i.opcode == "griddepcontrol.wait" for i in program.instructions)
        self.in_flight = []  # functions that complete asynchronous work, in any order
        self.unwritten = {}  # its keys complete the bulk stores that no thread has waited for

    def _check(self, program, parameters):
        if (sizes := [len(value) for value in parameters]) != program.parameter_sizes:
            raise Fault(f"the kernel takes parameters of sizes {program.parameter_sizes}, not {sizes}")
        if _shape(program, "reqntid", self.block) != self.block or not 0 < math.prod(self.block) <= 1024:
            raise Fault(f"the kernel cannot run in blocks of {self.block}")
        if _shape(program, "reqnctapercluster", (1,))[1:] != (1, 1):
            raise Unsupported("a cluster must lie along x")
        if min(self.grid) < 1 or max(self.grid[1:]) > 65535 or self.grid[0] % self.cluster_size:
            raise Fault(f"the kernel cannot run in a grid of {self.grid}")
        if self.shared_size - START > MOST_SHARED_BYTES:
            raise Fault(f"a block cannot have {self.shared_size - START} bytes of shared memory")

    def is_parameter(self, address):
        return 0 <= address - self.parameters_start < self.parameters.size

    def read(self, address, nbytes):
        if self.is_parameter(address):
            return self.parameters[address - self.parameters_start :][:nbytes]
        return self.memory.view(address, nbytes)


class Scheduler:
    """The first warp that can run does, in an order that is reshuffled now and then: so some get far ahead."""

    def __init__(self, launch, seed):
        self.launch, self.random, self.warps = launch, random.Random(seed), []
        self.unstarted = collections.deque(range(0, math.prod(launch.grid), launch.cluster_size))
        self.resident = 0

    def run(self):
        while self.warps or self.unstarted:
            if self.unstarted and self.resident < USUAL_RESIDENT_BLOCKS:
                self._admit()
            if self.random.random() < RESHUFFLE_CHANCE:
                self.random.shuffle(self.warps)
                if self.launch.in_flight and self.random.random() < RESHUFFLE_CHANCE:
                    self._land()
            for warp in self.warps:
                if warp.wait is None or warp.wait.ready():
                    self._advance(warp)
                    break
            else:
                self._unblock()
        while self.launch.in_flight:  # a commit that no one waited for
            self._land()
        for write in self.launch.unwritten:
            write()

    def _admit(self):
        self.warps += Cluster(self.launch, self.unstarted.popleft()).warps
        self.resident += self.launch.cluster_size
        self.random.shuffle(self.warps)

    def _land(self):
        self.launch.in_flight.pop(self.random.randrange(len(self.launch.in_flight)))()

    def _advance(self, warp):
        try:
            warp.advance()
            if not warp.live:
                self.warps.remove(warp)
                warp.block.note_exit()
                self.resident -= warp.block.exited
        except Fault as fault:
            raise type(fault)(f"{warp}: {fault}") from None

    def _unblock(self):
        has_room = self.unstarted and self.resident < MOST_RESIDENT_BLOCKS
        if self.launch.in_flight:
            self._land()
        elif has_room and any(warp.wait.on_other_blocks for warp in self.warps):
            self._admit()
        else:
            waiting = sorted(self.warps, key=lambda warp: (warp.block.index, warp.index))
            raise Deadlock("\n".join(["deadlock:", *(f"{warp} waits for {warp.wait.describe()}" for warp in waiting)]))


def launch(program, memory, *, grid, block, shared_bytes, parameters, seed, cluster=1):
    """Runs the kernel to its end, or raises a Fault. `seed` chooses how warps and asynchronous work interleave."""
    with np.errstate(all="ignore"):
        Scheduler(Launch(program, memory, grid, block, shared_bytes, parameters, cluster), seed).run()
