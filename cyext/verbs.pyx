# cython: auto_pickle=False, autotestdict=False
"""libibverbs: devices, memory regions and reliable queue pairs. Nothing here waits for the network.

Each object holds what it depends on, and none takes part in garbage collection, which could free them in any
order. A fork shares the kernel's objects with its parent, so it may neither use nor destroy them.
"""

cimport cython
from cpython.buffer cimport PyBUF_C_CONTIGUOUS, PyBuffer_Release, PyObject_GetBuffer
from cpython.ref cimport Py_INCREF
from libc.errno cimport EIO, ENODEV, ENOSYS, errno
from libc.stdint cimport uint8_t, uint16_t, uint32_t, uint64_t, uintptr_t
from libc.string cimport memcpy, memset
from posix.unistd cimport getpid
from verbs_h cimport *

import os
import threading

from otptorch.native.rdma_errors import AccessDenied, PeerUnreachable, RdmaError, TransferFailed, refusal

cdef enum:
    DEPTH = 16
    HUGE_PAGE = 1 << 21

QUEUE_DEPTH = DEPTH


cdef int check(int code, str call) except -1:
    """For calls that return an errno, or with some providers -1."""
    if code:
        raise refusal(call, code if code > 0 else errno or EIO)
    return 0


cdef int made(void *result, str call) except -1:
    """For calls that return a pointer, which is NULL if they fail."""
    return check(-1 if result == NULL else 0, call)


def device_names():
    """The names of this host's RDMA devices, such as mlx5_0."""
    cdef int count = 0
    cdef ibv_device **found
    with nogil:
        found = ibv_get_device_list(&count)
    if found == NULL and errno == ENOSYS:  # The kernel has no RDMA support loaded.
        return []
    made(found, "ibv_get_device_list")
    try:
        return [ibv_get_device_name(found[index]).decode() for index in range(count)]
    finally:
        ibv_free_device_list(found)


