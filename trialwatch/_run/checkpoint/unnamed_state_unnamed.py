"""The state that a checkpoint holds beside what `run.epochs` was given."""

from typing import Any

from trialwatch._core.errors import StartOver, describe
from trialwatch._run.checkpoint.contents import Unresumable
from trialwatch._run.checkpoint.encoding_lost import LostOnResuming
from trialwatch._run.checkpoint.holders import Locals
from trialwatch._run.checkpoint.unnamed_state import Carried, Scope
from trialwatch._run.introspection import user_frames
from trialwatch._run.introspection_bytecode import is_unpacking_loop, keeps_its_locals
from trialwatch._run.state import RunState


class UnnamedState:
    """That of the observers that have no `state_dict`, and that in the loop's frames."""

    def __init__(self) -> None:
        self._parts: dict[str, Carried] = {}
        self._obstacle: str | None = None
        self._is_restored = False

    def watch_observers(self, task: Any, observers: dict[str, Any], package: str) -> None:
        """Call this before their first hook, which a resumed trial does not call again."""
        if observers:
            self._watch("observers", Scope({"run": task} | observers), package)

    def watch_loop(self, state: RunState, more: Scope | None) -> None:
        """Call this as the loop begins. `more` is what a framework holds beyond the frames."""
        package = state.goal.function.package
        frames = user_frames(package)
        if frames and more is None and is_unpacking_loop(frames[0]):
            self._obstacle = "the place of an enumerate or a zip around run.epochs cannot be saved"
        if any(keeps_its_locals(frame.f_code) for frame in frames):
            self._obstacle = "the function keeps its locals(). Write dict(locals()) there"
        more = more or Scope()
        roots: dict[str, Any] = {}
        for frame in frames:
            name = frame.f_code.co_name
            roots[f"{name}#{len(roots)}" if name in roots else name] = Locals(frame)
        named = state.stateful.objects
        roots |= more.roots | {f"<{name}>": thing for name, thing in named.items()}
        elsewhere = [*named.values(), *more.saved_elsewhere, state.history]
        self._obstacle = self._obstacle or more.obstacle
        self._watch("loop", Scope(roots, elsewhere, more.numbers_only), package)

    def _watch(self, name: str, scope: Scope, package: str) -> None:
        try:
            self._parts[name] = Carried(scope, package)
        except Exception as error:  # an odd object must cost the checkpoints, and not the trial
            self._obstacle = f"its variables could not be looked into ({describe(error)})"

    def state_dict(self) -> dict[str, Any]:
        if self._obstacle:
            raise Unresumable(self._obstacle)
        return {name: part.state_dict() for name, part in self._parts.items()}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        for name in sorted(saved.keys() & self._parts.keys()):
            self._parts[name].load_state_dict(saved[name])
            self._is_restored = True

    def check(self, error: BaseException | None = None) -> None:
        """Raise `StartOver` if resuming has brought the function to something that is not there.

        The function may have swallowed that, or C code may have raised an `error` of its own.
        """
        for part in self._parts.values():
            if part.start_over:
                raise part.start_over
        if not self._is_restored or error is None:
            return
        if LostOnResuming.__name__ in str(error):
            raise StartOver("it uses a value which a checkpoint cannot hold", on_every_rank=False)
        if isinstance(error, (FileNotFoundError, FileExistsError)):
            # Its variables have gone back to the checkpoint, and its own files have not.
            raise StartOver(f"it failed after resuming ({describe(error)})", on_every_rank=False)

    def close(self, starts_over: bool) -> None:
        while self._parts:
            self._parts.popitem()[1].close(starts_over)
