"""From the operator's settings to each model's cache on disk."""

import logging

from truetoken import __version__
from truetoken.batch import ModelShape, PageAccess
from truetoken.config import DEFAULT_DISK_GIB, EngineConfig
from truetoken.engine.cache.disk.disk_cache import DiskCache
from truetoken.engine.cache.disk.folder import PageFolder
from truetoken.errors import LoadError, setting
from truetoken.machine import size_text

logger = logging.getLogger(__name__)


def check_disk_settings(config: EngineConfig) -> None:
    """Refuses a folder that cannot be used, before any model is loaded. Raises LoadError."""
    if config.kv_cache_dir is not None:
        folder = _open_folder(config)
        logger.info("Cache on disk: up to %s in %s", size_text(folder.capacity), folder.path)
    elif config.kv_cache_disk is not None:
        raise LoadError(f"{setting('kv_cache_disk')} needs {setting('kv_cache_dir')}")


def open_disk_cache(
    config: EngineConfig, identity: str, access: PageAccess, shape: ModelShape
) -> DiskCache:
    """`identity` names the weights and the backend's settings that decide the bits."""
    folder = _open_folder(config)
    if folder.capacity < (least := 2 * sum(access.saved_page_bytes)):
        raise LoadError(
            f"{setting('kv_cache_disk')} is {folder.capacity:,} bytes, and this model needs at "
            f"least {size_text(least)}; give a size such as {DEFAULT_DISK_GIB}GiB"
        )
    # Only float32 promises the same bits in every release.
    release = "" if config.arithmetic == "float32" else __version__
    return DiskCache(folder, f"{identity} {release}", access, shape)


def _open_folder(config: EngineConfig) -> PageFolder:
    if not config.kv_cache_dir:  # most likely a shell variable that was not set
        raise LoadError(f"{setting('kv_cache_dir')} is empty")
    return PageFolder(config.kv_cache_dir, config.kv_cache_disk or DEFAULT_DISK_GIB << 30)
