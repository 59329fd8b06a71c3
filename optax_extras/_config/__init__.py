"""Optimizers as plain JSON data, and back."""

from optax_extras._config.reading import from_config
from optax_extras._config.schedules import schedule
from optax_extras._config.writing import get_config

__all__ = ["from_config", "get_config", "schedule"]
