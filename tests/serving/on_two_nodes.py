"""A deployment on two nodes, of which one is killed. test_ray.py runs this by itself."""

from tests.serving.local_ray import add_node, local_ray, psutil  # isort: skip  # Before Ray.

import os
from collections import Counter

import ray
from ray import serve

from tests.models import D, rows
from tests.pool.checks import assert_doubled
from tests.serving.on_ray import assert_only_loopback, free_port
from tests.serving.ray_actors import SteerableDeployment

DEVICE = os.environ["DEVICE"]


def test_no_answer_is_wrong_or_hangs_when_a_node_is_killed():
    with local_ray(free_port(), gpus := int(DEVICE == "cuda")):
        other = add_node(gpus)
        placing = {"max_replicas_per_node": 1, "ray_actor_options": {"num_gpus": gpus}}
        deployment = SteerableDeployment.options(num_replicas=2, **placing)
        handle = serve.run(deployment.bind(D, device=DEVICE), route_prefix=None)
        replicas = set()
        while len(replicas) < 2:
            replicas.add(handle.process.remote().result())
        assert_only_loopback()
        raylet = psutil.Process(other.all_processes["raylet"][0].process.pid)
        doomed = [raylet, *raylet.children(recursive=True)]
        assert len(replicas & {own.pid for own in doomed}) == 1

        failures = Counter()
        for wave in range(12):
            replies = [handle.infer.remote(rows(value)) for value in range(100)]
            if wave == 3:
                replies[0].result(timeout_s=120)
            for process in doomed if wave == 3 else ():
                process.kill()
            for value, reply in enumerate(replies):
                try:
                    assert_doubled(reply.result(timeout_s=120), rows(value))
                except ray.exceptions.RayActorError:
                    failures[wave] += 1
        print("Failed, by wave:", dict(failures))
        assert not failures.keys() & {0, 1, 2, 10, 11}
