import multiprocessing
import sqlite3
from collections import namedtuple

import optuna
import psutil
import pytest
import sqlalchemy
from optuna.testing.pytest_storages import StorageTestCase

from tests.support import plain_storage
from trialwatch import InputError, SearchError
from trialwatch._storage.database import SCHEMA_REVISION, Database, ensure_schema, sqlalchemy_url
from trialwatch._storage.storage import Storage


@pytest.fixture
def storage(location):
    database = Database(location)
    ensure_schema(database)
    yield Storage(database)
    database.close()


class TestOptunasOwnSuite(StorageTestCase):
    @pytest.fixture
    def storage(self, storage):
        return storage


def test_plain_optuna_and_we_read_each_other(storage, location):
    def objective(trial):
        trial.report(float("nan"), 0)
        trial.report(float("-inf"), 1)
        trial.set_user_attr("a", [1, "b"])
        return trial.suggest_float("x", 0, 1) + len(trial.suggest_categorical("c", ["a", "bb"]))

    theirs = plain_storage(location)
    assert theirs.get_head_version() == SCHEMA_REVISION
    for writer in (storage, theirs, storage):
        optuna.create_study(study_name="s", storage=writer, load_if_exists=True).optimize(
            objective, 2
        )
    ours, plain = (optuna.load_study(study_name="s", storage=s).trials for s in (storage, theirs))
    assert [trial.number for trial in ours] == list(range(6))
    for one, other in zip(ours, plain, strict=True):
        assert repr(one.intermediate_values) == repr(other.intermediate_values)
        one.intermediate_values = other.intermediate_values = {}
        assert one == other


def create(location, barrier):
    barrier.wait()
    ensure_schema(Database(location))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_many_may_create_the_schema_at_once(location):
    context = multiprocessing.get_context("fork")
    barrier = context.Barrier(6)
    processes = [context.Process(target=create, args=(location, barrier)) for _ in range(6)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(60)
    assert [process.exitcode for process in processes] == [0] * 6


@pytest.mark.parametrize(
    "change", ["UPDATE alembic_version SET version_num = 'v9'", "DROP TABLE alembic_version"]
)
def test_an_unknown_schema_is_refused_untouched(tmp_path, change):
    file = tmp_path / "a.db"
    plain_storage(file)
    with sqlite3.connect(file) as connection:
        connection.execute(change)
    before = file.read_bytes()
    with pytest.raises(InputError, match="does not know"):
        ensure_schema(Database(file))
    assert file.read_bytes() == before


@pytest.mark.parametrize(
    ("kind", "mode"), [("ext4", "wal"), ("nfs4", "delete"), ("fuse.sshfs", "delete")]
)
def test_a_network_file_system_is_noticed(tmp_path, monkeypatch, kind, mode):
    mount = namedtuple("mount", "mountpoint fstype")
    mounts = [mount("/", "xfs"), mount(str(tmp_path.resolve()), kind)]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: mounts)
    warning = ensure_schema(Database(tmp_path / "a.db"))
    assert sqlite3.connect(tmp_path / "a.db").execute("PRAGMA journal_mode").fetchone() == (mode,)
    assert ("PostgreSQL" in (warning or "")) == (mode == "delete")


def test_an_error_does_not_show_the_password(postgres_server):
    url = postgres_server.url("missing").replace("postgres@", "postgres:hunter2@")
    with pytest.raises(SearchError, match="missing") as caught:
        ensure_schema(Database(url))
    assert "hunter2" not in str(caught.value)


def test_the_tables_are_those_that_optuna_creates(location, tmp_path, request):
    def described(place):
        found = sqlalchemy.inspect(sqlalchemy.create_engine(sqlalchemy_url(place)))
        parts = (found.get_columns, found.get_indexes, found.get_unique_constraints)
        return {table: repr([part(table) for part in parts]) for table in found.get_table_names()}

    theirs = tmp_path / "theirs.db"
    if isinstance(location, str):
        theirs = request.getfixturevalue("postgres_server").new_database()
    plain_storage(theirs)
    ensure_schema(Database(location))
    assert described(location) == described(theirs)
