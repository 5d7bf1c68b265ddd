"""Workers that do as a test tells them, and a log of what happened to them and when."""

import trio
import trio.testing

import otptorch as otp


class Puppets:
    def __init__(self):
        self.log = []
        self.times = []
        self._orders = {}

    def worker(self, name, *, starts_in=0, stops_in=0, fail_starts=(), **options):
        attempts = 0

        async def work(task_status):
            nonlocal attempts
            attempts += 1
            if attempts in fail_starts:
                self._note(f"{name} fails to start")
                raise OSError(f"{name} cannot start")
            await trio.sleep(starts_in)
            self._orders[name], orders = trio.open_memory_channel(1)
            self._note(f"start {name}")
            task_status.started()
            try:
                error = await orders.receive()
            except trio.Cancelled:
                self._note(f"stop {name}")
                with trio.CancelScope(shield=True):
                    await trio.sleep(stops_in)
                raise
            if error:
                raise error

        return otp.Worker(name, work, **options)

    def workers(self, names, **options):
        return [self.worker(name, **options) for name in names]

    def order(self, name, error=None):
        """Have a worker raise `error`, or return."""
        self._orders[name].send_nowait(error)

    async def end(self, name, error=None):
        """As `order`, and then return what follows from it without any time passing."""
        self.take()
        self.order(name, error)
        await trio.testing.wait_all_tasks_blocked()
        return self.take()

    async def crash(self, name):
        return await self.end(name, RuntimeError(f"{name} broke"))

    def take(self):
        log, self.log, self.times = self.log, [], []
        return log

    def timeline(self):
        return list(zip(self.times, self.take(), strict=True))

    def _note(self, entry):
        self.log.append(entry)
        self.times.append(trio.current_time())
