"""Gathering a pool's counters. Each is read in one step, so any thread may do it."""

from asynctrt.pool.dispatcher import Dispatcher
from asynctrt.pool.statistics import Statistics


def snapshot(dispatcher: Dispatcher, max_batch: int) -> Statistics:
    ledger, slots, meter = dispatcher.ledger, dispatcher.slots, dispatcher.relay.meter
    sizes = dict(sorted(dict.copy(meter.batch_sizes).items()))
    batches, rows = sum(sizes.values()), sum(size * count for size, count in sizes.items())
    timings = meter.timings()
    return Statistics(
        answered=ledger.answered,
        failed=ledger.failed,
        cancelled=ledger.cancelled,
        timed_out=ledger.timed_out,
        overloaded=ledger.overloaded,
        invalid=ledger.invalid,
        requests=ledger.accepted,
        queued=ledger.queue.count + len(ledger.converting),
        in_flight=len({job for batch in list(slots.busy) for job in batch.jobs}),
        batches=batches,
        graph_batches=meter.graph_batches,
        rows=rows,
        padding_rows=meter.padding_rows,
        fill=min(rows / (batches * max_batch), 1.0) if batches else 0.0,
        batch_sizes=sizes,
        swaps=meter.swaps,
        request_time=timings.request,
        queue_time=timings.queue,
        copy_in_time=timings.copy_in,
        compute_time=timings.compute,
        copy_out_time=timings.copy_out,
        memory=slots.served.backend.memory,
    )
