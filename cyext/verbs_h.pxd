"""The part of rdma-core's verbs.h that verbs.pyx uses. The C compiler checks it against the real header."""

from libc.stdint cimport uint8_t, uint16_t, uint32_t, uint64_t

cdef extern from "<infiniband/verbs.h>" nogil:
    enum ibv_mtu:
        IBV_MTU_256
    enum ibv_port_state:
        IBV_PORT_ACTIVE
    enum ibv_qp_state:
        IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS
    enum ibv_qp_type:
        IBV_QPT_RC
    enum ibv_wr_opcode:
        IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ
    enum ibv_wc_status:
        IBV_WC_SUCCESS, IBV_WC_REM_ACCESS_ERR, IBV_WC_RETRY_EXC_ERR
    enum:
        IBV_TRANSPORT_IB, IBV_LINK_LAYER_ETHERNET, IBV_QPF_GRH_REQUIRED, IBV_SEND_SIGNALED
        IBV_GID_TYPE_ROCE_V1, IBV_GID_TYPE_ROCE_V2
        IBV_ACCESS_LOCAL_WRITE, IBV_ACCESS_REMOTE_WRITE, IBV_ACCESS_REMOTE_READ, IBV_ACCESS_RELAXED_ORDERING
        IBV_QP_STATE, IBV_QP_PKEY_INDEX, IBV_QP_PORT, IBV_QP_ACCESS_FLAGS
        IBV_QP_AV, IBV_QP_PATH_MTU, IBV_QP_DEST_QPN, IBV_QP_RQ_PSN
        IBV_QP_MAX_DEST_RD_ATOMIC, IBV_QP_MIN_RNR_TIMER
        IBV_QP_SQ_PSN, IBV_QP_TIMEOUT, IBV_QP_RETRY_CNT, IBV_QP_RNR_RETRY, IBV_QP_MAX_QP_RD_ATOMIC

    struct ibv_device:
        int transport_type
    struct ibv_context:
        ibv_device *device
    struct ibv_device_attr:
        char fw_ver[64]
        int max_qp_rd_atom
        int max_qp_init_rd_atom
        uint8_t phys_port_cnt
    struct ibv_port_attr:
        ibv_port_state state
        ibv_mtu active_mtu
        int gid_tbl_len
        uint32_t max_msg_sz
        uint16_t lid
        uint8_t link_layer
        uint8_t flags
    union ibv_gid:
        uint8_t raw[16]
    struct ibv_gid_entry:
        ibv_gid gid
        uint32_t gid_type
    struct ibv_pd
    struct ibv_cq
    struct ibv_comp_channel:
        int fd
    struct ibv_mr:
        uint32_t lkey
        uint32_t rkey
    struct ibv_qp:
        uint32_t qp_num
    struct ibv_qp_cap:
        uint32_t max_send_wr
        uint32_t max_recv_wr
        uint32_t max_send_sge
        uint32_t max_recv_sge
    struct ibv_qp_init_attr:
        ibv_cq *send_cq
        ibv_cq *recv_cq
        ibv_qp_cap cap
        ibv_qp_type qp_type
    struct ibv_global_route:
        ibv_gid dgid
        uint8_t sgid_index
        uint8_t hop_limit
        uint8_t traffic_class
    struct ibv_ah_attr:
        ibv_global_route grh
        uint16_t dlid
        uint8_t sl
        uint8_t is_global
        uint8_t port_num
    struct ibv_qp_attr:
        ibv_qp_state qp_state
        ibv_mtu path_mtu
        uint32_t rq_psn
        uint32_t sq_psn
        uint32_t dest_qp_num
        unsigned int qp_access_flags
        ibv_ah_attr ah_attr
        uint16_t pkey_index
        uint8_t max_rd_atomic
        uint8_t max_dest_rd_atomic
        uint8_t min_rnr_timer
        uint8_t port_num
        uint8_t timeout
        uint8_t retry_cnt
    struct ibv_sge:
        uint64_t addr
        uint32_t length
        uint32_t lkey
    struct ibv_send_wr:
        ibv_sge *sg_list
        int num_sge
        ibv_wr_opcode opcode
        unsigned int send_flags
        uint64_t remote_addr "wr.rdma.remote_addr"
        uint32_t rkey "wr.rdma.rkey"
    struct ibv_wc:
        ibv_wc_status status
        uint32_t vendor_err

    ibv_device **ibv_get_device_list(int *count)
    void ibv_free_device_list(ibv_device **devices)
    const char *ibv_get_device_name(ibv_device *device)
    ibv_context *ibv_open_device(ibv_device *device)
    int ibv_close_device(ibv_context *context)
    int ibv_query_device(ibv_context *context, ibv_device_attr *attr)
    int ibv_query_port(ibv_context *context, uint8_t port, ibv_port_attr *attr)
    int ibv_query_gid_ex(ibv_context *, uint32_t port, uint32_t index, ibv_gid_entry *entry, uint32_t flags)
    const char *ibv_port_state_str(ibv_port_state state)
    const char *ibv_wc_status_str(ibv_wc_status status)

    ibv_pd *ibv_alloc_pd(ibv_context *context)
    int ibv_dealloc_pd(ibv_pd *pd)
    ibv_mr *ibv_reg_mr_iova2(ibv_pd *pd, void *address, size_t size, uint64_t iova, unsigned int access)
    ibv_mr *ibv_reg_dmabuf_mr(ibv_pd *pd, uint64_t offset, size_t size, uint64_t iova, int fd, int access)
    int ibv_dereg_mr(ibv_mr *mr)

    ibv_comp_channel *ibv_create_comp_channel(ibv_context *context)
    int ibv_destroy_comp_channel(ibv_comp_channel *channel)
    ibv_cq *ibv_create_cq(ibv_context *context, int size, void *tag, ibv_comp_channel *channel, int vector)
    int ibv_destroy_cq(ibv_cq *cq)
    int ibv_req_notify_cq(ibv_cq *cq, int solicited_only)
    int ibv_get_cq_event(ibv_comp_channel *channel, ibv_cq **cq, void **tag)
    void ibv_ack_cq_events(ibv_cq *cq, unsigned int count)
    int ibv_poll_cq(ibv_cq *cq, int count, ibv_wc *completions)

    ibv_qp *ibv_create_qp(ibv_pd *pd, ibv_qp_init_attr *attr)
    int ibv_modify_qp(ibv_qp *qp, ibv_qp_attr *attr, int mask)
    int ibv_destroy_qp(ibv_qp *qp)
    int ibv_post_send(ibv_qp *qp, ibv_send_wr *request, ibv_send_wr **refused)
