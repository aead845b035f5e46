"""The errors that Graphkiln raises. Each class says whose fault it is."""


class Error(Exception):
    """The base of every Graphkiln error."""


class ModelError(Error):
    """The model cannot be read, or is not valid ONNX."""


class UnsupportedError(Error):
    """The model or request is valid, but needs something that Graphkiln or the device lacks."""


class InputError(Error):
    """The caller's values or arguments do not fit the model."""


class ResourceError(Error):
    """The machine lacks something: memory, time, disk space, a device or the network."""
