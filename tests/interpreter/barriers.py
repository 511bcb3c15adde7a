"""Named barriers, the cluster's barrier, and mbarriers."""

from .decode import Wait, decodes
from .errors import Fault


class Barrier:
    """Counts warps. One with no count waits for all of `warps` that have not exited."""

    def __init__(self, name, warps):
        self.name, self.warps = name, warps
        self.count, self.arrived, self.generation = None, [], 0

    def arrive(self, warp, count=None):
        if self.arrived and count != self.count:
            raise Fault(f"warps disagree on the count of {self.name}: {self.count} warps, then {count}")
        self.count = count
        self.arrived.append(warp)
        warp.tickets[self] = self.generation
        warp.last_poll = None
        self.settle()

    def settle(self):
        if self.arrived and len(self.arrived) >= self._expected():
            self.arrived, self.generation = [], self.generation + 1

    def wait(self, warp):
        ticket = warp.tickets[self]
        return Wait(lambda: self.generation > ticket, self._describe) if self.generation == ticket else None

    def _expected(self):
        return self.count or sum(bool(warp.live) for warp in self.warps)

    def _describe(self):
        return f"{self.name}, which has {32 * len(self.arrived)} of {32 * self._expected()} threads"


@decodes(r"bar(?:rier)?(?:\.cta)?\.(sync|arrive)(?:\.aligned)?", converged=True, signals=True)
def _named_barrier(site, action):
    number, *count = (site.source(operand, "u32") for operand in site.operands)

    def barrier(warp, lanes):
        if (index := number.uniform(warp, lanes)) >= 16:
            raise Fault(f"there is no barrier {index}")
        return warp.block.barriers[index]

    def arrive(warp, lanes):
        threads = count[0].uniform(warp, lanes) if count else None
        if count and (threads == 0 or threads % 32):
            raise Fault(f"a barrier cannot count {threads} threads")
        warp.publish()
        barrier(warp, lanes).arrive(warp, threads and threads // 32)

    return arrive if action == "arrive" else (arrive, lambda warp, lanes: barrier(warp, lanes).wait(warp))


@decodes(r"barrier\.cluster\.(arrive|wait)(?:\.release|\.relaxed|\.acquire|\.aligned)*", converged=True, signals=True)
def _cluster_barrier(site, action):
    def arrive(warp, lanes):
        warp.publish()
        warp.block.cluster.barrier.arrive(warp)

    return arrive if action == "arrive" else lambda warp, lanes: warp.block.cluster.barrier.wait(warp)


class MBarrier:
    def __init__(self, offset, count):
        if not 0 < count < 1 << 20:
            raise Fault(f"an mbarrier cannot count {count} arrivals")
        self.offset, self.count, self.pending, self.bytes, self.phase = offset, count, count, 0, 0

    def update(self, arrivals=0, expected_bytes=0):
        """Bytes that have landed are negative."""
        self.pending -= arrivals
        self.bytes += expected_bytes
        if self.pending < 0 or abs(self.bytes) >= 1 << 20:
            raise Fault(f"overflow of {self}")
        if self.pending == 0 and self.bytes == 0:
            self.pending, self.phase = self.count, self.phase + 1

    def __str__(self):
        lacks = f"{self.pending} of {self.count} arrivals and {self.bytes} bytes"
        return f"the mbarrier at {self.offset:#x}, whose phase {self.phase} lacks {lacks}"


def find_mbarrier(block, address, anywhere=False):
    owner, offset = block.resolve(address, anywhere)
    if offset not in owner.mbarriers:
        raise Fault(f"no mbarrier has been initialised at {offset:#x} of {owner}")
    return owner.mbarriers[offset]


_QUALIFIERS = r"(?:\.(?:release|acquire|relaxed|cta|cluster|shared|shared::cta|shared::cluster))*\.b64"


@decodes(rf"mbarrier\.init{_QUALIFIERS}")
def _initialise(site):
    pointer, count = site.pointer(site.operands[0]), site.source(site.operands[1], "u32")

    def execute(warp, lanes):
        for lane in lanes.tolist():
            block, offset = warp.block.resolve(pointer.at(warp, lane))
            if offset % 8 or offset + 8 > block.shared.size:
                raise Fault(f"an mbarrier cannot be at {offset:#x}")
            block.mbarriers[offset] = MBarrier(offset, count.at(warp, lane))

    return execute


@decodes(rf"mbarrier(\.arrive)?(\.expect_tx)?{_QUALIFIERS}", signals=True)
def _arrive(site, arrives, expects):
    address, *rest = site.operands[1:] if arrives else site.operands
    pointer, amount = site.pointer(address), site.source(rest[0] if rest else 1, "u32")
    anywhere = "shared::cluster" in site.parts

    def execute(warp, lanes):
        warp.publish()
        warp.last_poll = None
        for lane in lanes.tolist():
            barrier, value = find_mbarrier(warp.block, pointer.at(warp, lane), anywhere), amount.at(warp, lane)
            barrier.update(*((1 if arrives else 0, value) if expects else (value, 0)))

    return execute


@decodes(rf"mbarrier\.(?:try|test)_wait\.parity{_QUALIFIERS}")
def _poll(site):
    done, pointer = site.target(site.operands[0], "pred"), site.pointer(site.operands[1])
    parity = site.source(site.operands[2], "u32")

    def execute(warp, lanes):
        barrier, awaited = find_mbarrier(warp.block, pointer.uniform(warp, lanes)), parity.uniform(warp, lanes) & 1
        if barrier.phase & 1 != awaited:
            warp.last_poll = None
        elif warp.is_spinning((barrier, barrier.phase)):
            return Wait(lambda: barrier.phase & 1 != awaited, barrier.__str__)
        done.put(warp, lanes, barrier.phase & 1 != awaited)

    return execute
