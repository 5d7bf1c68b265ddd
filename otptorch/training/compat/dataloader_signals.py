"""torch 2.13: a DataLoader worker dies of a scheduler's SIGTERM or SIGUSR1, and takes its rank with it.

Here it heeds only its own parent, so the rank lives to save.
"""

import os
import signal
import threading

from torch.utils.data._utils import signal_handling

# The signals with which a scheduler may warn every process of a job.
_WARNINGS = {signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU}


def _heed_parent_only() -> None:
    """A worker's thread: ignore those signals, until one comes from the DataLoader that wants it to end."""
    while signal.sigwaitinfo(_WARNINGS).si_pid != os.getppid():
        pass
    os._exit(0)


def apply() -> None:
    set_handlers = signal_handling._set_worker_signal_handlers

    def set_handlers_and_shield() -> None:
        set_handlers()
        signal.pthread_sigmask(signal.SIG_BLOCK, _WARNINGS)
        threading.Thread(target=_heed_parent_only, daemon=True).start()

    signal_handling._set_worker_signal_handlers = set_handlers_and_shield
