"""Operators: primitives, and torch's operators as composites of them or as opaque library calls."""

import importlib
import pkgutil

for _family in pkgutil.iter_modules(__path__):  # Importing a family registers it.
    importlib.import_module(f"{__name__}.{_family.name}")
