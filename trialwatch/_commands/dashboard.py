"""`trialwatch dashboard`: serves optuna-dashboard on a study's database and artifacts."""

import copy
import errno
import warnings
from argparse import Namespace
from contextlib import suppress
from socketserver import ThreadingMixIn
from typing import Any
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer, make_server
from wsgiref.types import WSGIApplication

from optuna.artifacts import FileSystemArtifactStore
from optuna.trial import FrozenTrial, TrialState

from trialwatch._core import keys
from trialwatch._core.errors import InputError
from trialwatch._core.optuna_private import FrozenStudy
from trialwatch._core.ranking import Ranking, nearest_to_feasible
from trialwatch._storage.database import Database
from trialwatch._storage.storage import Storage
from trialwatch._study.locate import locate
from trialwatch._study.results import Results

HOST = "127.0.0.1"  # the dashboard can edit and delete studies, and has no login


def dashboard(arguments: Namespace) -> int:
    results = Results(locate(arguments.study, arguments.overrides))
    with _listen(arguments.port, _application(results)) as server:
        address = f"http://{HOST}:{server.server_port}/dashboard/studies/{results.stored.id}"
        print(f"The dashboard is at {address} (Ctrl-C ends it)", flush=True)
        server.serve_forever()
    return 0


def _application(results: Results) -> WSGIApplication:
    import optuna_dashboard  # slow to import, so only once the study has been found

    warnings.simplefilter("ignore")  # the user can do nothing about the dashboard's own
    artifacts = results.study.output / "artifacts"
    if results.stored.launches:  # nothing is made beside a study of plain Optuna's
        with suppress(OSError):  # the folder may be read-only
            artifacts.mkdir(parents=True, exist_ok=True)
    storage = _DashboardStorage(Database(results.study.location))
    store = FileSystemArtifactStore(artifacts)
    application: WSGIApplication = optuna_dashboard.wsgi(storage, artifact_store=store)
    return application


def _listen(port: int, application: WSGIApplication) -> WSGIServer:
    try:
        return make_server(HOST, port, application, _ThreadingServer, _QuietHandler)
    except OSError as error:
        why = "is in use" if error.errno == errno.EADDRINUSE else f"is refused ({error.strerror})"
        raise InputError(f"Port {port} {why}. Choose another with --port; 0 takes any.") from None


class _ThreadingServer(ThreadingMixIn, WSGIServer):
    daemon_threads = True  # so that Ctrl-C does not wait for open connections


class _QuietHandler(WSGIRequestHandler):
    """Handles a request without printing a line for it."""

    def log_message(self, *_: Any) -> None:
        pass


class _DashboardStorage(Storage):
    """Our storage, with its answers adapted to what optuna-dashboard expects."""

    def get_all_studies(self) -> list[FrozenStudy]:
        """The studies, without their records of launches and code.

        The dashboard would show those attributes raw, at the top of its first page.
        """
        studies = super().get_all_studies()
        for study in studies:
            for key in list(study.user_attrs):
                if key.startswith((keys.LAUNCH, keys.CODE)):
                    del study.user_attrs[key]
        return studies

    def get_all_trials(self, *args: Any, **kwargs: Any) -> list[FrozenTrial]:
        trials = super().get_all_trials(*args, **kwargs)
        return [_with_listed_constraints(trial) for trial in trials]

    def get_best_trial(self, study_id: int) -> FrozenTrial:
        """The best trial, or else the nearest to feasible, as the dashboard must have one."""
        complete = self.get_all_trials(study_id, deepcopy=False, states=[TrialState.COMPLETE])
        ranked = Ranking.of(self.get_study_directions(study_id)).best_first(complete)
        return ranked[0] if ranked else nearest_to_feasible(complete)


def _with_listed_constraints(trial: FrozenTrial) -> FrozenTrial:
    """The trial with its constraints as a list too: Optuna's older form, and the dashboard's."""
    constraints = trial.constraints
    if not constraints:
        return trial
    adapted = copy.copy(trial)
    adapted.system_attrs = trial.system_attrs | {keys.CONSTRAINTS: list(constraints.values())}
    return adapted
