"""The form `{tensorboard: GLOB}`: the scalars of event files."""

import importlib.util
import time
from collections.abc import Iterator
from pathlib import Path

from trialwatch._objectives.program.reading.parsing_numbers import Fields
from trialwatch._objectives.program.reading.readings import WantedKeys

SAME_MOMENT = 0.3  # seconds for the other scalars of a step to arrive


class EventFile:
    """Each scalar is an event of its own, so those of one step are gathered into a record."""

    def __init__(self, path: Path, wanted: WantedKeys) -> None:
        from tensorboard.backend.event_processing.event_file_loader import EventFileLoader

        self._path = path
        self._loader = EventFileLoader(str(path))
        self._record: Fields = {}
        self._latest_arrival = 0.0

    @staticmethod
    def check(observers: str) -> None:
        if importlib.util.find_spec("tensorboard") is None:
            raise ValueError("it needs: pip install tensorboard")
        if "TensorBoard" in observers:
            raise ValueError("it would read what the TensorBoard observer writes. Remove that.")

    @staticmethod
    def files_at(path: Path) -> list[Path]:
        return [path] if "tfevents" in path.name else list(path.rglob("*tfevents*"))

    @staticmethod
    def origin_of(file: Path) -> Path:
        """As in TensorBoard, the files of one folder are one run."""
        return file.parent

    def read(self, last: bool) -> Iterator[Fields]:
        for step, tag, value in self._new_scalars():
            if self._record and (self._record["step"] != step or tag in self._record):
                yield self._take_record()
            self._record |= {tag: value, "step": step}
            self._latest_arrival = time.monotonic()
        if self._record and (last or time.monotonic() - self._latest_arrival > SAME_MOMENT):
            yield self._take_record()

    def _new_scalars(self) -> Iterator[tuple[int, str, float]]:
        from tensorboard.util.tensor_util import make_ndarray

        for event in self._loader.Load() if self._path.exists() else ():
            for entry in event.summary.value:
                array = make_ndarray(entry.tensor) if entry.HasField("tensor") else None
                if array is not None and not array.shape and array.dtype.kind in "fiu":
                    # By way of text, float32's 0.1 is 0.1 and not 0.10000000149.
                    yield event.step, entry.tag, float(str(array))

    def _take_record(self) -> Fields:
        record, self._record = self._record, {}
        return record
