"""An acceptance test for a GPU host with no network. docs/reference/native.md says how to use it.

Three interpreters run this code, and each may import different things:

    where the kit is made    build.py                                   the standard library
    the host's own Python    acceptance.py and the modules it imports   the standard library
                             versions.py                                torch too
    the kit's environment    faults.py, step_time.py, rows.py           otptorch too
"""
