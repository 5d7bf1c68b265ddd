"""Supervision trees on Trio. Nothing here knows of processes, hosts or torch.

A *spec* is a frozen description of a child. In a live tree each child has a *node*, its lasting place, and
each start of it is an *attempt*, which ends with an `Exit`. Read the files in this order:

    child.py, worker.py, supervisor.py    the specs, and the handle of a live supervisor
    exits.py                              how an attempt has ended, and the errors that a tree raises
    policy.py                             the restart rules, as a pure function
    node.py                               nodes, attempts, and what all of a tree's nodes share
    server.py, mailbox.py                 a running supervisor, which carries the rules out
    root.py, unmended.py                  opening and closing a whole tree, and whether it has failed
    services.py                           restarting the controller's own tasks by the same rules
    past.py, write_ahead.py               going on from an earlier controller of the same run
"""
