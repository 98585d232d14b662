"""Draws the pictures that the README and the manual show. `make reports` runs it."""

from pathlib import Path

import opbase as ob
from hwmodel.spec.units import format_time
from opbase.frontends.workload import load_workload, run_workload
from opbase.reporting.activity import tracks
from opbase.reporting.pictures.landscape import draw_landscape
from opbase.reporting.pictures.sweep_plot import draw_sweep
from opbase.reporting.pictures.timeline import Panel, draw_panels, pipe_panel
from opbase.reporting.runs.summary import explanations
from opbase.reporting.searches.sweeps import run_sweep

FOLDER = Path(__file__).parent


def async_pipeline():
    variants = run_workload(load_workload("async_pipeline"), values=False).variants
    serial, overlapped = variants["serial"], variants["default"]
    speedup = serial.time_us / overlapped.time_us
    titles = [
        (serial, f"One stream: {format_time(serial.time_us)}"),
        (overlapped, f"Overlapped: {format_time(overlapped.time_us)}, {speedup:.2f}× as fast"),
    ]
    panels = []
    for variant, title in titles:
        host = tracks.stream_tracks(variant.trace)[0]
        host.slices = [piece for piece in host.slices if piece.name == "prepare"]
        rows = [host, *tracks.engine_tracks(variant.trace)]
        panels.append(Panel(title, rows, serial.time_us, variant.time_us))
    draw_panels(FOLDER / "async_pipeline.png", "", "", panels, width=9)


def double_buffering():
    explained = explanations(run_workload(load_workload("gemm"), values=False))
    panels = []
    for name, title in (("single", "One buffer"), ("default", "Two buffers")):
        kernel = explained[name].kernels[0]
        title += f": the kernel takes {format_time(kernel.total_us)}"
        panels.append(pipe_panel(kernel)._replace(title=title))
    end = min(panel.end_us for panel in panels)
    panels = [
        p._replace(tracks=[t for t in tracks.window(p.tracks, 0, end) if t.slices], end_us=end)
        for p in panels
    ]
    draw_panels(FOLDER / "double_buffering.png", "", "", panels, width=9)


def landscape():
    workload = load_workload("gemm", settings={"m": 700, "n": 2100, "k": 3300})
    draw_landscape(FOLDER / "landscape.png", ob.tune(workload, values=False))


def sweep():
    vary = {
        "chip.cores": range(4, 33, 4),
        "chip.ddr.bandwidth": [f"{rate} GB/s" for rate in (100, 200, 400, 800, 1600)],
    }
    draw_sweep(FOLDER / "sweep.png", run_sweep(load_workload("gemm"), vary), "device_us")


if __name__ == "__main__":
    for draw in (async_pipeline, double_buffering, landscape, sweep):
        draw()
