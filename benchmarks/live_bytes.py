"""The most memory that a process has had in use, as opposed to the most that it has been given."""

import ctypes
import threading
import time

FIELDS = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"


class HeapInfo(ctypes.Structure):
    """glibc's `struct mallinfo2`."""

    _fields_ = tuple((name, ctypes.c_size_t) for name in FIELDS.split())


class LiveBytes:
    """Samples what malloc has handed out, each millisecond. That takes time, so the step's figure suffers."""

    def __init__(self):
        self._heap_info = ctypes.CDLL(None).mallinfo2
        self._heap_info.restype = HeapInfo
        self.most = self._first = self._sample()
        threading.Thread(target=self._watch, daemon=True).start()

    def _sample(self):
        heap = self._heap_info()
        return heap.uordblks + heap.hblkhd

    def _watch(self):
        while True:
            self.most = max(self.most, self._sample())
            time.sleep(0.001)

    @property
    def rise_mib(self):
        return (self.most - self._first) >> 20
