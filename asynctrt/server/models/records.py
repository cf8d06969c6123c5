"""What is known of each model, and the part of that which outlasts the models' process.

An open goes on the record before it begins, so that a crash can be laid to it.
"""

import asyncio
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NoReturn, Protocol

from asynctrt.server.models.sources import Version
from asynctrt.server.models.versions import OpenVersion, Surroundings
from asynctrt.server.refusals import Refusal

UNLOADED = "unloaded"

Found = list[Version] | str
"""What is on disk, or the error in reading it."""


@dataclass(frozen=True)
class Record:
    due: Literal["nothing", "previous", "newest"]
    """What a new process is to load."""
    previous: list[Version] | None
    unfinished: list[Version]
    is_unloaded: bool
    sizes: dict[str, int]
    config: str


class Host(Surroundings, Protocol):
    """The process that the models are in."""

    def remember(self, name: str, record: Record | None) -> asyncio.Future[Any]:
        """The future is done once a crash can no longer lose it."""

    def end(self, reason: str) -> NoReturn:
        """Another process takes its place."""


@dataclass(eq=False)
class Entry:
    name: str
    path: Path
    versions: dict[str, OpenVersion] = field(default_factory=dict)
    loading: asyncio.Task[Refusal | None] | None = None
    """The last load that was asked for, until it ends."""
    waiters: int = 0
    failure: str = ""
    """Why it is not to be loaded on demand."""
    tried: Found | None = None
    previous: list[Version] | None = None
    """What was in service before an eviction or a restart, for when newer files do not load."""
    goes_back: bool = False
    """Whether its next load tries `previous` first. Nobody has asked for newer files."""
    unfinished: list[Version] = field(default_factory=list)
    """One for each open that has begun and not ended, in this process or one that died."""
    sizes: dict[str, int] = field(default_factory=dict)
    config: str = ""
    """What its last load request gave in place of the file."""
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)

    @property
    def is_idle(self) -> bool:
        return not (self.waiters or any(own.model.users for own in self.versions.values()))

    @property
    def last_used(self) -> float:
        return max(own.model.last_used for own in self.versions.values())

    @property
    def has_failed(self) -> bool:
        return not self.versions and self.failure not in ("", UNLOADED)

    @property
    def in_service(self) -> list[Version]:
        return [own.source for own in self.versions.values()]

    def record(self) -> Record:
        due: Literal["nothing", "previous", "newest"] = "nothing"
        if self.loading or self.has_failed:
            due = "previous" if self.goes_back else "newest"
        elif self.versions:
            due = "previous"
        previous = self.in_service or self.previous
        is_unloaded = self.failure == UNLOADED
        return Record(due, previous, self.unfinished, is_unloaded, self.sizes, self.config)

    def restore(self, record: Record) -> None:
        self.previous, self.goes_back = record.previous, record.due == "previous"
        self.unfinished, self.sizes, self.config = record.unfinished, record.sizes, record.config
        self.failure = UNLOADED if record.is_unloaded else ""
