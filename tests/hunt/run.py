"""`python -m tests.hunt.run DEVICE FIRST COUNT [PROCESSES]` tries those seeds, and sums them up."""

import logging
import multiprocessing
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from tests.hunt.trials import Outcome, trial


def _work(device, seeds, results):
    logging.disable(logging.WARNING)
    for seed in seeds:
        results.send(trial(seed, device, lambda: results.send(None), cache=False))


def _outcomes(device, seeds):
    """ONNX Runtime crashes on a few graphs, which have no right answers. A later crash counts."""
    context, found = multiprocessing.get_context("spawn"), []
    while rest := seeds[len(found) :]:
        ours, theirs = context.Pipe(duplex=False)
        (process := context.Process(target=_work, args=(device, rest, theirs))).start()
        theirs.close()
        for seed in rest:
            is_serving = False
            try:
                while (message := ours.recv()) is None:
                    is_serving = True
                found.append(message)
            except EOFError:
                found.append(Outcome(seed, wrong="the process ended" * is_serving))
                break
            finally:
                if found[-1].wrong or found[-1].refused_as_wrong:
                    print(found[-1], flush=True)
        process.join()
    return found


if __name__ == "__main__":
    device, first, count, processes = sys.argv[1], *map(int, [*sys.argv[2:], 1][:3])
    shares = [range(first + n, first + count, processes) for n in range(processes)]
    with ThreadPoolExecutor(processes) as threads:
        outcomes = [o for own in threads.map(_outcomes, [device] * processes, shares) for o in own]
    totals = Counter()
    for outcome in outcomes:
        totals.update(outcome._asdict() | {"seed": 0, "graphs": 1, "wrong": bool(outcome.wrong)})
    print(dict(+totals))
    sys.exit(totals["wrong"] > 0)
