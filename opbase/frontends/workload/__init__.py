"""YAML workloads: each step stands for one public call."""

from opbase.frontends.workload.running import run_variant, run_workload
from opbase.frontends.workload.workload import Workload, load_workload

__all__ = ["Workload", "load_workload", "run_variant", "run_workload"]
