"""The verdict of `bench`, on figures like those of docs/performance.md."""

import pytest

from asynctrt.cli.benchmark.limit import Evidence, decide

COPY_SPEED, BUS_SPEED = 4.3e9, 41.7e9


def model(up, down, ceiling, floor_ms, *, on_cpu=False):
    def seen(served, *, loop, cores, copying, p50_ms, **load):
        return Evidence(
            served=served,
            ceiling=ceiling,
            bus=None if on_cpu else BUS_SPEED / max(up, down),
            copy_time=(up + down) / COPY_SPEED,
            streams_copying=copying,
            loop_busy=loop,
            cores=cores,
            latency_in_floors=p50_ms / floor_ms,
            **load,
        )

    return seen


resnet = model(150e3, 4e3, 20_256, 0.75)
resnet_fp32 = model(602e3, 4e3, 19_541, 0.8)
four_floats = model(16, 16, 1_400_000, 0.025)
ranker = model(432, 4, 620_000, 0.1)
minilm = model(512, 38e3, 70_000, 0.25)
detector = model(4.9e6, 2.8e6, 3_000, 1)
huge = model(12e6, 3e6, 3_200, 0.45)
medium = model(100e3, 300e3, 60_000, 0.1)
light_on_cpu = model(512, 512, 21_000, 0.02, on_cpu=True)
heavy_on_cpu = model(4e3, 4e3, 20_000, 0.5, on_cpu=True)
FEW, KEPT_UP = {"has_few_callers": True}, {"kept_up_with_arrivals": True}

CASES = {
    "gpu": {
        "ResNet-50, a full loop": resnet(19_899, loop=1, cores=1.6, copying=0.35, p50_ms=13),
        "float32 images": resnet_fp32(19_195, loop=0.9, cores=3.7, copying=0.8, p50_ms=13),
        "one stream": resnet(15_200, loop=0.7, cores=0.9, copying=0.55, p50_ms=4),
        "arrivals at 90%": resnet(18_200, loop=1, cores=1.6, copying=0.3, p50_ms=12, **KEPT_UP),
    },
    "bus": {"huge tensors": huge(3_100, loop=0.3, cores=9, copying=0.7, p50_ms=20)},
    "host_copies": {
        "a detector": detector(1_080, loop=0.2, cores=2.8, copying=0.75, p50_ms=230),
        "huge tensors, a slow host": huge(900, loop=0.1, cores=3.5, copying=0.8, p50_ms=70),
        "copied on the loop": medium(8_000, loop=1, cores=1.02, copying=0.2, p50_ms=32),
    },
    "loop": {
        "four floats": four_floats(69_485, loop=1, cores=1, copying=0.07, p50_ms=3.7),
        "batches of 256": four_floats(69_485, loop=1, cores=1, copying=0.07, p50_ms=3.7, **FEW),
        "a ranker": ranker(31_000, loop=1, cores=1, copying=0.12, p50_ms=8),
        "a ranker, one stream": ranker(31_000, loop=0.9, cores=0.9, copying=0.95, p50_ms=2),
        "MiniLM": minilm(20_595, loop=1, cores=1.01, copying=0.11, p50_ms=12),
        "copied by workers": resnet(15_000, loop=1, cores=1.55, copying=0.4, p50_ms=17),
        "on the CPU": light_on_cpu(4_400, loop=0.72, cores=1.1, copying=0.05, p50_ms=1.8),
    },
    "cpu": {
        "at the ceiling": heavy_on_cpu(21_000, loop=0.5, cores=15, copying=0.05, p50_ms=6),
        "two cores": heavy_on_cpu(10_500, loop=0.38, cores=1.9, copying=0.05, p50_ms=12),
        "a busy loop": heavy_on_cpu(16_000, loop=0.65, cores=4, copying=0.05, p50_ms=8),
    },
    "callers": {
        "one": resnet(1_066, loop=0.49, cores=0.49, copying=0.02, p50_ms=0.94, **FEW),
        "16, polling": resnet(9_730, loop=0.98, cores=0.98, copying=0.11, p50_ms=1.6, **FEW),
        "one, four floats": four_floats(14_000, loop=1, cores=1, copying=0.03, p50_ms=0.07, **FEW),
    },
    "arrivals": {
        "70%": resnet(14_180, loop=1, cores=1.48, copying=0.35, p50_ms=9, **KEPT_UP),
    },
    "unclear": {
        "one stream, one row": resnet(1_300, loop=0.5, cores=0.5, copying=0.08, p50_ms=49),
        "an idle clock": resnet(1_300, loop=0, cores=0, copying=0, p50_ms=49),
    },
}


@pytest.mark.parametrize(
    ("verdict", "seen"),
    [
        pytest.param(verdict, seen, id=f"{verdict}: {name}")
        for verdict, cases in CASES.items()
        for name, seen in cases.items()
    ],
)
def test_the_verdict(verdict, seen):
    assert decide(seen) == verdict
    assert min(seen.loop, seen.host_copies) >= seen.served


def test_the_loop_has_a_limit_even_if_the_pool_copies_faster_than_was_timed():
    seen = resnet_fp32(9_000, loop=1, cores=1, copying=0.3, p50_ms=5)
    assert decide(seen) == "host_copies"
    assert seen.host_copies < seen.loop < 1e6
