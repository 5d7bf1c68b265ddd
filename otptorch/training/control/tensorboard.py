"""What `replica.log` was given, as a TensorBoard run in the run folder, where TensorBoard is installed."""

import importlib.util
import time
from contextlib import suppress
from pathlib import Path

import trio

from otptorch.journal.events import NumbersLogged

# If the disk falls so many steps behind, further ones are left out of TensorBoard. The journal has a queue of
# its own.
_BACKLOG = 10_000


class NumbersBoard:
    """Owns one TensorBoard event file, and the numbers that have yet to be written to it.

    `add` only queues a step's numbers. `run` writes them, on a thread, about once a second.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._file = folder / f"events.out.tfevents.{time.time_ns() // 10**9}.{time.time_ns()}"
        # Each with the time at which it was logged.
        self._pending: list[tuple[float, NumbersLogged]] = []
        self._has_news = trio.Event()
        self._last_step: int | None = None

    @staticmethod
    def is_possible() -> bool:
        """Whether TensorBoard is installed. This does not import it."""
        return importlib.util.find_spec("tensorboard") is not None

    def add(self, event: NumbersLogged) -> None:
        if len(self._pending) < _BACKLOG:
            self._pending.append((time.time(), event))
        self._has_news.set()

    async def run(self) -> None:
        """Write until cancelled, and then what is left."""
        try:
            while True:
                await self._has_news.wait()
                self._has_news = trio.Event()
                await self._flush()
                await trio.sleep(1)
        finally:
            with trio.move_on_after(10, shield=True):
                await self._flush()

    async def _flush(self) -> None:
        batch = self._pending
        self._pending = []
        if batch:
            with trio.move_on_after(10, shield=True), suppress(OSError):  # A full disk must not end training.
                await trio.to_thread.run_sync(self._write, batch, abandon_on_cancel=True)

    def _write(self, batch: list[tuple[float, NumbersLogged]]) -> None:
        """Append to the file. We do without torch's SummaryWriter, since a controller may have no torch."""
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog
        from tensorboard.compat.proto.summary_pb2 import Summary
        from tensorboard.summary.writer.record_writer import RecordWriter

        records = []
        if self._last_step is None:
            records.append(Event(wall_time=time.time(), file_version="brain.Event:2"))
        for moment, logged in batch:
            # After a return to a checkpoint, this makes TensorBoard drop the steps that are done again.
            if self._last_step is None or logged.step < self._last_step:
                start = SessionLog(status=SessionLog.START)
                records.append(Event(wall_time=moment, step=logged.step, session_log=start))
            self._last_step = logged.step
            values = [Summary.Value(tag=name, simple_value=value) for name, value in logged.numbers.items()]
            records.append(Event(wall_time=moment, step=logged.step, summary=Summary(value=values)))
        self._folder.mkdir(parents=True, exist_ok=True)
        with self._file.open("ab") as file:
            writer = RecordWriter(file)
            for record in records:
                writer.write(record.SerializeToString())
