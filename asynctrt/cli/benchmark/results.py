"""What `bench` found, as text and as the fields of its JSON."""

import math
from dataclasses import dataclass
from typing import Any

from asynctrt.cli.benchmark.advice import quickest, recommend
from asynctrt.cli.benchmark.bounds import Bounds
from asynctrt.cli.benchmark.diagnosis import Diagnosis, diagnose
from asynctrt.cli.benchmark.sweep import Point, Setting, Skipped
from asynctrt.cli.benchmark.workload import Workload
from asynctrt.planning import tables
from asynctrt.spec import format_size

_FEW_REQUESTS = 100


@dataclass(frozen=True)
class Results:
    workload: Workload
    bounds: Bounds
    points: list[Point]
    skipped: list[Skipped]
    default: Setting | None
    budget: float | None

    @property
    def recommended(self) -> Point | None:
        return recommend(self.points, self.budget)

    @property
    def limit(self) -> Diagnosis | None:
        return diagnose(self.points, self.bounds, self.workload)

    def fields(self) -> dict[str, Any]:
        bounds, best, limit = self.bounds, self.recommended, self.limit
        return {
            "device_name": bounds.device_name,
            "request": self.workload.shapes,
            "batching": vars(self.workload.batching),
            "floor_ms": bounds.floor * 1e3,
            "ceiling": {
                "throughput": bounds.ceiling,
                "streams": bounds.streams,
                "batch": bounds.batch,
            },
            "default": self.default and vars(self.default),
            "points": list(map(self._point_fields, self.points)),
            "skipped": [
                vars(each.setting) | {"reason": each.reason, "error": each.error}
                for each in self.skipped
            ],
            "budget_ms": self.budget and self.budget * 1e3,
            "recommended": best and self._point_fields(best),
            "advice": self.advice(),
            "limit": limit and self._limit_fields(limit),
        }

    def text(self) -> str:
        bounds, batching = self.bounds, self.workload.batching
        shapes = ", ".join(f"{name!r} {shape}" for name, shape in self.workload.shapes.items())
        ceiling = f"batches of {bounds.batch} on {_counted(bounds.streams, 'stream')}"
        head = [
            ("device", bounds.device_name),
            ("request", shapes),
            *([] if batching else [("batching", str(batching))]),
            ("floor", f"{_ms(bounds.floor)} ms"),
            ("ceiling", f"{_number(bounds.ceiling)} requests/s, in {ceiling}"),
        ]
        notes = [f"Not measured: {each.setting}, because {each.reason}." for each in self.skipped]
        if any(len(point.found.latencies) < _FEW_REQUESTS for point in self.points):
            notes.append(f"* Under {_FEW_REQUESTS} requests, so p99 is rough. Raise --seconds.")
        parts = [tables.table(head), self._table(), notes]
        if limit := self.limit:
            parts += [
                self._limit_table(limit),
                [limit.summary, *map("- {}".format, limit.remedies)],
            ]
        parts.append([self.advice()])
        return "\n\n".join("\n".join(lines) for lines in parts if lines)

    def advice(self) -> str:
        within = "" if self.budget is None else f" for a p99 within {self.budget * 1e3:g} ms"
        if best := self.recommended:
            share = best.found.throughput / self.bounds.ceiling
            return (
                f"Recommended{within}: {best.setting}. {_load(best).capitalize()}, it served "
                f"{_number(best.found.throughput)} requests/s, {share:.0%} of the ceiling, "
                f"with a p99 of {_ms(best.found.p99)} ms."
            )
        if not self.points:
            return "No setting could be measured."
        nearest = quickest(self.points)
        if nearest is None or self.budget is None:
            most = _number(max(point.found.throughput for point in self.points))
            return f"No setting kept up with the arrivals. The most served was {most} requests/s."
        below = " The budget is below the floor." if self.budget < self.bounds.floor else ""
        return (
            f"No setting fits a p99 of {self.budget * 1e3:g} ms. The lowest was "
            f"{_ms(nearest.found.p99)} ms, from {nearest.setting} {_load(nearest)}.{below}"
        )

    def _point_fields(self, point: Point) -> dict[str, Any]:
        found = point.found
        return vars(point.setting) | {
            "callers": point.callers,
            "rate": found.offered,
            "requests": len(found.latencies),
            "unanswered": found.unanswered,
            "kept_up": found.kept_up,
            "throughput": found.throughput,
            "share_of_ceiling": found.throughput / self.bounds.ceiling,
            "p50_ms": found.p50 * 1e3,
            "p99_ms": found.p99 * 1e3,
            "cores": found.cores,
            "memory": point.memory,
        }

    def _limit_fields(self, limit: Diagnosis) -> dict[str, Any]:
        bounds, bus, seen = self.bounds, self.bounds.bus, limit.evidence
        return {
            "verdict": limit.verdict,
            "summary": limit.summary,
            "try": limit.remedies,
            "point": self._point_fields(limit.point),
            "allows": {
                "device": seen.ceiling,
                "bus": seen.bus,
                "host_copies": seen.host_copies,
                "loop": seen.loop,
            },
            "input_bytes": bounds.traffic.up,
            "output_bytes": bounds.traffic.down,
            "upload_speed": bus and bus.upload,
            "download_speed": bus and bus.download,
            "copy_speed": bounds.copy_speed,
            "loop_busy": seen.loop_busy,
        }

    def _limit_table(self, limit: Diagnosis) -> list[str]:
        bounds, bus, seen = self.bounds, self.bounds.bus, limit.evidence
        up, down = (format_size(round(n)) for n in (bounds.traffic.up, bounds.traffic.down))
        rows = [("served", seen.served, f"{limit.point.setting}, {_load(limit.point)}")]
        if bus:
            speeds = f"{up} up at {_speed(bus.upload)}, {down} down at {_speed(bus.download)}"
            rows += [("GPU", seen.ceiling, "the ceiling"), ("bus", bus.requests, speeds)]
        else:
            rows.append(("CPU", seen.ceiling, "the ceiling"))
        copies = f"{up} in, {down} out; a core copies {_speed(bounds.copy_speed)}"
        rows += [
            ("host copies", seen.host_copies, f"{seen.copy_share:.0%} of the time; {copies}"),
            ("loop", seen.loop, f"{seen.loop_share:.0%} of the time, apart from copying"),
        ]
        cells = [("", "requests/s", "")]
        cells += [(a, _number(n) if math.isfinite(n) else "-", b) for a, n, b in rows]
        width = max(len(rate) for _, rate, _ in cells)
        return tables.table((name, rate.rjust(width), note) for name, rate, note in cells)

    def _table(self) -> list[str]:
        if not self.points:
            return []
        load = "callers" if self.points[0].callers else "rate"
        figures = ("requests/s", "ceiling", "p50 ms", "p99 ms", "cores", "memory")
        rows, notes, best = [("streams", "batch", load, *figures)], [""], self.recommended
        for point in self.points:
            found = point.found
            rows.append(
                (
                    str(point.setting.streams),
                    str(point.setting.max_batch or "-"),
                    _number(found.offered) if found.offered else f"{point.callers:,}",
                    _number(found.throughput),
                    f"{found.throughput / self.bounds.ceiling:.0%}",
                    _ms(found.p50),
                    _ms(found.p99),
                    f"{found.cores:.2f}",
                    format_size(point.memory),
                )
            )
            marks = {
                "*": len(found.latencies) < _FEW_REQUESTS,
                "default": point.setting == self.default,
                "fell behind": not found.kept_up,
                "<- recommended": point is best,
            }
            notes.append("  ".join(mark for mark, applies in marks.items() if applies))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return tables.table(
            (*map(str.rjust, row, widths), note) for row, note in zip(rows, notes, strict=True)
        )


def _load(point: Point) -> str:
    if point.callers:
        return f"with {_counted(point.callers, 'caller')}"
    return f"at {_number(point.found.offered or 0)} arrivals/s"


def _counted(count: int, thing: str) -> str:
    return f"{count:,} {thing}{'s' * (count != 1)}"


def _speed(bytes_a_second: float) -> str:
    return f"{_number(bytes_a_second / 1e9)} GB/s"


def _ms(seconds: float) -> str:
    return _number(seconds * 1e3) if math.isfinite(seconds) else "-"


def _number(value: float) -> str:
    """With three digits or more, and no exponent."""
    places = 2 - math.floor(math.log10(value)) if value else 0
    return f"{value:,.{max(places, 0)}f}"
