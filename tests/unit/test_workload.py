import pytest

from asynctrt.scheduling.workload import WINDOW, Workload


def test_it_follows_the_work_and_forgets_it_after_a_lull():
    workload = Workload()
    assert workload.cores(100) == 0
    for step in range(1, 50):
        workload.add(1.5 * WINDOW / 10)
        cores = workload.cores(100 + step * WINDOW / 10)
    assert cores == pytest.approx(1.5)
    assert workload.cores(110) < 0.01
