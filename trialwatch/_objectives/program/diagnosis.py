"""Says how a program ended: with which error, by which signal, or why without its metric."""

import re
import signal
import time
import warnings

from trialwatch._core.errors import Notice
from trialwatch._objectives.program.reading.forms import Forms
from trialwatch._objectives.program.reading.parsing import Line
from trialwatch._objectives.program.reading.reader import Reader
from trialwatch._objectives.program.reading.sources import label_of

PATIENCE = 60.0  # seconds of output without the metric; later, ten of the longest epoch
MOST_NEAR_LINES = 3
FROM_OUTSIDE = (signal.SIGKILL, signal.SIGTERM)

_NO_ERROR = re.compile(r"HYDRA_FULL_ERROR|^wandb:|Warning\b|%\||^\W*$|^\s+warnings\.warn")
_AN_ERROR = re.compile(
    r"\W{0,9}([\w./-]{1,80}: )?(error|fatal)(: ?[^\d\s]|\]| error)", re.IGNORECASE
)
_RANK = re.compile(r"^\[rank\d+\]: ?")
# What a launcher says of its program's end, after the program's own error.
_ELASTIC = re.compile(r"torch[./]distributed[./]elastic")
_CHILD_FAILED = re.compile(r"subprocess\.CalledProcessError: |srun: error: ")
_CHILD_KILLED = re.compile(
    r"died with <Signals\.(SIG\w+)|Signal \d+ \((SIG\w+)\) received by|"
    r"(?:exitcode ?: |return code = |Process got signal: )-?(9|15)\b"
)
_HEARD_SIGTERM = re.compile(  # as Lightning says it, before it exits with status 0
    r"\b(?:received|caught|got) (?:(?:signal:? )?(?:Signals\.)?SIGTERM|signal:? 15\b)"
    r"|SIGTERM (?:signal )?(?:received|caught)",
    re.IGNORECASE,
)
_THE_PROGRAM_ITSELF = {"rank", "root", "main", "__main__", "train", "trainer", "py"}


class Diagnosis:
    """Watches the lines of one run of a program."""

    def __init__(self, forms: Forms) -> None:
        self._metric = forms.wanted.metric
        named = f"{self._metric} {' '.join(map(str, forms.written))}".lower()
        self._words = set(re.findall(r"[a-z]{3,}", named))
        self._longest_wait = 0.0
        self.begin()

    def begin(self) -> None:
        self._error = ""
        self._is_sure = False  # that this is the error, and not only the last line
        self._in_traceback = False
        self._launcher_has_spoken = False
        self._child_killed_by: int | None = None
        self._has_heard_sigterm = False
        self._nearest: dict[str, int] | None = {}  # lines and their scores, until the metric comes
        self._latest_row_at = time.monotonic()
        self._has_warned = False

    def saw(self, lines: list[Line], rows: int) -> None:
        if rows:
            self._is_sure = False  # it has got over that error
        for line in lines:
            self._note_signals(line.text)
            if not line.is_bar and not self._launcher_has_spoken:
                self._note_error(line.text[:1000], line.is_error)
            if self._nearest is not None:
                self._consider(line.text[:200], self._nearest)
        waited = time.monotonic() - self._latest_row_at
        if rows:
            self._longest_wait = max(self._longest_wait, waited)
            self._latest_row_at = time.monotonic()
            self._nearest = None
        elif lines and not self._has_warned and waited > max(PATIENCE, 10 * self._longest_wait):
            self._has_warned = True
            warnings.warn(
                f"The program has long been printing without giving '{self._metric}', and "
                "until it does, nothing is pruned. If its epochs are not that long, see what is "
                "read with `trialwatch try`.",
                Notice,
                stacklevel=2,
            )

    def signal_from_outside(self, status: int) -> int | None:
        """The signal that interrupted the training, however the program or its launcher told it."""
        for number in FROM_OUTSIDE:
            if status in (-number, 128 + number):  # the second is a shell's
                return number
        if self._has_heard_sigterm:
            return signal.SIGTERM
        return self._child_killed_by if status and self._child_killed_by in FROM_OUTSIDE else None

    def failure(self, status: int) -> str:
        number = (
            -status if status < 0 else self.signal_from_outside(status) or self._child_killed_by
        )
        if number:
            return f"killed by {next((s.name for s in signal.Signals if s == number), number)}"
        return self._error.strip() or f"the program exited with status {status}"

    def of_no_metric(self, reader: Reader) -> str:
        said = [f"The program ended without giving the metric '{self._metric}'."]
        said += reader.why_no_metric()
        if suggestions := reader.suggestions():
            said += ["These lines may have it:", *suggestions]
        elif nearest := self._nearest:
            said.append("The lines that came nearest:")
            said += [f"  {line}" for line in sorted(nearest, key=lambda line: -nearest[line])]
        return "\n".join([*said, "Mend `metric` or `read`. `trialwatch try` shows what is read."])

    def _note_signals(self, text: str) -> None:
        if not any(word in text for word in ("SIG", "ignal", "code")):  # far quicker than a pattern
            return
        if heard := _HEARD_SIGTERM.search(text, 0, 1000):
            speaker = label_of(text[: heard.start()].rpartition("[rank")[2])
            self._has_heard_sigterm |= speaker <= _THE_PROGRAM_ITSELF  # and no helper of its own
        # A launcher ends the other ranks when one has failed, and that is no cause.
        elif not self._is_sure and (match := _CHILD_KILLED.search(text[-1000:])):
            name = match[1] or match[2]
            number = getattr(signal, name, None) if name else int(match[3])
            self._child_killed_by = self._child_killed_by or number

    def _note_error(self, text: str, is_error: bool) -> None:
        """An exception, or a line that calls itself an error; else the last on standard error."""
        text = _RANK.sub("", text) if is_error else text
        if is_error and _ELASTIC.search(text):
            self._launcher_has_spoken = True
        elif is_error and _CHILD_FAILED.match(text) and (self._is_sure or self._child_killed_by):
            self._in_traceback = False
        elif is_error and text.startswith("Traceback (most"):
            self._in_traceback = True
        elif is_error and self._in_traceback:
            if not text.startswith(" "):
                self._in_traceback = False
                self._take_as_the_error(text)
        elif _AN_ERROR.match(text) and not self._is_sure:
            self._take_as_the_error(text)
        elif is_error and not self._is_sure and not _NO_ERROR.search(text):
            self._error = text

    def _take_as_the_error(self, text: str) -> None:
        # A launcher only repeats the command, where the line before it may give the cause.
        if not (_CHILD_FAILED.match(text) and self._error):
            self._error = text
        self._is_sure = True

    def _consider(self, text: str, nearest: dict[str, int]) -> None:
        """Keep the lines that have most of the metric's words, and a decimal number."""
        lower = text.lower()
        score = 2 * sum([word in lower for word in self._words])
        if len(nearest) < MOST_NEAR_LINES or score + 1 > min(nearest.values()):
            nearest[text] = score + bool(re.search(r"\d\.\d", text))
            if len(nearest) > MOST_NEAR_LINES:
                del nearest[min(nearest, key=nearest.__getitem__)]
