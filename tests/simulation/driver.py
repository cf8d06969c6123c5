"""A stand-in for cuda.bindings.driver that is hostile to careless code.

Stream work is deferred, fresh and freed memory is poisoned, every handle is counted, any call
can be made to fail, and misuse is written to `violations`.
"""

import bisect
import ctypes
import itertools
import threading
import time
import weakref
from collections import deque
from types import SimpleNamespace

import numpy as np
from cuda.bindings import driver as real

from tests.simulation import kernels

Result = real.CUresult
FRESH, FREED = 0xCD, 0xDD
NEEDS_NO_CONTEXT = ("cuInit", "cuDriver", "cuDevice", "cuCtxPush", "cuEventQuery", "cuThread")
# Calls that would stall an event loop.
SLOW = (
    *("Alloc", "Free", "Synchronize", "Capture", "Instantiate", "Destroy", "cuInit"),
    *("egister", "ModuleLoad", "MemPool"),
)
QUICK = ("Async", "cuStreamDestroy", "cuThread")
# Calls that only give something back. Injected faults pass them over.
UNDOING = ("Free", "Destroy", "cuCtxPop", "Unregister", "Unload", "cuThread", "cuGetProc")
# Calls that end another thread's capture, unless their own thread has left the global mode.
UNSAFE = (*SLOW, "Query")
SAFE = ("cuInit", "cuThread", "cuStreamDestroy", "cuEventDestroy")
GLOBAL = real.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL
ACTIVE, INVALIDATED = 1, 2
BARRIER_SIZE = 2 << 20


class Failure(Exception):
    pass


class SimulatedStream:
    """Its work is a line of functions. One that returns False cannot run yet."""

    def __init__(self):
        self.work = deque()
        self.recording = None


class Memory:
    def __init__(self, kind, ordinal, content):
        self.kind, self.ordinal, self.content = kind, ordinal, content
        self.usable = kind != "stream-ordered"

    def __repr__(self):
        return f"{self.content.size} bytes of {self.kind} memory"


