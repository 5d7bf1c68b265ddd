"""The process attributes that keep a supervised process from outliving its owner."""

cimport cpython.exc

cdef extern from "<sys/prctl.h>" nogil:
    int prctl(int option, ...)
    enum:
        PR_SET_PDEATHSIG
        PR_SET_CHILD_SUBREAPER
        PR_SET_NAME


cdef int set_option(int option, unsigned long value) except -1:
    cdef unsigned long unused = 0
    if prctl(option, value, unused, unused, unused) != 0:
        cpython.exc.PyErr_SetFromErrno(OSError)
    return 0


def set_parent_death_signal(unsigned long signum):
    """Have the kernel send this signal when the parent ends. 0 turns it off."""
    set_option(PR_SET_PDEATHSIG, signum)


def become_subreaper():
    """Adopt this process's orphaned descendants, which would otherwise go to init."""
    set_option(PR_SET_CHILD_SUBREAPER, 1)


def set_name(bytes name not None):
    """Set the name that ps and top show. The kernel keeps 15 bytes."""
    set_option(PR_SET_NAME, <unsigned long><const char *>name)
