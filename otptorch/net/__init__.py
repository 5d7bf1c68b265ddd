"""What every connection of a job has in common: listening, proving membership, and moving bytes.

sockets.py, accept.py      listening and connecting, and keeping strangers from using up a listener
proof.py, frames.py        how two ends prove that they belong to the job, and how messages are delimited
streams.py, blocking.py    a connection that does both: for Trio tasks, and for threads
memory.py, tensors.py      a tensor or a buffer as plain bytes
bulk.py                    moving those bytes by the best way: rdma_path.py, stripes.py or the stream
segments.py                shared memory for actors' large messages
tunnels/                   guarding the servers of other libraries, which check no proof themselves
"""
