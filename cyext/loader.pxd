# Vendor libraries are opened at run time, so that building needs no SDK.

from posix.dlfcn cimport RTLD_LOCAL, RTLD_NOW, dlerror, dlopen, dlsym


cdef inline void *open_library(bytes path) except NULL:
    """dlopen a library. It is never closed: these libraries leave threads and exit handlers behind."""
    cdef const char *name = path
    cdef void *library
    with nogil:
        library = dlopen(name, RTLD_NOW | RTLD_LOCAL)
    if library == NULL:
        raise OSError(dlerror().decode(errors="replace"))
    return library


cdef inline bint bind_if_present(void *library, void *slot, bytes name) except -1:
    """Store the library's function `name`, or NULL, in the pointer at `slot`. Returns whether it has one."""
    cdef void *function = dlsym(library, name)
    (<void **>slot)[0] = function
    return function != NULL


cdef inline int bind(void *library, void *slot, bytes name) except -1:
    """The same, for a function that we cannot do without."""
    if not bind_if_present(library, slot, name):
        raise OSError(f"it has no {name.decode()}")
    return 0


cdef inline str text_of(const char *text):
    return "" if text == NULL else text.decode("utf-8", "replace")
