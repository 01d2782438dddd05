import os
import shutil
import socket
import sqlite3
import subprocess

from tests.support import needed, wait_for
from trialwatch._launch.resources import free_port
from trialwatch._storage import database


def test_it_asks_nothing_of_sqlite_that_an_old_one_lacks(project, monkeypatch):
    opened, statements = database._open_sqlite, []

    def old(file):
        connection = opened(file)
        connection.setlimit(sqlite3.SQLITE_LIMIT_VARIABLE_NUMBER, 999)
        connection.set_trace_callback(statements.append)
        return connection

    monkeypatch.setattr(database, "_open_sqlite", old)
    code = "def train(trial): return [trial.report(1, step) for step in range(600)] and 1"
    project.write(code, space=None, metric=None, trials=1).run()
    assert statements and not [text for text in statements if "RETURNING" in text]
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 7, 17))
    assert "3.24 is needed" in project.run(status=1).stderr


def test_through_pgbouncer_in_transaction_mode(forked, postgres_server, postgres):
    program = needed(shutil.which("pgbouncer", path=f"{os.defpath}:/usr/sbin"), "PgBouncer")
    port, name = free_port(), postgres.rpartition("/")[2]
    (forked.folder / "pool.ini").write_text(
        f"[databases]\n{name} = host=127.0.0.1 port={postgres_server.port} user=postgres "
        "timezone=Asia/Tokyo\n"
        f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
        "auth_type = any\npool_mode = transaction\ndefault_pool_size = 2\nserver_round_robin = 1\n"
    )
    as_user = ["-u", "postgres"] * (os.geteuid() == 0)
    forked.started.append(subprocess.Popen([program, "-q", *as_user, forked.folder / "pool.ini"]))
    wait_for(lambda: socket.socket().connect_ex(("127.0.0.1", port)) == 0)
    forked.write(storage=f"postgresql://postgres@127.0.0.1:{port}/{name}", trials=20, workers=2)
    forked.launch()
    forked.run("exclude", "study.yaml", "best")
    forked.location = postgres
    assert forked.states() == {"COMPLETE": 20}
