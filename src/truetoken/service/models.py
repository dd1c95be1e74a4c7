"""The models that one server offers, by name."""

from collections.abc import Callable, Iterable, Iterator

from truetoken.cards import LoadedAdapter
from truetoken.errors import LoadError, ModelNotFoundError
from truetoken.service.service import Service

Task = Callable[[Service], bool]
"""Says whether a model can do a route's job."""


def can_generate(service: Service) -> bool:
    """Whether the model is a default for generation. An embedding decoder must be named."""
    return service.card.pooling is None


def can_chat(service: Service) -> bool:
    return can_generate(service) and service.chat_template is not None


def can_fill_masks(service: Service) -> bool:
    return service.card.mask_id is not None


def can_tokenize(service: Service) -> bool:
    return True


class ServedModels:
    """A server's Services by name: one for each model, and one for each adapter."""

    def __init__(self, services: Iterable[Service]) -> None:
        self._by_name: dict[str, Service] = {}
        for service in services:
            self.add(service)
        for base in self:
            for adapter in base.card.adapters:
                self.add(base.with_adapter(LoadedAdapter(adapter)))
        # By base, what loads an adapter from a name and a path. Empty unless clients may do so.
        self.adapter_loaders: dict[Service, Callable[[str, str], LoadedAdapter]] = {}
        self.default = next(iter(self))
        self.limits = self.default.limits

    def __iter__(self) -> Iterator[Service]:
        return iter(dict.fromkeys(self._by_name.values()))

    @property
    def healthy(self) -> bool:
        return all(service.healthy for service in self)

    def add(self, service: Service) -> None:
        for name in service.model_names:
            if self._by_name.get(name, service) is not service:
                raise LoadError(f"two models have the name {name!r}; see --served-model-name")
        self._by_name |= dict.fromkeys(service.model_names, service)

    def remove(self, service: Service) -> None:
        self._by_name = {name: one for name, one in self._by_name.items() if one is not service}

    def resolve(self, name: str | None, task: Task = can_generate) -> Service:
        """The named model, or else the first that can do the task.

        Where none can, or the named one cannot, its Service refuses the call and says why.
        """
        if not name:
            return next(filter(task, self), self.default)
        if name not in self._by_name:
            offered = " or ".join(repr(service.model_names[0]) for service in self)
            raise ModelNotFoundError(
                f"The model {name[:200]!r} is not served here. Ask for {offered}, "
                "or start the server with --served-model-name.",
                "model",
                "model_not_found",
            )
        return self._by_name[name]
