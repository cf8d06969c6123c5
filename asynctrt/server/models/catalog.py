"""The models that a server has, by name and version."""

from abc import ABC, abstractmethod

from asynctrt.server.models.served import ServedModel
from asynctrt.server.refusals import Refusal


class Catalog(ABC):
    @abstractmethod
    def in_service(self, name: str, version: str) -> ServedModel | None:
        """The newest, with no version. It stays open if its `with` block begins at once."""

    async def find(self, name: str, version: str, timeout: float | None = None) -> ServedModel:
        """The same, but it may wait for a load."""
        if (model := self.in_service(name, version)) is None:
            raise no_such_model(name, version)
        return model

    @abstractmethod
    def loaded(self) -> list[ServedModel]:
        """Each model's versions are in rising order."""

    async def refresh(self) -> None:  # noqa: B027 - Only a repository can gain models unseen.
        pass

    async def is_ready(self, name: str, version: str) -> bool:
        found = [own for own in self.loaded() if own.name == name and version in ("", own.version)]
        return bool(found and found[-1].servable.health)

    async def is_all_ready(self) -> bool:
        return all(model.servable.health for model in self.loaded())

    def has_faulted(self) -> bool:
        return any(model.has_faulted for model in self.loaded())

    def index(self, only_ready: bool) -> list[dict[str, str]]:
        return [
            {
                "name": model.name,
                "version": model.version,
                "state": "READY" if health else "UNAVAILABLE",
                "reason": "" if health else Refusal(503, str(health)).message,
            }
            for model in self.loaded()
            if (health := model.servable.health) or not only_ready
        ]


def no_such_model(name: str, version: str, why: str = "") -> Refusal:
    which = f"{name!r} version {version!r}" if version else repr(name)
    return Refusal(404, f"Request for unknown model: {which} is not found{': ' * bool(why)}{why}")
