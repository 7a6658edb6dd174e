"""The plain estimators."""

from __future__ import annotations

from collections.abc import Sequence

from ascwfbp.profiler.operators.records import Region


class Sum:
    name = "sum"

    def predict(self, regions: Sequence[Region]) -> list[float]:
        return [
            sum(region.graph[name].seconds for name in sorted(region.members)) for region in regions
        ]


class Traffic:
    name = "traffic"

    def predict(self, regions: Sequence[Region]) -> list[float]:
        return [self._one(region) for region in regions]

    def _one(self, region: Region) -> float:
        graph = region.graph
        loops = {name for name in region.members if graph[name].fusible}
        seconds = 10 * graph.machine.launch_seconds
        for name in sorted(region.members):
            operator = graph[name]
            if name not in loops:
                seconds += operator.seconds
                continue
            moved = sum(read.bytes for read in operator.reads if read.source not in loops)
            if name in region.outputs or not graph.readers[name] <= loops:
                moved += operator.bytes
            seconds += moved * graph.machine.seconds_per_byte
        return seconds
