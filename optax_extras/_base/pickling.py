"""Pickles name only what is public, so that files and private classes are free to change."""

import pkgutil
from typing import Any


class PublicName:
    """Stands for `optax_extras.<name>` in a `__reduce__`.

    Pickle would name a class by the module that defines it, and changing that would hide its source.
    """

    def __init__(self, name: str, module: str = "optax_extras") -> None:
        self._address = f"{module}:{name}"

    def __reduce__(self) -> tuple[Any, ...]:
        pkgutil.resolve_name(self._address)  # A name that is not exported must fail now, not on loading.
        return pkgutil.resolve_name, (self._address,)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:  # For `copy`, which uses `__reduce__` too.
        return pkgutil.resolve_name(self._address)(*args, **kwargs)
