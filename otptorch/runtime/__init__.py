"""Processes: starting them on any host, watching them, and carrying what they say.

The modules run in three kinds of process, and wire.py and link.py have the messages between those.

controller   group.py (an attempt's processes), member.py (one of them), host.py (the connection to an
             agent), placement.py, gateway.py, local_agent.py
agent        agent.py, watched.py (one process), servers.py and forkserver.py (the warm parents), keeper/
supervised   child.py (its start and end), link.py, records.py, remote_pdb.py
"""
