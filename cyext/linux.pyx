"""System calls that Python lacks: prctl everywhere, and the rest in builds for old glibc, such as conda's."""

cimport cpython.exc
from cpython.buffer cimport PyBuffer_FillInfo
from posix.mman cimport MAP_ANONYMOUS, MAP_FAILED, MAP_FIXED, MAP_PRIVATE, MAP_SHARED
from posix.mman cimport PROT_NONE, PROT_READ, PROT_WRITE, madvise, mmap, munmap

cdef extern from "<unistd.h>":
    int getpagesize()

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
    """A system call's result, or OSError from errno if that is negative."""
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
    """A descriptor for the process. Unlike its pid, it can never come to mean another."""
    return checked(syscall(SYS_pidfd_open, pid, <long>0))


def pidfd_send_signal(long pidfd, long signum):
    """Signal the process of a descriptor from `pidfd_open`."""
    checked(syscall(SYS_pidfd_send_signal, pidfd, signum, NULL, <long>0))


def signal_main_thread(long pid, long signum):
    """Signal a process's main thread. With kill, the kernel may choose any of its threads."""
    checked(syscall(SYS_tgkill, pid, pid, signum))


def memfd_create(bytes name not None):
    """A file in memory, which no folder lists. `name` shows only in /proc."""
    return checked(syscall(SYS_memfd_create, <const char *>name, <long>CLOSE_ON_EXEC))


def keep_freed_memory(size):
    """Have malloc keep about so many freed bytes for reuse, and not give them back to the kernel."""
    keep_freed(min(max(size, 64 << 20), 2**31 - 1))


cdef size_t huge_page = 2 << 20
HUGE_PAGE_BYTES = huge_page


cdef class MemoryMap:
    """A writable buffer: the first `size` bytes of a file, or without one, new memory.

    Unlike Python's mmap, it begins at a multiple of the size of a huge page, as those need, and it keeps no
    descriptor. It is unmapped when nothing refers to it any more.
    """

    cdef char *start
    cdef size_t size
    cdef object __weakref__

    def __cinit__(self, size_t size, int fd=-1, *, bint shared=False):
        cdef size_t page = getpagesize()
        if not 0 < size < <size_t>1 << 62:
            raise ValueError(f"Cannot map {size} bytes.")
        cdef size_t length = (size + page - 1) // page * page
        cdef int flags = (MAP_SHARED if shared else MAP_PRIVATE) | (MAP_ANONYMOUS if fd < 0 else 0)
        # We reserve more addresses than we need, and give back those on each side of the aligned part.
        cdef size_t reserved = length + huge_page
        cdef char *room = <char *>mmap(NULL, reserved, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)
        if room == MAP_FAILED:
            cpython.exc.PyErr_SetFromErrno(OSError)
        cdef size_t lead = (huge_page - <size_t>room % huge_page) % huge_page
        if lead:
            munmap(room, lead)
        munmap(room + lead + length, huge_page - lead)
        self.start = room + lead
        self.size = size
        if mmap(self.start, size, PROT_READ | PROT_WRITE, flags | MAP_FIXED, fd, 0) == MAP_FAILED:
            cpython.exc.PyErr_SetFromErrno(OSError)

    def __dealloc__(self):
        if self.start:
            munmap(self.start, self.size)

    def __len__(self):
        return self.size

    def __getbuffer__(self, Py_buffer *view, int flags):
        PyBuffer_FillInfo(view, self, self.start, self.size, 0, flags)

    def advise(self, int advice):
        """madvise, for the whole map. Other threads run meanwhile."""
        cdef int result
        with nogil:
            result = madvise(self.start, self.size, advice)
        checked(result)
