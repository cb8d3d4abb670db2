"""Refusing what cannot fit, before it is allocated."""

import os

from jaxmodel.errors import InputError


def host_memory() -> int:
    """This machine's physical memory, in bytes."""
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def require_memory(needed: int, available: int, what: str, fix: str) -> None:
    if needed > available:
        raise InputError(
            f"{what} would take {needed / 1e9:,.1f} GB, and there are {available / 1e9:,.1f}; {fix}"
        )
