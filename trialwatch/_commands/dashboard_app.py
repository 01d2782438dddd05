"""optuna-dashboard as a WSGI application that ranks trials as trialwatch does.

The dashboard knows neither exclusions nor named constraints, and works out the Pareto front from
the values alone. So requests go to three copies of it, each on its own view of the database:

    what is shown    Every trial, with its constraints in the form that the plots know.
    the winners      Only the best trials. They replace those in the first copy's answers.
    what is stored   Takes every change. Renaming copies a study's trials, which must be unaltered.
"""

import copy
import json
import re
from collections.abc import Container, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from wsgiref.headers import Headers
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from optuna.artifacts import FileSystemArtifactStore
from optuna.distributions import CategoricalDistribution
from optuna.trial import FrozenTrial, TrialState

from trialwatch._core import keys, optuna_private
from trialwatch._core.ranking import Ranking, is_excluded
from trialwatch._storage import best_notice
from trialwatch._storage.database import Database
from trialwatch._storage.storage import Storage
from trialwatch._study.notes import VERDICT, values_outside_the_space

# Of the study's user attributes that are ours, those that people can read. The others are records,
# such as of launches and code, which would fill the five rows of the table on the first page.
_SHOWN_ATTRS = (VERDICT, keys.EXCLUDED, keys.SET_ASIDE, keys.WARM_FROM)

# Without this, one long attribute of a trial makes the page thousands of pixels wide.
_STYLE = b"<style>main { min-width: 0 }</style>"

_STUDY_DETAIL = re.compile(r"/api/studies/\d+/?")


class DashboardApp:
    """Serves every study of a database, with the artifacts that are in one folder."""

    def __init__(self, database: Database, artifacts: Path) -> None:
        import optuna_dashboard  # slow to import, so only once the study has been found

        store = FileSystemArtifactStore(artifacts)
        shown = _ShownStorage(database)
        self._shown: WSGIApplication = optuna_dashboard.wsgi(shown, artifact_store=store)
        self._winners: WSGIApplication = optuna_dashboard.wsgi(_WinnersStorage(shown))
        self._stored: WSGIApplication = optuna_dashboard.wsgi(
            _UncachedStorage(database), artifact_store=store
        )

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        if environ["REQUEST_METHOD"] != "GET":
            return self._stored(environ, start_response)
        if environ["PATH_INFO"].startswith("/dashboard"):
            answer = _ask(self._shown, environ)
            return answer.send(answer.body.replace(b"</head>", _STYLE + b"</head>"), start_response)
        if _STUDY_DETAIL.fullmatch(environ["PATH_INFO"]):
            return self._study_detail(environ, start_response)
        return self._shown(environ, start_response)

    def _study_detail(self, environ: WSGIEnvironment, start_response: StartResponse) -> list[bytes]:
        answer = _ask(self._shown, environ)
        if not answer.status.startswith("200"):
            return answer.send(answer.body, start_response)
        study = json.loads(answer.body)
        # The query would leave out the trials that the browser has already.
        of_winners = json.loads(_ask(self._winners, environ | {"QUERY_STRING": ""}).body)
        _replace_best_trials(study, of_winners.get("trials", []))
        return answer.send(json.dumps(study).encode(), start_response)


@dataclass
class _Answer:
    """What the dashboard has answered to a request, held back so that it can be changed."""

    status: str = ""
    headers: list[tuple[str, str]] = field(default_factory=list)
    body: bytes = b""

    def send(self, body: bytes, start_response: StartResponse) -> list[bytes]:
        """Pass the answer on with this body."""
        headers = Headers(self.headers)
        headers["Content-Length"] = str(len(body))
        start_response(self.status, headers.items())
        return [body]


def _ask(application: WSGIApplication, environ: WSGIEnvironment) -> _Answer:
    answer = _Answer()

    def start_response(status: str, headers: list[tuple[str, str]], *_: Any) -> Any:
        answer.status = status
        answer.headers = headers

    chunks = application(dict(environ), start_response)
    answer.body = b"".join(chunks)
    if hasattr(chunks, "close"):  # as WSGI requires: it may be an open file
        chunks.close()
    return answer


