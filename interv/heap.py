"""Handing freed memory back to the system."""

import ctypes
import platform


def trim() -> None:
    """glibc keeps what a model's passes free between its smaller blocks: some 300 MB after a pool with BERT."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
