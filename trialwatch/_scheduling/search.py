"""The scheduler of a search: it draws new points until the total is reached."""

from trialwatch._scheduling.points import Points
from trialwatch._scheduling.scheduler import Plan, Scheduler, Start, Strategy
from trialwatch._storage import keys
from trialwatch._storage.claims import Next
from trialwatch._storage.held_trial import HeldTrial
from trialwatch._storage.worker_storage import WorkerStorage

SAMPLER_TRIES = 3  # then a repeat is replaced by a point drawn at random


class Search(Scheduler):
    def __init__(self, plan: Plan, strategy: Strategy, storage: WorkerStorage) -> None:
        super().__init__(plan, strategy, storage)
        self._points = Points(self.study, storage.mirror, strategy, plan)

    def start(self, held: HeldTrial) -> Start:
        claimed, points, space = held.trial, self._points, self._strategy.space
        trial = self._open(held)
        if points.may_repeat(claimed):
            for attempt in range(1, 0 if self._strategy.is_grid else SAMPLER_TRIES + 1):
                if not points.is_repeat(space.draw(trial), claimed):
                    break
                held.replace_params({}, {})
                trial = self._open(held, attempt)
            self._storage.settle(held, lambda: points.replace_repeat(held))
        params = space.with_constants(claimed.system_attrs.get(keys.PARAMS, {}), space.draw(trial))
        return Start(trial, params, self._seed(held, claimed.number))

    def _when_none_waits(self) -> Next:
        return Next.NEW if self._points.any_left() else Next.USED_UP
