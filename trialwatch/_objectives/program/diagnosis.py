"""Says what went wrong with a program: its last error, or why its metric was not found."""

import re
import signal
import time
import warnings
from collections.abc import Collection, Sequence

from trialwatch._errors import Notice, SearchError
from trialwatch._metrics.rows import Row
from trialwatch._objectives.program.lines import Line
from trialwatch._objectives.program.reader import Forms, Reader
from trialwatch._text import did_you_mean

PATIENCE = 60.0  # seconds of output without the metric; later, ten of the longest epoch
_NO_ERROR = re.compile(r"HYDRA_FULL_ERROR|^wandb:|Warning\b|%\||^\W*$|^\s+warnings\.warn")
_AN_ERROR = re.compile(
    r"\W{0,9}([\w./-]{1,80}: )?(error|fatal)(: ?[^\d\s]|\]| error)", re.IGNORECASE
)
_RANK = re.compile(r"^\[rank\d+\]: ?")
_LAUNCHER = re.compile(r"torch[./]distributed[./]elastic")  # what follows is about its ranks' end


class Diagnosis:
    def __init__(self, forms: Forms) -> None:
        self._forms = forms
        self._words = set(
            re.findall(r"[a-z]{3,}", " ".join([forms.metric, *forms.written]).lower())
        )
        self._longest_wait = 0.0
        self.begin()

    def begin(self) -> None:
        self._error, self._launcher_spoke = "", False
        self._in_traceback = self._is_sure = False
        self._nearest: dict[str, int] | None = {}  # until the metric has come
        self._since, self._warned = time.monotonic(), False

    def saw(self, lines: list[Line], closed_an_epoch: bool) -> None:
        self._is_sure &= not closed_an_epoch  # it has got over that error
        for line in lines:
            text = line.text[:1000]
            if not line.redrawn and not self._launcher_spoke:
                self._note_error(text, line.is_error)
            if self._nearest is not None:
                self._consider(text[:200], self._nearest)
        waited = time.monotonic() - self._since
        if closed_an_epoch:
            self._longest_wait = max(self._longest_wait, waited)
            self._since, self._nearest = time.monotonic(), None
        elif lines and not self._warned and waited > max(PATIENCE, 10 * self._longest_wait):
            self._warned = True
            warnings.warn(
                f"The program has long been printing without giving '{self._forms.metric}', and "
                "until it does, nothing is pruned. If its epochs are not that long, see what is "
                "read with `trialwatch try`.",
                Notice,
                stacklevel=2,
            )

    def _note_error(self, text: str, is_error: bool) -> None:
        """An exception, or a line that calls itself an error; else the last on standard error."""
        text = _RANK.sub("", text) if is_error else text
        if is_error and _LAUNCHER.search(text):
            self._launcher_spoke = True
        elif is_error and text.startswith("Traceback (most"):
            self._in_traceback = True
        elif is_error and self._in_traceback:
            if not text.startswith(" "):
                self._error, self._in_traceback, self._is_sure = text, False, True
        elif _AN_ERROR.match(text) and not self._is_sure:
            self._error, self._is_sure = text, True
        elif is_error and not self._is_sure and not _NO_ERROR.search(text):
            self._error = text

    def check_order(self, rows: Sequence[Row], left_over: Collection[str]) -> None:
        for key in self._forms.needed:
            if (
                key in left_over
                and key not in rows[0]
                and (key in rows[-1] or key in self._forms.metrics)
            ):
                raise SearchError(
                    f"The program gives '{key}' after '{self._forms.metric}', which closes an "
                    "epoch, so each value falls in the next one. Give it before, or in one line."
                )

    def _consider(self, text: str, nearest: dict[str, int]) -> None:
        lower = text.lower()
        score = 2 * sum([word in lower for word in self._words])
        if len(nearest) < 3 or score + 1 > min(nearest.values()):
            nearest[text] = score + bool(re.search(r"\d\.\d", text))
            if len(nearest) > 3:
                del nearest[min(nearest, key=nearest.__getitem__)]

    def failure(self, status: int) -> str:
        if status < 0:
            return f"killed by {next((s.name for s in signal.Signals if s == -status), -status)}"
        return self._error.strip() or f"the program exited with status {status}"

    def of_no_metric(self, reader: Reader) -> str:
        metric, keys = self._forms.metric, list(reader.gatherer.keys.values())
        hint = did_you_mean(metric, keys)
        said = [
            f"The program ended without giving the metric '{metric}'.",
            f"Keys that were read: {', '.join(keys[:30]) or 'none'}. "
            + hint * hint.startswith("Did"),
        ]
        for files, (_, glob) in zip(reader.files, self._forms.globs, strict=True):
            if not files.readers:
                said.append(f"No file in the trial's folder matches {glob}. Pass it {{directory}}.")
        if nearest := self._nearest:
            said.append("The lines that came nearest:")
            said += [f"  {line}" for line in sorted(nearest, key=lambda line: -nearest[line])]
        return "\n".join([*said, "Mend `metric` or `read`. `trialwatch try` shows what is read."])
