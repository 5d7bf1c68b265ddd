"""System calls that Python lacks: prctl everywhere, and the rest in builds for old glibc, such as conda's."""

cimport cpython.exc

cdef extern from "<sys/prctl.h>" nogil:
    int prctl(int option, ...)
    enum:
        PR_SET_PDEATHSIG
        PR_SET_CHILD_SUBREAPER
        PR_SET_NAME

cdef extern from *:
    """
    #include <sys/syscall.h>
    #include <unistd.h>
    #ifndef SYS_pidfd_open  /* Old headers. These two have the same number on every architecture. */
    #define SYS_pidfd_send_signal 424
    #define SYS_pidfd_open 434
    #endif
    #define CLOSE_ON_EXEC 1  /* MFD_CLOEXEC */
    """
    long syscall(long number, ...)
    enum:
        SYS_pidfd_open
        SYS_pidfd_send_signal
        SYS_memfd_create
        SYS_tgkill
        CLOSE_ON_EXEC

cdef extern from *:
    """
    #include <malloc.h>
    static void keep_freed(int bytes) {
    #ifdef __GLIBC__
        /* Setting either stops glibc from raising the other by itself, so this is set to its ceiling. */
        mallopt(M_MMAP_THRESHOLD, 32 << 20);
        mallopt(M_TRIM_THRESHOLD, bytes);
    #endif
    }
    """
    void keep_freed(int bytes)


cdef long checked(long result) except -1:
    if result < 0:
        cpython.exc.PyErr_SetFromErrno(OSError)
    return result


cdef int set_option(int option, unsigned long value) except -1:
    cdef unsigned long unused = 0
    return checked(prctl(option, value, unused, unused, unused))


def set_parent_death_signal(unsigned long signum):
    """Have the kernel send this signal when the parent ends. 0 turns it off."""
    set_option(PR_SET_PDEATHSIG, signum)


def become_subreaper():
    """Adopt this process's orphaned descendants, which would otherwise go to init."""
    set_option(PR_SET_CHILD_SUBREAPER, 1)


def set_name(bytes name not None):
    """Set the name that ps and top show. The kernel keeps 15 bytes."""
    set_option(PR_SET_NAME, <unsigned long><const char *>name)


def pidfd_open(long pid):
    return checked(syscall(SYS_pidfd_open, pid, <long>0))


def pidfd_send_signal(long pidfd, long signum):
    checked(syscall(SYS_pidfd_send_signal, pidfd, signum, NULL, <long>0))


def signal_main_thread(long pid, long signum):
    checked(syscall(SYS_tgkill, pid, pid, signum))


def memfd_create(bytes name not None):
    return checked(syscall(SYS_memfd_create, <const char *>name, <long>CLOSE_ON_EXEC))


def keep_freed_memory(size):
    """Have malloc keep about so many freed bytes for reuse, and not give them back to the kernel."""
    keep_freed(min(max(size, 64 << 20), 2**31 - 1))
