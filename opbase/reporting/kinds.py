"""The kinds of file that reports consist of, each with the way to tell it from a user's own."""

import re

from opbase.core.files import Kind

PAGE = Kind.starting("a report", r'(?s)<!doctype html>.*?<p class="note">Simulated by opbase\.')
# 130 dots an inch, and no comment that names another program.
PICTURE = Kind.starting("a picture", r"(?s).PNG.{20,32}pHYs\0\0\x13.\0\0\x13")
TRACE = Kind.starting("a trace", r'\{"traceEvents":\[\{"ph":"M","pid":\d+,"tid":0,"name":"process_')
OP_SUMMARY = Kind.starting("a table of kernels", r"Device_id,Model ID,.*,cube_utilization\(%\)\n")
ESTIMATE = Kind.starting("an estimate", r'\{\n  "chip": .*\n  "family": ')
TUNING = Kind.starting("a tuning", r'\{\n  "chip": .*\n  "default_us": ')
SWEEP = Kind.starting("a sweep", r".*,status,time_us,device_us,cycles,.*,reason(,assumptions)?\n")
PREDICTIONS = Kind.starting("a replay", r".*,Predicted Duration\(us\),Model\n")
JUNIT = Kind.starting("a JUnit report", r'<\?xml .*\n<testsuites name="opbase claims"')
CLAIMS = Kind(
    "a table of claims",
    lambda text: re.fullmatch(r"## Claims: .*\n\n\| Result \| Workload \|.*\n(\|.*\n)*", text),
)
