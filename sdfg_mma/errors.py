"""The exceptions that sdfg_mma raises on purpose."""


class MmaError(Exception):
    """A refusal. Its message names the node or argument, the cause and a remedy."""


class UnsupportedProduct(MmaError):
    """A sound product that we cannot expand. Passes report it and move on, unless it was asked for by name."""


class UnsupportedInKernel(UnsupportedProduct):
    """A product that we could expand if it were not inside a kernel."""


class MissingTool(MmaError):
    """A compiler or another program that is not installed."""


class ToolFailure(MmaError):
    """A compiler that refused its input. The message holds all that it printed."""
