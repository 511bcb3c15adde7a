"""Everything that the runtime raises."""


class FmhaError(Exception):
    """Base of all errors."""


class ArgumentError(FmhaError, ValueError):
    """An argument's shape, strides, address, device or value is unusable. Nothing was launched."""


class ArgumentTypeError(FmhaError, TypeError):
    """An argument's Python type or dtype is unusable. Nothing was launched."""


class MissingKernelError(FmhaError):
    """No installed kernel serves the call on this card. Nothing was launched."""


class PackError(FmhaError):
    """A pack's manifest or one of its cubins is missing or damaged."""


class DriverError(FmhaError):
    """There is no usable CUDA driver or device, or a driver call failed."""
