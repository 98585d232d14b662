# One die of a module, which is a device of its own. Its cores are the 910B's.
extends: ascend910b2
name: ascend910c
description: One die of an Atlas A3 module, 24 cube and 48 vector cores
validation: collectives; for kernels, datasheet only
clock: 1850 MHz                  # documented for the 910_9391 and 910_9392
cluster:
  module:
    chips: 2                     # documented
    bandwidth: 224 GB/s          # documented
    efficiency: 0.56             # fitted
    latency: 0.55 us             # fitted
  server:
    chips: 16                    # documented
    mesh: false                  # documented: switches join the modules
    bandwidth: 196 GB/s          # documented
    efficiency: 0.53             # fitted
    latency: 0.55 us             # fitted
  network:
    bandwidth: 196 GB/s          # documented: HCCS spans the servers of a pod
    efficiency: 0.53             # assumed
    latency: 0.55 us             # assumed
    flight: 4.95 us              # documented: with the handshake, 5.5 us to a peer in another server
  direct: {startup: 2.6 us, peer_bandwidth: 28 GB/s}  # fitted
  engines: {startup: 60 us, peer_bandwidth: 70 GB/s}  # fitted
  reduce_efficiency: 0.83        # fitted
