"""From loaded models to the services that `serve` and `run-batch` route to."""

from collections.abc import Sequence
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
    services = []
    for position, config in enumerate(configs):
        model = loaded[position]
        name = (*config.served_model_names, model.card.name)[0]
        client = MeteredClient(model.engine, metrics, name)
        services.append(Service(model.card, model.tokenizer, client, config))
    return ServedModels(services)
