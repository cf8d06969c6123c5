"""Clients' system shared memory.

It is read and written as a file, and never mapped: a client that shrinks a mapped file would kill
the process that next touched it.
"""

import os
import stat
from pathlib import Path

from msgspec import Struct

from asynctrt.server.refusals import Refusal

_FOLDER = Path("/dev/shm")
_MOST = 4096


class Registration(Struct, frozen=True):
    name: str
    key: str
    offset: int
    size: int
    path: str
    """The registering process's descriptor, which still opens once the client unlinks its key."""
    inode: int


class Region:
    def __init__(self, registration: Registration, descriptor: int) -> None:
        self.registration = registration
        self._descriptor: int | None = descriptor

    def check(self, offset: int, size: int) -> int:
        own = self.registration
        if self._descriptor is None:
            raise Refusal(400, f"shared memory region {own.name!r} was unregistered while in use")
        length = min(own.size, os.fstat(self._descriptor).st_size - own.offset)
        if offset + size > length:
            raise Refusal(
                400,
                f"{size} bytes at offset {offset} lie outside shared memory region {own.name!r}, "
                f"which has {max(length, 0)}",
            )
        return self._descriptor

    def read(self, offset: int, size: int, room: memoryview | None) -> bytes | memoryview:
        """It is short if the region has just shrunk."""
        descriptor, start = self.check(offset, size), self.registration.offset + offset
        if room is None:
            return os.pread(descriptor, size, start)
        return room[: os.preadv(descriptor, [room], start)]

    def write(self, offset: int, data: bytes | memoryview) -> None:
        done = 0
        while done < len(data):
            descriptor = self.check(offset, len(data))
            try:
                done += os.pwrite(descriptor, data[done:], self.registration.offset + offset + done)
            except OSError as error:
                raise self._cannot_write(error) from None

    def reserve(self, offset: int, size: int) -> None:
        """A region has no pages until it is written, and by then there may be none to be had."""
        try:
            if size:
                os.posix_fallocate(
                    self.check(offset, size), self.registration.offset + offset, size
                )
        except OSError as error:
            raise self._cannot_write(error) from None

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None

    def _cannot_write(self, error: OSError) -> Refusal:
        name = self.registration.name
        return Refusal(507, f"cannot write shared memory region {name!r}: {error.strerror}")


class Regions:
    """The supervisor registers them, and each front follows."""

    def __init__(self, *, has_others: bool = False) -> None:
        """With `has_others`, a name that it lacks may be CUDA's."""
        self._regions: dict[str, Region] = {}
        self._has_others = has_others

    def is_elsewhere(self, name: str) -> bool:
        return self._has_others and name not in self._regions

    def __getitem__(self, name: str) -> Region:
        if (region := self._regions.get(name)) is None:
            raise Refusal(400, f"no shared memory region is registered as {name!r}")
        return region

    def registrations(self) -> list[Registration]:
        return [region.registration for region in self._regions.values()]

    def register(self, name: str, key: str, offset: int, size: int) -> Registration:
        if not name or name in self._regions:
            problem = "is registered already" if name else "needs a name"
            raise Refusal(400, f"shared memory region {name!r} {problem}")
        if len(self._regions) >= _MOST:
            raise Refusal(429, f"{_MOST:,} shared memory regions are registered already")
        descriptor = _open(key)
        path = f"/proc/{os.getpid()}/fd/{descriptor}"
        registration = Registration(name, key, offset, size, path, os.fstat(descriptor).st_ino)
        region = Region(registration, descriptor)
        try:
            region.check(0, size)
        except Refusal:
            region.close()
            raise
        self._regions[name] = region
        return registration

    def follow(self, registration: Registration) -> None:
        """One that has been unregistered meanwhile is passed over."""
        if (known := self._regions.get(registration.name)) and known.registration == registration:
            return
        self.unregister(registration.name)
        try:
            descriptor = os.open(registration.path, os.O_RDWR)
        except OSError:
            return
        if os.fstat(descriptor).st_ino == registration.inode:
            self._regions[registration.name] = Region(registration, descriptor)
        else:
            os.close(descriptor)

    def unregister(self, name: str) -> None:
        """With no name, all of them."""
        for own in [name] if name else list(self._regions):
            if region := self._regions.pop(own, None):
                region.close()


def check_room(name: str, size: int, room: int) -> None:
    if size > room:
        raise Refusal(
            400, f"output {name!r} has {size} bytes, but its shared_memory_byte_size is {room}"
        )


def _open(key: str) -> int:
    if "/" in (name := key.lstrip("/")):
        raise Refusal(400, f"the shared memory key {key!r} must be one name, such as '/images'")
    try:
        if stat.S_ISREG((_FOLDER / name).lstat().st_mode):
            return os.open(_FOLDER / name, os.O_RDWR | os.O_NOFOLLOW)
        problem = "it is not shared memory"
    except (OSError, ValueError) as error:
        problem = getattr(error, "strerror", None) or str(error)
    raise Refusal(400, f"cannot open the shared memory key {key!r}: {problem}")
