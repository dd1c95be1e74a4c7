"""From loaded models to the services that `serve` and `run-batch` route to."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from truetoken.config import ServiceConfig
from truetoken.server.monitoring.meter import MeteredClient
from truetoken.server.monitoring.metrics import Metrics
from truetoken.service import ServedModels, Service

if TYPE_CHECKING:
    from truetoken.cluster.launch import LoadedReplicas
    from truetoken.loading import LoadedModel


def served_models(
    loaded: "Sequence[LoadedModel | LoadedReplicas]",
    configs: Sequence[ServiceConfig],
    metrics: Metrics,
) -> ServedModels:
    return ServedModels(_metered(*pair, metrics) for pair in zip(loaded, configs, strict=True))


@contextmanager
def serving(model: "LoadedModel", config: ServiceConfig, metrics: Metrics) -> Iterator[Service]:
    """The Service of a model that will be unloaded."""
    try:
        yield _metered(model, config, metrics)
    finally:
        metrics.engines.pop(config.served_model_names[0], None)


def _metered(
    model: "LoadedModel | LoadedReplicas", config: ServiceConfig, metrics: Metrics
) -> Service:
    name = (*config.served_model_names, model.card.name)[0]
    return Service(model.card, model.tokenizer, MeteredClient(model.engine, metrics, name), config)
