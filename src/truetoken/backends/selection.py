"""Picks the backend for a checkpoint."""

import logging

from truetoken.backends.native import NativeBackend
from truetoken.batch import Backend
from truetoken.config import EngineConfig
from truetoken.kernels._native import Kernels
from truetoken.models.checkpoint import Checkpoint

logger = logging.getLogger(__name__)


def open_backend(checkpoint: Checkpoint, kernels: Kernels, config: EngineConfig) -> Backend:
    backend = NativeBackend(checkpoint, kernels, config.arithmetic)
    logger.info(
        "Backend: native, %s on %s kernels with %d threads; the same bits every time",
        config.arithmetic,
        kernels.name,
        kernels.num_threads,
    )
    return backend
