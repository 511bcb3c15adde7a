"""Named barriers, the cluster's barrier, and mbarriers."""

from .decode import instruction
from .errors import Fault, require
from .warp import Wait

_SCOPE = r"\.shared(?:::cta|(::cluster))?\.b64"


class Barrier:
    """Counts warps. With no count, it waits for all of `warps` that have not exited."""

    def __init__(self, name, warps):
        self.name, self.warps, self.count, self.arrived, self.generation = name, warps, None, 0, 0

    def __str__(self):
        return f"{self.name}, which has {32 * self.arrived} of {32 * self._expected()} threads"

    def arrive(self, count=None):
        require(not self.arrived or count == self.count, f"warps disagree on the count of {self.name}")
        self.count, self.arrived, generation = count, self.arrived + 1, self.generation
        self.settle()
        return Wait(lambda: self.generation > generation, self)

    def settle(self):
        if self.arrived and self.arrived >= self._expected():
            self.arrived, self.generation = 0, self.generation + 1

    def _expected(self):
        return self.count or sum(bool(warp.live) for warp in self.warps)


@instruction(r"bar\.(sync|arrive)")
def _named_barrier(warp, action, number, count=None):
    number, threads = warp.uniform(number), count and warp.uniform(count)
    require(0 <= number < 16, f"there is no barrier {number}")
    require(not count or (threads > 0 and threads % 32 == 0), f"a barrier cannot count {threads} threads")
    warp.publish()
    others = warp.block.barriers[number].arrive(threads and threads // 32)
    yield others if action == "sync" else None


@instruction(r"barrier\.cluster\.(arrive|wait)(?:\.aligned)?")
def _cluster_barrier(warp, action):
    if action == "arrive":
        warp.publish()
        warp.cluster_wait = warp.block.cluster[0].cluster_barrier.arrive()
    yield warp.cluster_wait if action == "wait" else None


class MBarrier:
    def __init__(self, address, count):
        self.address, self.count, self.pending, self.bytes, self.phase = address, count, count, 0, 0

    def __str__(self):
        lacks = f"{self.pending} of {self.count} arrivals and {self.bytes} bytes"
        return f"the mbarrier at {self.address:#x}, whose phase {self.phase} lacks {lacks}"

    def update(self, arrivals, expected_bytes):
        """Bytes that have landed are negative."""
        self.pending, self.bytes = self.pending - arrivals, self.bytes + expected_bytes
        if self.pending < 0 or abs(self.bytes) >= 1 << 20:
            raise Fault(f"overflow of {self}")
        if self.pending == 0 and self.bytes == 0:
            self.pending, self.phase = self.count, self.phase + 1


@instruction(r"mbarrier\.init\.shared(?:::cta)?\.b64")
def _initialise(warp, address, count):
    for at, arrivals in ((warp.at(address, lane), warp.at(count, lane)) for lane in warp.each):
        require(at % 8 == 0 and 0 < arrivals < 1 << 20, f"an mbarrier at {at:#x} cannot count {arrivals} arrivals")
        warp.block.shared.view(at, 8)  # checks the bounds
        warp.block.mbarriers[at] = MBarrier(at, arrivals)


@instruction(rf"mbarrier\.arrive(\.expect_tx)?{_SCOPE}")
def _arrive(warp, expects, anywhere, _state, address, amount=None):
    warp.publish()
    for lane in warp.each:
        barrier, value = warp.block.mbarrier(warp.at(address, lane), anywhere), warp.at(amount, lane) if amount else 1
        barrier.update(*(1, value) if expects else (value, 0))
    yield


@instruction(r"mbarrier\.(?:try|test)_wait\.parity\.shared(?:::cta)?\.b64")
def _poll(warp, done, address, parity, _time_limit=None):
    barrier, awaited = warp.block.mbarrier(warp.uniform(address)), warp.uniform(parity) & 1
    if warp.repeats(barrier, barrier.phase, awaited) and barrier.phase & 1 == awaited:
        yield Wait(lambda: barrier.phase & 1 != awaited, barrier)
    warp[done] = barrier.phase & 1 != awaited
