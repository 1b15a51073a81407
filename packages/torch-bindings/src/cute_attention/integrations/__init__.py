"""The kernels inside other libraries. Each module imports its own library; this imports none."""

__all__: list[str] = []
