"""optuna-dashboard, on one study's database and artifacts."""

import copy
import errno
import warnings
from contextlib import suppress
from socketserver import ThreadingMixIn
from typing import Any
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer, make_server

import optuna_dashboard
from optuna.artifacts import FileSystemArtifactStore
from optuna.trial import FrozenTrial, TrialState

from trialwatch._core import keys
from trialwatch._core.errors import InputError
from trialwatch._core.optuna_private import FrozenStudy
from trialwatch._core.ranking import Ranking, nearest_to_feasible
from trialwatch._storage.database import Database
from trialwatch._storage.storage import Storage
from trialwatch._study.results import Results

HOST = "127.0.0.1"  # the dashboard can edit and delete studies, and has no login


class _Server(ThreadingMixIn, WSGIServer):
    daemon_threads = True


class _QuietHandler(WSGIRequestHandler):
    def log_message(self, *_: Any) -> None:
        pass


class _ForTheDashboard(Storage):
    def get_all_studies(self) -> list[FrozenStudy]:
        """It shows these attributes raw, at the top of its first page."""
        studies = super().get_all_studies()
        for study in studies:
            for key in [
                key for key in study.user_attrs if key.startswith((keys.LAUNCH, keys.CODE))
            ]:
                del study.user_attrs[key]
        return studies

    def get_all_trials(self, *arguments: Any, **named: Any) -> list[FrozenTrial]:
        return list(map(_with_listed_constraints, super().get_all_trials(*arguments, **named)))

    def get_best_trial(self, study_id: int) -> FrozenTrial:
        """It insists on one."""
        complete = self.get_all_trials(study_id, deepcopy=False, states=[TrialState.COMPLETE])
        ranked = Ranking.of(self.get_study_directions(study_id)).best_first(complete)
        return ranked[0] if ranked else nearest_to_feasible(complete)


def _with_listed_constraints(trial: FrozenTrial) -> FrozenTrial:
    """It knows only Optuna's older form, a list."""
    if constraints := trial.constraints:
        trial = copy.copy(trial)
        trial.system_attrs = trial.system_attrs | {keys.CONSTRAINTS: list(constraints.values())}
    return trial


def serve(results: Results, port: int) -> None:
    warnings.simplefilter("ignore")
    with suppress(OSError):  # the study may be read-only
        if results.stored.launches:
            (results.study.output / "artifacts").mkdir(parents=True, exist_ok=True)
    store = FileSystemArtifactStore(results.study.output / "artifacts")
    storage = _ForTheDashboard(Database(results.study.location))
    app = optuna_dashboard.wsgi(storage, artifact_store=store)
    try:
        server = make_server(HOST, port, app, _Server, _QuietHandler)
    except OSError as error:
        why = "is in use" if error.errno == errno.EADDRINUSE else f"is refused ({error.strerror})"
        raise InputError(f"Port {port} {why}. Choose another with --port; 0 takes any.") from None
    with server:
        address = f"http://{HOST}:{server.server_port}/dashboard/studies/{results.stored.id}"
        print(f"The dashboard is at {address} (Ctrl-C ends it)", flush=True)
        server.serve_forever()