class Driver:
    CUresult = Result
    CUstream_flags = real.CUstream_flags
    CUevent_flags = real.CUevent_flags
    CUdevice_attribute = real.CUdevice_attribute
    CUstreamCaptureMode = real.CUstreamCaptureMode
    CUmemPoolProps = real.CUmemPoolProps
    CUmemAllocationType = real.CUmemAllocationType
    CUmemLocationType = real.CUmemLocationType
    CUmemPool_attribute = real.CUmemPool_attribute
    CUpointer_attribute = real.CUpointer_attribute
    CUgraphEdgeData = real.CUgraphEdgeData
    CUdeviceptr = real.CUdeviceptr
    CUmemcpyAttributes = real.CUmemcpyAttributes
    CUmemcpySrcAccessOrder = real.CUmemcpySrcAccessOrder
    CUDA_VERSION = 13000
    cuuint64_t = real.cuuint64_t

    def __init__(self):
        self.device_count = 2
        self.capability = (8, 9)
        self.version = 13000
        self.has_memory_pools = True
        self.context_size = 0  # What each of TensorRT's execution contexts allocates.
        self.contexts_kept = 0  # TensorRT-RTX gives the memory of so many closed ones to new ones.
        self.others_use = itertools.repeat(0)  # Of the GPU's memory, at each look.
        self.held = False  # While true, looking at an event lets no work run.
        self.captures = {}  # Other libraries', in the global mode: each stream's status.
        self.sticky = None
        self.calls = []
        self.faults = {}  # A call's name, or its number in `calls`, to the status that it gives.
        self.spared = set()  # Calls that a numbered fault passes over.
        self.releases_fail = False  # They still give back, as they do after a fault.
        self.violations = []
        self.live = {}
        self.loop_thread = None
        self.clock = 0
        self.bytes_moved = 0  # Between the host and a GPU, by calls. A graph's replay adds none.
        self._retired = []  # Freed memory stays mapped, so a late read finds poison.
        self._functions, self._nodes = {}, {}
        self._handles = itertools.count(3)
        self._addresses = []
        self._default_stream = SimulatedStream()
        self._local = threading.local()
        self._lock = threading.RLock()

    def __getattr__(self, name):
        function = object.__getattribute__(self, f"_{name}")

        def call(*arguments):
            with self._lock:
                try:
                    slow = any(word in name for word in SLOW)
                    self.enter(name, slow=slow and not any(word in name for word in QUICK))
                    value = function(*arguments)
                except Failure as failure:
                    if name == "cuStreamEndCapture":
                        self.live[arguments[0]].recording = None
                    return (failure.args[0],)
            if self.releases_fail and ("Free" in name or "Destroy" in name):
                return (Result.CUDA_ERROR_UNKNOWN,)
            values = () if value is None else value if type(value) is tuple else (value,)
            return (Result.CUDA_SUCCESS, *values)

        return call

    @property
    def contexts(self):
        return self._local.__dict__.setdefault("stack", [])

    @property
    def capture_mode(self):
        return getattr(self._local, "mode", GLOBAL)

    def enter(self, name, *, slow):
        is_unsafe = (slow or any(word in name for word in UNSAFE)) and not name.startswith(SAFE)
        if is_unsafe and self.capture_mode == GLOBAL:
            self.violations.append(f"{name} would end a capture in another thread")
        if not self.contexts and not name.startswith(NEEDS_NO_CONTEXT):
            self.violations.append(f"{name} with no current context")
        if slow and threading.current_thread() is self.loop_thread:
            self.violations.append(f"{name} on the event loop")
        if any(word in name for word in UNDOING):
            return
        status = self.faults.get(name)
        if threading.current_thread().name != "asynctrt-free":  # Its timing would upset the count.
            self.calls.append(name)
            if name not in self.spared:
                status = status or self.faults.get(len(self.calls))
        if status == Result.CUDA_ERROR_ILLEGAL_ADDRESS:
            self.sticky = status
        if not name.startswith("cuCtx"):
            status = status or self.sticky
        if status:
            raise Failure(status)

    def create(self, thing):
        handle = next(self._handles)
        self.live[handle] = thing
        return handle

    def find(self, address):
        """The allocation that holds an address, and the offset within it."""
        place = bisect.bisect(self._addresses, address) - 1
        if place >= 0:
            start = self._addresses[place]
            if address < start + self.live[start].content.size:
                return self.live[start], address - start
        return None, 0

    def memory(self, address, size, *, on_host=False):
        """Memory that CUDA knows, which must be allocated still."""
        found, offset = self.find(address)
        if found is None or offset + size > found.content.size or not found.usable:
            self.violations.append(f"{size} bytes at an address that does not have them")
            return np.zeros(size, np.uint8)
        if on_host != (found.ordinal is None):
            self.violations.append(f"{found} used as the other kind")
        return found.content[offset : offset + size]

    def stream(self, handle):
        if int(handle) in (1, 2):
            return self._default_stream
        if int(handle) not in self.live:
            self.violations.append("a destroyed stream was used, which crashes the real driver")
            raise Failure(Result.CUDA_ERROR_INVALID_HANDLE)
        return self.live[int(handle)]

    def enqueue(self, stream, work):
        stream = self.stream(stream)
        (stream.work if stream.recording is None else stream.recording).append(work)

    def _advance(self, stream, until=lambda: False):
        """Run no more than is asked. Returns whether the stream got that far."""
        while stream.work and not until():
            self.clock += 1
            if stream.work[0]() is False:
                return False
            stream.work.popleft()
        return True

    def _reach(self, record):
        return record["stream"] is None or self._advance(
            record["stream"], lambda: record["stream"] is None
        )

    def _block_until(self, condition):
        while not condition():
            self._lock.release()
            time.sleep(0.001)
            self._lock.acquire()

    def _allocate(self, size, kind, ordinal):
        if not size:
            raise Failure(Result.CUDA_ERROR_INVALID_VALUE)
        if size >> 40:
            raise Failure(Result.CUDA_ERROR_OUT_OF_MEMORY)
        return self._add(Memory(kind, ordinal, np.full(size, FRESH, np.uint8)))

    def _add(self, memory):
        address = memory.content.ctypes.data
        self.live[address] = memory
        bisect.insort(self._addresses, address)
        return address

    def _free(self, address, kind):
        if getattr(self.live.get(address), "kind", None) != kind:
            self.violations.append(f"no {kind} memory to free at this address")
            return
        self._addresses.remove(address)
        memory = self.live.pop(address)
        if kind != "registered":
            memory.content[:] = FREED
            self._retired.append(memory)

    def discard(self, address):
        """Free device memory, as another library may on any thread."""
        with self._lock:
            self._free(address, "device")

    def _ordinal(self):
        return int(self.contexts[-1].split()[1])

    def _destroy(self, handle):
        if self.live.pop(handle, None) is None:
            self.violations.append("a handle was destroyed twice")

    def _cuInit(self, flags):
        if not self.device_count:
            raise Failure(Result.CUDA_ERROR_NO_DEVICE)

    def _cuDriverGetVersion(self):
        return self.version

    def _cuDeviceGetCount(self):
        return self.device_count

    def _cuDeviceGet(self, ordinal):
        return ordinal

    def _cuDeviceGetName(self, length, device):
        return b"Simulated GPU".ljust(length, b"\0")

    def _cuDeviceGetAttribute(self, attribute, device):
        if attribute.name.endswith("MEMORY_POOLS_SUPPORTED"):
            return int(self.has_memory_pools)
        return self.capability[attribute.name.endswith("MINOR")]

    def _cuDevicePrimaryCtxRetain(self, device):
        return f"context {device}"

    def _cuCtxPushCurrent(self, context):
        self.contexts.append(context)

    def _cuCtxPopCurrent(self):
        return self.contexts.pop()

    def _cuCtxSynchronize(self):
        streams = [thing for thing in self.live.values() if isinstance(thing, SimulatedStream)]
        for stream in (self._default_stream, *streams):
            self._block_until(lambda stream=stream: self._advance(stream))

    def _cuThreadExchangeStreamCaptureMode(self, mode):
        earlier, self._local.mode = self.capture_mode, mode
        return earlier

    def end_others_captures(self):
        """Returns whether there are any, and so whether an unsafe call fails."""
        self.captures.update(dict.fromkeys(self.captures, INVALIDATED))
        return bool(self.captures)

    def _cuGetProcAddress(self, name, version, flags):
        def free(address):
            assert not address
            fails = self.capture_mode == GLOBAL and self.end_others_captures()
            return int(Result.CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED) * fails

        def set_mode(address):
            mode = ctypes.c_int.from_address(address)
            new = self.CUstreamCaptureMode(mode.value)
            mode.value = int(self._cuThreadExchangeStreamCaptureMode(new))
            return 0

        def ask(stream, address):
            ctypes.c_int.from_address(address).value = self.captures.get(stream, 0)
            return 0

        function = {
            b"cuMemFree": free,
            b"cuThreadExchangeStreamCaptureMode": set_mode,
            b"cuStreamIsCapturing": ask,
        }[name]
        arguments = [ctypes.c_uint64] * function.__code__.co_argcount
        kept = self._functions.setdefault(
            name, ctypes.CFUNCTYPE(ctypes.c_int, *arguments)(function)
        )
        return ctypes.cast(kept, ctypes.c_void_p).value

    def _cuMemGetInfo(self):
        contexts = [thing for thing in self.live.values() if thing == "IExecutionContext"]
        used = sum(self.live[address].content.size for address in self._addresses)
        used += int(max(len(contexts), self.contexts_kept) * self.context_size)
        return (1 << 40) - used - next(self.others_use)

    def _cuMemAlloc(self, size):
        return self._allocate(size, "device", self._ordinal())

    def _cuMemFree(self, address):
        """The real one waits for the device. Only the call that is made for that purpose may."""
        if self.live[address].content.size == BARRIER_SIZE:
            self._cuCtxSynchronize()
        self._free(address, "device")

    def _cuMemHostAlloc(self, size, flags):
        return self._allocate(size, "pinned", None)

    def _cuMemFreeHost(self, address):
        if self.live[address].content.size == BARRIER_SIZE:
            self._cuCtxSynchronize()
        self._free(address, "pinned")

    def _cuMemHostRegister(self, address, size, flags):
        if self.find(address)[0] or self.find(address + size - 1)[0]:
            raise Failure(Result.CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED)
        self._add(Memory("registered", None, _host_bytes(address, size)))

    def _cuMemHostUnregister(self, address):
        self._free(address, "registered")

    def _cuMemHostGetFlags(self, address):
        return self._cuPointerGetAttribute(None, address)

    def _cuPointerGetAttribute(self, attribute, address):
        found, _ = self.find(address)
        if found is None:
            raise Failure(Result.CUDA_ERROR_INVALID_VALUE)
        return found.ordinal or 0

    def _cuMemPoolCreate(self, properties):
        return self.create({"ordinal": properties.location.id})

    def _cuMemPoolSetAttribute(self, pool, attribute, value):
        self.live[pool][attribute] = value

    def _cuMemPoolTrimTo(self, pool, keep):
        self.live[pool]["kept"] = keep

    def _cuMemPoolDestroy(self, pool):
        self._destroy(pool)

    def _cuMemAllocFromPoolAsync(self, size, pool, stream):
        address = self._allocate(size, "stream-ordered", self.live[pool]["ordinal"])
        memory = self.live[address]
        self.enqueue(stream, lambda: setattr(memory, "usable", True))
        return address

    def _cuMemFreeAsync(self, address, stream):
        if self.stream(stream).work:
            self.violations.append("a free was queued behind other work")
        self._free(address, "stream-ordered")

    def _copy(self, host, device, size, stream, *, upload):
        pinned, offset = self.find(host)
        if pinned and offset + size > pinned.content.size:
            raise Failure(Result.CUDA_ERROR_INVALID_VALUE)

        self.bytes_moved += size

        def work():
            near = self.memory(host, size, on_host=True) if pinned else _host_bytes(host, size)
            far = self.memory(device, size)
            np.copyto(*((far, near) if upload else (near, far)))

        self.enqueue(stream, work)
        if not pinned:
            self.enter("a copy of pageable memory", slow=True)

    def _cuMemcpyHtoDAsync(self, device, host, size, stream):
        self._copy(host, device, size, stream, upload=True)

    def _cuMemcpyDtoHAsync(self, host, device, size, stream):
        self._copy(host, device, size, stream, upload=False)

    def _cuMemcpyDtoDAsync(self, target, source, size, stream):
        if abs(target - source) < size:
            self.violations.append("a copy between ranges that overlap")
        self.enqueue(
            stream, lambda: np.copyto(self.memory(target, size), self.memory(source, size))
        )

    def _cuMemcpyBatchAsync(self, targets, sources, sizes, count, how, firsts, kinds, stream):
        """Uploads; or copies within the host, read now and written in stream order."""
        assert (count, firsts, kinds) == (len(sizes), [0], len(how))
        if how[0].srcAccessOrder == self.CUmemcpySrcAccessOrder.CU_MEMCPY_SRC_ACCESS_ORDER_STREAM:
            for target, source, size in zip(targets, sources, sizes, strict=True):
                self._copy(int(source), int(target), size, stream, upload=True)
            return
        self.enter("a copy of pageable memory", slow=True)
        for target, source, size in zip(targets, sources, sizes, strict=True):
            copy = _host_bytes(int(target), size), _host_bytes(int(source), size).copy()
            self.enqueue(stream, lambda copy=copy: np.copyto(*copy))

    def _cuMemsetD8Async(self, address, value, size, stream):
        self.enqueue(stream, lambda: self.memory(address, size).fill(value))

    def _cuModuleLoadData(self, image):
        return self.create(image)

    def _cuModuleGetFunction(self, module, name):
        if name not in self.live[module]:
            raise Failure(Result.CUDA_ERROR_NOT_FOUND)
        return getattr(kernels, name.decode())

    def _cuModuleUnload(self, module):
        self._destroy(module)

    def _cuLaunchKernel(self, function, *settings):
        *shape, _, stream, arguments, _ = settings
        if not all(shape):
            raise Failure(Result.CUDA_ERROR_INVALID_VALUE)
        argument = ctypes.c_void_p.from_address(arguments).value
        self.enqueue(stream, function(self, shape[:3], argument))

    def _cuStreamCreate(self, flags):
        if flags != real.CUstream_flags.CU_STREAM_NON_BLOCKING:
            self.violations.append("a blocking stream")
        return self.create(SimulatedStream())

    def _cuStreamSynchronize(self, handle):
        stream = self.stream(handle)
        if stream.recording is not None:
            raise Failure(Result.CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED)
        self._block_until(lambda: self._advance(stream))

    def _cuStreamQuery(self, stream):
        if self.stream(stream).work:
            raise Failure(Result.CUDA_ERROR_NOT_READY)

    def _cuStreamIsCapturing(self, stream):
        return int(self.stream(stream).recording is not None)

    def _cuStreamWaitEvent(self, stream, event, flags):
        record = self.live[event]
        self.enqueue(stream, lambda: self._reach(record))

    def _cuStreamWaitValue32(self, stream, address, value, flags):
        self.enqueue(stream, lambda: ctypes.c_uint32.from_address(address).value >= value)

    def _cuStreamDestroy(self, stream):
        if not self.sticky:
            self._advance(self.stream(stream))  # As on a GPU, its work still runs.
        self._destroy(stream)

    def _cuEventCreate(self, flags):
        return self.create({"stream": None})

    def _cuEventRecord(self, event, stream):
        record = self.live[event] = {"stream": self.stream(stream), "looks": 0}
        self.enqueue(stream, lambda: record.update(stream=None, time=self.clock))

    def _cuEventQuery(self, event):
        record = self.live[event]
        if record["stream"] is not None:
            record["looks"] += 1
            if self.held or record["looks"] < 3 or not self._reach(record):
                raise Failure(Result.CUDA_ERROR_NOT_READY)

    def _cuEventSynchronize(self, event):
        record = self.live[event]
        self._block_until(lambda: self._reach(record))

    def _cuEventElapsedTime(self, start, end):
        """Each piece of work takes a millisecond."""
        if self.CUDA_VERSION >= 13000 and self.version < 12080:
            raise RuntimeError("function cuEventElapsedTime_v2 is not found")
        return float(self.live[end]["time"] - self.live[start]["time"] - 1)

    def _cuEventDestroy(self, event):
        self._destroy(event)

    def _cuStreamBeginCapture(self, stream, mode):
        self.live[stream].recording = []

    def _cuStreamEndCapture(self, stream):
        recording, self.live[stream].recording = self.live[stream].recording, None
        return self.create(recording)

    def _cuGraphGetEdges(self, graph, count):
        """The work is a chain, whose nodes are numbered by `id`. The first follows itself."""
        chain = self.live[graph]
        self._nodes.update({id(work): weakref.ref(work) for work in chain})
        heads = list(map(id, chain))
        kinds = [SimpleNamespace(type=int(getattr(work, "starts_early", 0))) for work in chain]
        return [heads[0], *heads[:-1]][:count], heads[:count], kinds[:count], len(chain)

    def _cuGraphKernelNodeGetParams(self, node):
        """Its function's handle is how many addresses it takes."""
        addresses = getattr(self._nodes[node](), "operands", ())
        self._values = (ctypes.c_uint64 * len(addresses))(*addresses)
        places = range(ctypes.addressof(self._values), 1 << 63, 8)[: len(addresses)]
        self._places = (ctypes.c_void_p * len(addresses))(*places)
        return SimpleNamespace(func=len(addresses), kernelParams=ctypes.addressof(self._places))

    def _cuFuncGetParamInfo(self, function, index):
        if index >= function:
            raise Failure(Result.CUDA_ERROR_INVALID_VALUE)
        return 8 * index, 8

    def _cuGraphRemoveDependencies(self, graph, tails, heads, kinds, count):
        for node in heads[:count]:
            self._nodes[node]().starts_early = None

    def _cuGraphAddDependencies(self, graph, tails, heads, kinds, count):
        for node, kind in zip(heads[:count], kinds, strict=True):
            self._nodes[node]().starts_early = bool(kind.type)

    _cuGraphGetEdges_v2 = _cuGraphGetEdges
    _cuGraphRemoveDependencies_v2 = _cuGraphRemoveDependencies
    _cuGraphAddDependencies_v2 = _cuGraphAddDependencies

    def _cuGraphInstantiate(self, graph, flags):
        if any(getattr(work, "starts_early", False) is None for work in self.live[graph]):
            self.violations.append("a graph lacks an edge")
        return self.create(list(self.live[graph]))

    def _cuGraphLaunch(self, graph, stream):
        for work in self.live[graph]:
            self.enqueue(stream, work)

    def _cuGraphDestroy(self, graph):
        self._destroy(graph)

    def _cuGraphExecDestroy(self, graph):
        self._destroy(graph)


def _host_bytes(address, size):
    return np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address))
