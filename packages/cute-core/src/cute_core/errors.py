"""The errors that cute-core raises besides Python's own."""


class CompileError(RuntimeError):
    """A kernel is not in the cache and cannot be built here."""


class UnsupportedDeviceError(NotImplementedError):
    """There is no GPU, or no kernel for it."""
