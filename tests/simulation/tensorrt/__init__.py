"""A stand-in for TensorRT over the simulated driver, computing with ONNX's reference runtime.

It keeps TensorRT's traps: failure is `None` or `False` with the reason only in the log, and a
refused shape leaves the old one in force. Every public name here is checked against the real
libraries by tests/libraries; names that start with an underscore are the simulation's own.
"""

from tests.simulation.tensorrt.builder import *  # noqa: F403
from tests.simulation.tensorrt.common import *  # noqa: F403
from tests.simulation.tensorrt.refitter import *  # noqa: F403
from tests.simulation.tensorrt.runtime import *  # noqa: F403

__version__ = None
