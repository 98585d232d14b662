"""The public device: the runtime's, with the automatic scheduler behind `launch_op`."""

from opbase.graph.scheduler import Automatic
from opbase.runtime import device


class Device(device.Device):
    __doc__ = device.Device.__doc__
    default_scheduler = Automatic
