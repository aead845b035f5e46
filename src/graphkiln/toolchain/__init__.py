"""Build options and ABI checks, in pure Python.

CMake and nox import this as the top-level package `toolchain`, before the rest of Graphkiln can be
imported. So only `installation`, which serves a finished install, may import from outside it.
"""