@cython.final
@cython.no_gc
cdef class Device:
    """An open device, with one protection domain.

    With `relaxed_ordering`, the writes of one transfer may reach memory in any order, which some processors
    need for full speed. libibverbs drops the flag where the kernel does not know it.
    """

    cdef ibv_context *context
    cdef ibv_pd *pd
    cdef int pid
    cdef uint64_t next_address
    cdef readonly str name, firmware
    cdef readonly int port_count, reads_at_once
    cdef readonly bint has_ib_transport, relaxed_ordering

    def __cinit__(self, str name not None, *, bint relaxed_ordering=False):
        cdef int count = 0, index, code
        cdef ibv_device **found
        cdef ibv_device_attr attr
        self.name, self.pid = name, getpid()
        self.relaxed_ordering = relaxed_ordering
        with nogil:
            found = ibv_get_device_list(&count)
        made(found, "ibv_get_device_list")
        try:
            for index in range(count):
                if ibv_get_device_name(found[index]).decode() == name:
                    with nogil:
                        self.context = ibv_open_device(found[index])
                    made(self.context, "ibv_open_device")
                    break
            else:
                raise refusal(f"Opening {name}", ENODEV)
        finally:
            ibv_free_device_list(found)
        with nogil:
            code = ibv_query_device(self.context, &attr)
        check(code, "ibv_query_device")
        with nogil:
            self.pd = ibv_alloc_pd(self.context)
        made(self.pd, "ibv_alloc_pd")
        self.firmware, self.port_count = attr.fw_ver.decode(errors="replace"), attr.phys_port_cnt
        self.reads_at_once = min(attr.max_qp_rd_atom, attr.max_qp_init_rd_atom, <int>DEPTH)
        self.has_ib_transport = self.context.device.transport_type == IBV_TRANSPORT_IB

    def __dealloc__(self):
        if self.pid == getpid():
            with nogil:
                if self.pd:
                    ibv_dealloc_pd(self.pd)
                if self.context:
                    ibv_close_device(self.context)

    cdef int check_process(self) except -1:
        if self.pid != getpid():
            raise RdmaError(f"{self.name} was opened before this process forked. Open it again here.")
        return 0

    cdef int query_port(self, uint8_t port, ibv_port_attr *attr) except -1:
        cdef int code
        self.check_process()
        with nogil:
            code = ibv_query_port(self.context, port, attr)
        return check(code, "ibv_query_port")

    def port(self, uint8_t number):
        """(state, whether it is Ethernet, LID, MTU in bytes, the largest message). Ports count from 1."""
        cdef ibv_port_attr attr
        self.query_port(number, &attr)
        state = "active" if attr.state == IBV_PORT_ACTIVE else ibv_port_state_str(attr.state).decode()
        is_ethernet = attr.link_layer == IBV_LINK_LAYER_ETHERNET
        return state, is_ethernet, attr.lid, 128 << <int>attr.active_mtu, attr.max_msg_sz

    def gids(self, uint8_t port):
        """(index, GID, RoCE version or 0) for each entry in use."""
        cdef ibv_port_attr attr
        cdef ibv_gid_entry entry
        cdef int index, code
        self.query_port(port, &attr)
        versions, found = {IBV_GID_TYPE_ROCE_V1: 1, IBV_GID_TYPE_ROCE_V2: 2}, []
        for index in range(min(attr.gid_tbl_len, 256)):  # A route names its GID in one byte.
            with nogil:
                code = ibv_query_gid_ex(self.context, port, index, &entry, 0)
            if code == 0:  # An entry may be empty, or belong to another network namespace.
                found.append((index, (<char *>entry.gid.raw)[:16], versions.get(entry.gid_type, 0)))
        return found

    def register(self, buffer, *, bint remote_read=False, bint remote_write=False):
        """Pin a contiguous buffer, which cannot be freed or resized until the region is closed."""
        cdef Region region = Region.__new__(Region)
        PyObject_GetBuffer(buffer, &region.view, PyBUF_C_CONTIGUOUS)
        region.writable = not region.view.readonly
        self.pin(region, <uintptr_t>region.view.buf, region.view.len, -1, 0, remote_read, remote_write)
        return region

    def register_gpu(self, uintptr_t pointer, size_t size, owner not None, *, int dmabuf=-1,
                     uint64_t dmabuf_offset=0, bint remote_read=False, bint remote_write=False):
        """GPU memory, which `owner` keeps allocated: through a dmabuf, or without one through peermem."""
        cdef Region region = Region.__new__(Region)
        region.owner, region.writable = owner, True
        region.is_on_gpu = True
        self.pin(region, pointer, size, dmabuf, dmabuf_offset, remote_read, remote_write)
        return region

    cdef int pin(self, Region region, uintptr_t pointer, size_t size, int dmabuf, uint64_t offset,
                 bint remote_read, bint remote_write) except -1:
        """Register `region`'s memory: by its pointer, or if `dmabuf` is a descriptor, through that."""
        cdef int access = IBV_ACCESS_LOCAL_WRITE if region.writable else 0
        self.check_process()
        if size == 0:
            raise ValueError("An empty buffer cannot be registered. It needs no transfer.")
        if remote_write and not region.writable:
            raise ValueError("A read-only buffer cannot take remote writes. Use a bytearray or a tensor.")
        access |= IBV_ACCESS_REMOTE_READ * remote_read | IBV_ACCESS_REMOTE_WRITE * remote_write
        if self.relaxed_ordering:
            access |= IBV_ACCESS_RELAXED_ORDERING
        # Devices reuse keys, and allocators reuse pointers. So each region gets addresses of its own, or a
        # peer that remembers a closed region could reach a new one.
        region.address = HUGE_PAGE + self.next_address + pointer % HUGE_PAGE
        self.next_address = (self.next_address + (size // HUGE_PAGE + 2) * HUGE_PAGE) % (1ULL << 46)
        region.device, region.size = self, size
        with nogil:
            if dmabuf < 0:
                region.mr = ibv_reg_mr_iova2(self.pd, <void *>pointer, size, region.address, access)
            else:
                region.mr = ibv_reg_dmabuf_mr(self.pd, offset, size, region.address, dmabuf, access)
        made(region.mr, "ibv_reg_mr" if dmabuf < 0 else "ibv_reg_dmabuf_mr")
        region.key = region.mr.rkey
        return 0


@cython.final
@cython.no_gc
cdef class Region:
    """Registered memory, made by a Device. A peer reaches it with `address` and `key`."""

    cdef ibv_mr *mr
    cdef Py_buffer view
    cdef Device device
    cdef object owner
    # How many posted requests use this region. It cannot be closed meanwhile.
    cdef Py_ssize_t in_flight
    cdef bint writable
    cdef readonly uint64_t address
    cdef readonly size_t size
    cdef readonly uint32_t key
    cdef readonly bint is_on_gpu

    cdef int release(self) noexcept:
        """Deregister the memory and let go of it. Returns an errno, or 0."""
        cdef ibv_mr *mr = self.mr
        cdef int code = 0
        self.mr = NULL
        if mr and self.device.pid == getpid():
            with nogil:
                code = ibv_dereg_mr(mr)
        if code:  # The device may still write there, so the memory must never be reused.
            Py_INCREF(self.owner)
            memset(&self.view, 0, sizeof(self.view))
        else:
            PyBuffer_Release(&self.view)
        self.owner = None
        return code

    def __dealloc__(self):
        self.release()

    def close(self):
        """Once this returns, no peer can reach the memory."""
        if self.in_flight:
            raise RdmaError("A transfer is using this region. Wait for it, or close its queue pair first.")
        if self.mr:
            check(self.release(), "ibv_dereg_mr")

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()


@cython.final
@cython.no_gc
cdef class QueuePair:
    """One end of a reliable connection, with a completion queue of its own."""

    cdef ibv_comp_channel *channel
    cdef ibv_cq *cq
    cdef ibv_qp *qp
    cdef Device device
    cdef uint8_t port
    cdef bint is_connected
    cdef list regions  # Of the requests in flight, which complete in order.
    cdef object lock  # Held while the GIL is not, so that no other thread destroys the queue pair.
    cdef readonly uint32_t number

    def __cinit__(self, Device device not None, uint8_t port, uint16_t pkey_index=0):
        cdef ibv_qp_init_attr init
        cdef ibv_qp_attr attr
        self.device, self.port, self.regions, self.lock = device, port, [], threading.RLock()
        device.check_process()
        with nogil:
            self.channel = ibv_create_comp_channel(device.context)
        made(self.channel, "ibv_create_comp_channel")
        os.set_blocking(self.channel.fd, False)
        with nogil:
            self.cq = ibv_create_cq(device.context, DEPTH + 1, NULL, self.channel, 0)
        made(self.cq, "ibv_create_cq")
        check(ibv_req_notify_cq(self.cq, 0), "ibv_req_notify_cq")
        memset(&init, 0, sizeof(init))
        init.send_cq = init.recv_cq = self.cq
        init.qp_type, init.cap.max_send_wr = IBV_QPT_RC, DEPTH
        init.cap.max_recv_wr = init.cap.max_send_sge = init.cap.max_recv_sge = 1
        with nogil:
            self.qp = ibv_create_qp(device.pd, &init)
        made(self.qp, "ibv_create_qp")
        self.number = self.qp.qp_num
        memset(&attr, 0, sizeof(attr))
        attr.port_num, attr.qp_access_flags = port, IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE
        attr.pkey_index = pkey_index
        self.move(&attr, IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS)

    def __dealloc__(self):
        if self.device is not None and self.device.pid == getpid():
            self.destroy()
            with nogil:
                if self.cq:
                    ibv_destroy_cq(self.cq)
                if self.channel:
                    ibv_destroy_comp_channel(self.channel)

    cdef int destroy(self) noexcept:
        """Destroy the queue pair, which ends all that is in flight. Returns an errno, or 0."""
        cdef int code = 0
        if self.qp:
            with nogil:
                code = ibv_destroy_qp(self.qp)
            self.qp = NULL
        while self.regions:
            (<Region>self.regions.pop()).in_flight -= 1
        return code

    cdef int check_open(self) except -1:
        if self.qp == NULL:
            raise RdmaError("This queue pair was closed, or one of its transfers failed. Connect a new one.")
        return 0

    cdef object locked(self):
        self.device.check_process()  # First: a fork may have inherited the lock held.
        return self.lock

    cdef int move(self, ibv_qp_attr *attr, ibv_qp_state state, int mask) except -1:
        """Take the queue pair to `state`, setting the fields of `attr` that `mask` names."""
        cdef int code
        attr.qp_state = state
        with nogil:
            code = ibv_modify_qp(self.qp, attr, IBV_QP_STATE | mask)
        return check(code, "ibv_modify_qp")

    def connect(self, *, uint32_t number, uint16_t lid, bytes gid not None, uint8_t gid_index,
                unsigned int mtu, uint32_t send_psn, uint32_t receive_psn, uint8_t reads_at_once,
                uint8_t traffic_class=0, uint8_t service_level=0, uint8_t ack_timeout=20, uint8_t retries=7):
        """`number`, `lid` and `gid` are the peer's. With a `lid` of 0, packets are routed by GID."""
        cdef ibv_qp_attr attr
        cdef ibv_port_attr port
        if len(gid) != 16 or mtu not in (256, 512, 1024, 2048, 4096):
            raise ValueError("A GID has 16 bytes, and an MTU is a power of two from 256 to 4096.")
        memset(&attr, 0, sizeof(attr))
        # The enum counts from 1 for 256 bytes.
        attr.path_mtu = <ibv_mtu><int>(int(mtu).bit_length() - 8)
        attr.dest_qp_num, attr.rq_psn, attr.sq_psn = number, receive_psn, send_psn
        attr.max_rd_atomic = attr.max_dest_rd_atomic = reads_at_once
        attr.min_rnr_timer, attr.timeout, attr.retry_cnt = 12, ack_timeout, retries
        attr.ah_attr.sl = service_level
        attr.ah_attr.port_num, attr.ah_attr.dlid = self.port, lid
        self.device.query_port(self.port, &port)
        # InfiniBand's virtual functions, as in a cloud, share a LID and refuse a route without a GID.
        attr.ah_attr.is_global = lid == 0 or (port.flags & IBV_QPF_GRH_REQUIRED) != 0
        attr.ah_attr.grh.sgid_index, attr.ah_attr.grh.hop_limit = gid_index, 255
        attr.ah_attr.grh.traffic_class = traffic_class
        memcpy(attr.ah_attr.grh.dgid.raw, <const char *>gid, 16)
        with self.locked():
            self.check_open()
            self.move(&attr, IBV_QPS_RTR, IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN
                      | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER)
            self.move(&attr, IBV_QPS_RTS, IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT
                      | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC)
            self.is_connected = True

    def post(self, Region region not None, size_t offset, uint32_t size, uint64_t address, uint32_t key, *,
             bint write):
        """Begin to read the peer's `address` into the region, or to write the region there."""
        cdef ibv_sge piece
        cdef ibv_send_wr request
        cdef ibv_send_wr *refused
        cdef int code
        with self.locked():
            self.check_open()
            if not self.is_connected or len(self.regions) == DEPTH:
                raise RdmaError("This queue pair is full, or not connected. Call poll or connect first.")
            if region.mr == NULL or region.device is not self.device:
                raise ValueError("The region is closed, or belongs to another Device. Register it here.")
            if not 0 < size <= region.size or offset > region.size - size:
                raise ValueError(f"{size} bytes at {offset} are not within a region of {region.size}.")
            if not write and not region.writable:
                raise ValueError("Cannot read into a read-only buffer. Use a bytearray or a tensor.")
            piece.addr, piece.length, piece.lkey = region.address + offset, size, region.mr.lkey
            memset(&request, 0, sizeof(request))
            request.sg_list, request.num_sge, request.send_flags = &piece, 1, IBV_SEND_SIGNALED
            request.opcode = IBV_WR_RDMA_WRITE if write else IBV_WR_RDMA_READ
            request.remote_addr, request.rkey = address, key
            self.regions.append(region)
            region.in_flight += 1
            with nogil:
                code = ibv_post_send(self.qp, &request, &refused)
            if code:
                self.destroy()
            check(code, "ibv_post_send")

    def poll(self):
        """How many requests have completed since the last call. A failed one closes the queue pair."""
        cdef ibv_wc done[DEPTH]
        cdef ibv_cq *cq
        cdef void *tag
        cdef int count, index
        with self.locked():
            self.check_open()
            with nogil:
                while ibv_get_cq_event(self.channel, &cq, &tag) == 0:
                    ibv_ack_cq_events(cq, 1)
                # Armed before it is emptied, or a completion in between would wake nobody.
                count = -1 if ibv_req_notify_cq(self.cq, 0) else ibv_poll_cq(self.cq, DEPTH, done)
            if count < 0:
                self.destroy()
                raise refusal("ibv_poll_cq", EIO)
            for index in range(count):
                if done[index].status != IBV_WC_SUCCESS:
                    self.destroy()
                    kinds = {IBV_WC_REM_ACCESS_ERR: AccessDenied, IBV_WC_RETRY_EXC_ERR: PeerUnreachable}
                    raise kinds.get(done[index].status, TransferFailed)(
                        ibv_wc_status_str(done[index].status).decode(), done[index].vendor_err
                    )
                (<Region>self.regions.pop(0)).in_flight -= 1
            return count

    def fileno(self):
        """Readable when `poll` may have news. It stays valid for as long as this object lives."""
        return self.channel.fd

    def close(self):
        """Abandon what is in flight. Once this returns, the device touches no memory on its behalf."""
        if self.device.pid == getpid():
            with self.lock:
                check(self.destroy(), "ibv_destroy_qp")
