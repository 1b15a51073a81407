"""Gluon's functions whose names differ between the releases of Triton."""

from triton.experimental.gluon.language.nvidia.blackwell import async_copy, tma

from .._threads import sync_threads

#: The warps of one role meet.
sync_role = sync_threads
#: Triton 3.8 renamed these, and in 3.9 the old names raise.
cp_async = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared
tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