def _replace_best_trials(study: dict[str, Any], winners: list[dict[str, Any]]) -> None:
    """Give a study's JSON our best trials, and drop the warning about the dashboard's own."""
    figures = [
        each for each in study["plotly_graph_objects"] if each["id"] != best_notice.FIGURE_ID
    ]
    if study["best_trials"] and not winners:
        why = best_notice.figure("No trial is best", [best_notice.NOTHING_RANKS])
        figures.append({"id": best_notice.FIGURE_ID, "graph_object": why})
    study["plotly_graph_objects"] = figures
    study["best_trials"] = winners


class _UncachedStorage(Storage):
    """Reads the trials anew each time, so that a copy of a study has their latest marks."""

    def get_all_trials(self, study_id: int, *args: Any, **kwargs: Any) -> list[FrozenTrial]:
        self.forget_trials(study_id)
        return super().get_all_trials(study_id, *args, **kwargs)


class _ShownStorage(Storage):
    """Our storage, with its answers adapted to what optuna-dashboard expects."""

    def __init__(self, database: Database) -> None:
        super().__init__(database)
        self._user_attrs_seen: dict[int, dict[str, Any]] = {}  # by the study's id

    def get_all_studies(self) -> list[optuna_private.FrozenStudy]:
        studies = super().get_all_studies()
        for study in studies:
            for key in list(study.user_attrs):
                if key.startswith("trialwatch:") and key not in _SHOWN_ATTRS:
                    del study.user_attrs[key]
        return studies

    def get_all_trials(self, study_id: int, *args: Any, **kwargs: Any) -> list[FrozenTrial]:
        # Finished trials are cached. Their marks change only at a launch or an exclusion, and each
        # of those changes the study's user attributes.
        user_attrs = self.get_study_user_attrs(study_id)
        if user_attrs != self._user_attrs_seen.get(study_id):
            self._user_attrs_seen[study_id] = user_attrs
            self.forget_trials(study_id)
        trials = super().get_all_trials(study_id, *args, **kwargs)
        return [_with_listed_constraints(trial) for trial in trials]

    def get_best_trial(self, study_id: int) -> FrozenTrial:
        """Any complete trial. The dashboard must have one, and the winners then replace it."""
        return self.get_all_trials(study_id, deepcopy=False, states=[TrialState.COMPLETE])[0]


def _with_listed_constraints(trial: FrozenTrial) -> FrozenTrial:
    """The trial with its constraints as a list too: Optuna's older form, and the dashboard's.

    An exclusion counts as a broken constraint, which greys a trial out in every plot.
    """
    # Only the signs are used, and a browser could not parse an infinite value.
    violations = [float(violation > 0) for violation in trial.constraints.values()]
    if is_excluded(trial):
        violations.append(1.0)
    if not violations:
        return trial
    adapted = copy.copy(trial)
    adapted.system_attrs = trial.system_attrs | {keys.CONSTRAINTS: violations}
    return adapted


class _WinnersStorage(_ShownStorage):
    """Shows of each study only its best trial, or its Pareto front."""

    def __init__(self, shown: _ShownStorage) -> None:
        super().__init__(shown.database)
        self._shown = shown  # whose cache is shared

    def get_all_trials(
        self, study_id: int, deepcopy: bool = True, states: Container[TrialState] | None = None
    ) -> list[FrozenTrial]:
        ranking = Ranking.of(self.get_study_directions(study_id))
        winners = ranking.winners(self._shown.get_all_trials(study_id, deepcopy=False))
        if len(ranking.maximize) == 1:
            winners = winners[:1]
        return [_with_true_values(trial) for trial in sorted(winners)]


def _with_true_values(trial: FrozenTrial) -> FrozenTrial:
    """The trial with the values that it trained with, if it is a baseline outside the space.

    The dashboard shows only parameters that fit their distributions, so each gets a single choice.
    """
    outside = {name: str(value) for name, value in values_outside_the_space(trial).items()}
    adapted = copy.copy(trial)
    adapted.params = trial.params | outside
    adapted.distributions = trial.distributions | {
        name: CategoricalDistribution([text]) for name, text in outside.items()
    }
    return adapted
