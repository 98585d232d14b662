"""The public device: the runtime's, with the automatic scheduler behind `launch_op`."""

from opbase.graph.scheduler import Automatic
from opbase.runtime import device
from opbase.runtime.distributed import cluster


class Device(device.Device):
    __doc__ = device.Device.__doc__
    default_scheduler = Automatic


class Cluster(cluster.Cluster):
    __doc__ = cluster.Cluster.__doc__
    device_class = Device
