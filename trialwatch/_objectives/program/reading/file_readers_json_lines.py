"""The form `{jsonl: GLOB}`: a JSON object on each line."""

from collections.abc import Iterator

from trialwatch._objectives.program.reading.file_readers import GrowingFile, NewLines
from trialwatch._objectives.program.reading.parsing_numbers import Fields, record_in


class JsonLines(GrowingFile):
    """Lines that hold no object, such as a title, are passed over unless they name the metric."""

    def start_over(self) -> None:
        super().start_over()
        self._has_the_metric = False

    def records(self, lines: NewLines, last: bool) -> Iterator[Fields]:
        for line in lines:
            if lines.is_too_long:
                return
            start = line.find("{")
            fields = record_in(line[start:].strip()) if start >= 0 else None
            if fields is None and self._may_hold_the_metric(line):
                self.refuse(
                    f"this is not a JSON object, and it may hold '{self.wanted.metric}'. "
                    "Write one whole object on each line."
                )
            self._has_the_metric |= self.wanted.metric in (fields or ())
            yield fields or {}

    def _may_hold_the_metric(self, line: str) -> bool:
        name = self.wanted.metric.rpartition("/")[2]
        if f'{name}":' in line or f"{name}':" in line:
            return True
        return self._has_the_metric and line.lstrip().startswith("{")
