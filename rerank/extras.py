"""Imports of the optional dependencies, which the package's extras install."""

from importlib import import_module
from types import ModuleType


def import_optional(module: str, extra: str) -> ModuleType:
    """Import `module`, or raise `ModuleNotFoundError` with the command that installs `extra`."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        message = f"This needs {error.name}. {format_install_hint(extra)}"
        raise ModuleNotFoundError(message, name=error.name) from error


def format_install_hint(extra: str) -> str:
    """Return the commands that install `extra`: in a clone, and after any other installation."""
    from importlib import metadata  # slow to import, and --help does not need it

    declared = (line.partition(";") for line in metadata.requires("audience-rerank") or ())
    needed = [f'"{name.strip()}"' for name, _, marker in declared if f"== '{extra}'" in marker]
    return f'In a clone, run pip install ".[{extra}]". Elsewhere: pip install {" ".join(needed)}'
