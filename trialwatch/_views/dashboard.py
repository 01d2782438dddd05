"""optuna-dashboard, on one study's database and artifacts."""

import errno
import warnings
from socketserver import ThreadingMixIn
from typing import Any
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer, make_server

import optuna_dashboard
from optuna.artifacts import FileSystemArtifactStore

from trialwatch._errors import InputError
from trialwatch._storage.database import Database
from trialwatch._storage.storage import Storage
from trialwatch._views.results import Results

HOST = "127.0.0.1"  # the dashboard can edit and delete studies, and has no login


class _Server(ThreadingMixIn, WSGIServer):
    daemon_threads = True


class _QuietHandler(WSGIRequestHandler):
    def log_message(self, *_: Any) -> None:
        pass


def serve(results: Results, port: int) -> None:
    warnings.simplefilter("ignore")
    (results.study.output / "artifacts").mkdir(parents=True, exist_ok=True)
    store = FileSystemArtifactStore(results.study.output / "artifacts")
    app = optuna_dashboard.wsgi(Storage(Database(results.study.location)), artifact_store=store)
    try:
        server = make_server(HOST, port, app, _Server, _QuietHandler)
    except OSError as error:
        why = "is in use" if error.errno == errno.EADDRINUSE else f"is refused ({error.strerror})"
        raise InputError(f"Port {port} {why}. Choose another with --port; 0 takes any.") from None
    with server:
        address = f"http://{HOST}:{server.server_port}/dashboard/studies/{results.stored.id}"
        print(f"The dashboard is at {address} (Ctrl-C ends it)", flush=True)
        server.serve_forever()
