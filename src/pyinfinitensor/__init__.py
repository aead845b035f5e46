"""InfiniTensor's Python interface, over Graphkiln."""

from pyinfinitensor import backend

__all__ = ["backend"]
