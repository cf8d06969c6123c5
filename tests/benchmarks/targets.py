"""The targets that several parts report. A finding is a value and its cores, from `interleave`."""

import itertools
import math

import numpy as np

# The share of its limit that a model should reach under 256 callers.
SHARES = {
    "resnet50": 0.99,
    "mobilenet": 0.85,
    "detector": 0.6,
    "minilm": 0.8,
    "ranker": 0.3,
    "floats": 0.5,
}


def share(report, name, found, limit, goal=None):
    part = float(found[0] / limit[0])
    if goal is None:
        report.figure(name, f"{part:.1%}")
    else:
        report.target(name, f"{part:.1%}", f"{goal:.0%}", part >= goal)
    return part


def cores(report, found, copying):
    """ResNet-50's, under 256 callers."""
    rate, used = found
    copies = rate / copying[0]
    value = f"{used:.2f} - {copies:.2f} = {used - copies:.2f}"
    report.target("Its cores, less the copies' at that rate", value, "0.4", used - copies <= 0.4)


def one_caller(report, ratio, used):
    """ResNet-50's."""
    report.target("One caller against the floor", f"{ratio:.2f}", "at most 0.70", ratio <= 0.7)
    report.target("Its cores", f"{used:.2f}", "at most 0.4", used <= 0.4)


def lag(report, name, rounds_of_lags):
    lags = list(itertools.chain(*rounds_of_lags[1:]))
    p99 = np.percentile(lags, 99) * 1e3 if lags else math.inf
    report.target(f"Heartbeat's p99 lag: {name}", f"{p99:.2f} ms", "at most 2 ms", p99 <= 2)
