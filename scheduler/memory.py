"""Gives freed memory back to the system. After one huge request, glibc would keep gigabytes."""

import ctypes

import psutil

GROWTH = 200 << 20  # bytes since the last time; trimming takes milliseconds, so it is rare


class Trimmer:
    def __init__(self) -> None:
        self._trim = getattr(ctypes.CDLL(None), "malloc_trim", None)  # Only glibc has it.
        self._process = psutil.Process()
        self._resident = self._process.memory_info().rss

    def trim_if_grown(self) -> None:
        if self._trim and self._process.memory_info().rss > self._resident + GROWTH:
            self._trim(0)
            self._resident = self._process.memory_info().rss
