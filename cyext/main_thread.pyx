"""What the main thread is doing, read safely from any thread.

Python 3.11 may collect garbage while it makes the object for a frame. A finalizer can then release the GIL,
the main thread returns from that frame, and the reader crashes or deadlocks. So the collector is off while we
read. That cannot be done in Python: another thread could run meanwhile, and have its own `gc.disable()`
undone.
"""

import sys
import threading

from cpython.object cimport PyObject

cdef extern from "Python.h":
    ctypedef struct PyFrameObject:
        pass
    int PyGC_Disable()
    int PyGC_Enable()
    object PyFrame_GetCode "(PyObject *)PyFrame_GetCode"(PyFrameObject *frame)
    int PyFrame_GetLasti(PyFrameObject *frame)
    int PyFrame_GetLineNumber(PyFrameObject *frame)


def stack():
    """The code, line and instruction of each frame at one moment, innermost first."""
    cdef PyFrameObject *raw
    ident = threading.main_thread().ident
    places = []
    was_collecting = PyGC_Disable()
    try:
        frame = sys._current_frames().get(ident)
        while frame is not None:
            raw = <PyFrameObject *><PyObject *>frame
            places.append((PyFrame_GetCode(raw), PyFrame_GetLineNumber(raw), PyFrame_GetLasti(raw)))
            frame = frame.f_back
    finally:
        if was_collecting:
            PyGC_Enable()
    return places


def exception():
    """The exception that it is handling, or None."""
    ident = threading.main_thread().ident
    was_collecting = PyGC_Disable()
    try:
        handled = sys._current_exceptions().get(ident)
    finally:
        if was_collecting:
            PyGC_Enable()
    # Python 3.11 gives a triple, like sys.exc_info().
    return handled[1] if isinstance(handled, tuple) else handled
