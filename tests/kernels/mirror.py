"""Puts NumPy arrays on the device with their strides and surroundings, and sees what a call changed there."""

import numpy as np

import fmha_runtime as fmha

WRITTEN = ("out", "lse", "workspace")


def _bytes(array):
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def same_bytes(a, b):
    return a.shape == b.shape and np.array_equal(_bytes(a), _bytes(b))


def _allocation(view):
    """The bytes of the array that owns a view's memory."""
    while isinstance(view.base, np.ndarray):
        view = view.base
    return view.ravel("K").view(np.uint8)


class Mirror:
    def __init__(self):
        self._allocations = {}
        self._written = []

    def place(self, view, name, *, writable=False):
        """Views of one host array become views of one device array."""
        host = _allocation(view)
        if host.ctypes.data not in self._allocations:
            self._allocations[host.ctypes.data] = name, host, fmha.DeviceArray.from_numpy(host)
        offset = view.ctypes.data - host.ctypes.data if view.size else 0
        if writable and view.size:
            self._written.append((view, host.ctypes.data, offset))
        address = self._allocations[host.ctypes.data][2].address + offset
        strides = [stride // view.itemsize for stride in view.strides] if view.size else None
        return fmha.DeviceArray.from_pointer(address, view.shape, view.dtype, strides)

    def place_all(self, arguments):
        def placed(name, value):
            if name == "aux":
                return tuple(self.place(array, name) for array in value)
            return self.place(value, name, writable=name in WRITTEN) if isinstance(value, np.ndarray) else value

        return {name: placed(name, value) for name, value in arguments.items()}

    def settle(self):
        """Copies the writable views back. Fails if any other byte changed: an input, a canary, or a gap in a view."""
        after = {key: device.numpy() for key, (_, _, device) in self._allocations.items()}
        for view, key, offset in self._written:
            bits = view.view(f"u{view.itemsize}")
            bits[...] = np.ndarray(bits.shape, bits.dtype, after[key], offset, bits.strides)
        for key, (name, host, _) in self._allocations.items():
            changed = np.flatnonzero(host != after[key])
            assert not len(changed), f"{len(changed)} stray bytes in or around {name}, from {changed[0]} of {len(host)}"
