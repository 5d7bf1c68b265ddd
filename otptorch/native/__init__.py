"""The modules that are compiled from cyext/, and the Python that makes them convenient.

linux         system calls that Python lacks
main_thread   the main thread's stack and exception, for other threads
gpu/          the GPU driver and the collectives library, on CUDA and on ROCm
verbs         RDMA. rdma.py chooses a port, rdma_connection.py moves bytes, and gpu_direct.py says
              whether a NIC may reach a GPU. Their settings are NCCL's, from nccl_settings.py.
"""
