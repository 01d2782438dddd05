"""One connection to SQLite or PostgreSQL, with transactions that are tried again.

It uses the drivers themselves: SQLAlchemy adds 30 µs to a statement, and 0.1 s to a command.
"""

import os
import sqlite3
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import optuna
import psutil

from trialwatch._core import optuna_private
from trialwatch._core.errors import DatabaseError, InputError
from trialwatch._core.secrets import without_secrets

if TYPE_CHECKING:
    import sqlalchemy

Result = TypeVar("Result")

PATIENCE = 300.0  # seconds for which a database that was there may be away, or locked
_POSTGRES = {
    "connect_timeout": 10,
    "tcp_user_timeout": 20_000,
    "keepalives_idle": 10,
    "keepalives_interval": 5,
    "keepalives_count": 3,
}
# A host that vanishes in a transaction must not keep its locks. Nothing is set for the session,
# which PgBouncer hands on to others.
_POSTGRES_BEGIN = "BEGIN; SET LOCAL idle_in_transaction_session_timeout = '20s'"
OLDEST_SQLITE = (3, 24)  # for ON CONFLICT
MOST_ROWS = 200  # a statement: SQLite before 3.32 takes 999 values


class Sql:
    """Runs statements that are written once for both databases, with `?` for each value."""

    def __init__(self, connection: Any, postgres: bool) -> None:
        self.connection, self.postgres = connection, postgres

    def rows(self, statement: str, *values: Any) -> Sequence[Any]:
        return list(self._execute(statement, values).fetchall())

    def value(self, statement: str, *values: Any) -> Any:
        rows = self.rows(statement, *values)
        return rows[0][0] if rows else None

    def run(self, statement: str, *values: Any) -> int:
        """Return the number of rows changed."""
        return int(self._execute(statement, values).rowcount)

    def new_id(self, insert: str, column: str, *values: Any) -> int | None:
        """Of the row that is inserted, if one is. SQLite before 3.35 has no RETURNING."""
        if self.postgres:
            return self.value(f"{insert} RETURNING {column}", *values)  # type: ignore[no-any-return]
        cursor = self._execute(insert, values)
        return cursor.lastrowid if cursor.rowcount else None

    def insert(self, into: str, rows: Sequence[tuple[Any, ...]], conflict: str = "") -> None:
        """Many rows a statement: one trip to the server, not one a row."""
        for start in range(0, len(rows), MOST_ROWS):
            chunk = rows[start : start + MOST_ROWS]
            marks = ",".join([f"({','.join('?' * len(chunk[0]))})"] * len(chunk))
            values = tuple([value for row in chunk for value in row])
            self._execute(f"INSERT INTO {into} VALUES {marks} {conflict}", values)

    def _execute(self, statement: str, values: tuple[Any, ...]) -> Any:
        if self.postgres:
            return self.connection.execute(statement.replace("?", "%s"), values or None)
        return self.connection.execute(statement, values)


class Database:
    def __init__(self, location: str | Path) -> None:
        """`location` is a SQLite file or a PostgreSQL URL. Nothing is opened until it is used."""
        self.location = location
        self.file = location if isinstance(location, Path) else None
        self.name = without_secrets(str(location))
        self.lock = threading.RLock()
        self.patience = 0.0  # until the first connection: a wrong address fails at once
        self.hurry = False  # set when the user is waiting for the process to end
        self._sql: Sql | None = None
        self._sync_level: str | None = None
        self._identities: dict[str, int] = {}  # SQLite goes on writing to a file that is deleted
        self._driver: Any = sqlite3 if self.file else _psycopg()
        self._login = {} if self.file else _login(location)

    def __reduce__(self) -> tuple[Any, ...]:
        return Database, (self.location,)

    def read(self, work: Callable[[Sql], Result]) -> Result:
        """Outside any transaction, so that a reader holds nobody up."""
        started, pause = time.monotonic(), 0.02
        while True:
            with self.lock:
                try:
                    return work(self._sql or self._connect())
                except self._driver.Error as error:
                    passing = self._may_pass(error)
                    self.check_files()
                    self.close()
                    patience = min(self.patience, 2) if self.hurry else self.patience
                    if not passing or time.monotonic() - started >= patience:
                        raise DatabaseError(f"{self.name}: {self._cause(error)}") from None
            time.sleep(pause)
            pause = min(1.0, pause * 2)

    def write(self, work: Callable[[Sql], Result], *, durable: bool = True) -> Result:
        """One transaction, which may be run again. It survives a power cut if `durable`."""

        def transaction(sql: Sql) -> Result:
            if not sql.postgres and sqlite3.sqlite_version_info < OLDEST_SQLITE:
                raise DatabaseError(
                    f"This Python has SQLite {sqlite3.sqlite_version}, and 3.24 is needed. Use a "
                    "newer Python build, or set `storage` to PostgreSQL."
                )
            if not sql.postgres:
                self._set_sync_level(sql, durable)
            try:
                sql.run(_POSTGRES_BEGIN if sql.postgres else "BEGIN IMMEDIATE")
                result = work(sql)
                self.check_files()
                sql.run("COMMIT")
            except self._driver.Error:
                raise  # `read` closes the connection, which rolls back
            except BaseException:
                self.close()
                raise
            return result

        return self.read(transaction)

    def check_files(self) -> None:
        for path, identity in self._identities.items():
            if _identity(path) != identity:
                raise DatabaseError(f"{path} was deleted, moved or replaced while it was in use.")

    def close(self) -> None:
        with self.lock:
            if self._sql is not None:
                sql, self._sql, self._sync_level = self._sql, None, None
                self._identities.pop(f"{self.file}-wal", None)  # the last to leave removes it
                with suppress(self._driver.Error):
                    sql.connection.close()

    def _connect(self) -> Sql:
        if self.file:
            self.check_files()
            opened = _open_sqlite(self.file)
            self._identities[str(self.file)] = _identity(self.file)
        else:
            opened = self._driver.connect(**self._login, autocommit=True, prepare_threshold=None)
        self._sql = Sql(opened, postgres=not self.file)
        self.patience = self.patience or PATIENCE
        return self._sql

    def _set_sync_level(self, sql: Sql, durable: bool) -> None:
        if self._sync_level is None:
            self._wal = sql.value("PRAGMA journal_mode") == "wal"
            if self._wal and (identity := _identity(journal := f"{self.file}-wal")):
                self._identities[journal] = identity
        level = "NORMAL" if self._wal and not durable else "FULL"  # NORMAL is safe only in WAL
        if level != self._sync_level:
            sql.run(f"PRAGMA synchronous = {level}")
            self._sync_level = level

    def _may_pass(self, error: Any) -> bool:
        if self.file is not None:
            return "locked" in str(error)
        lost = isinstance(error, (self._driver.OperationalError, self._driver.InterfaceError))
        lost |= self._sql is not None and self._sql.connection.closed
        return lost and error.sqlstate != "53100"  # a full disk does not mend itself

    def _cause(self, error: Exception) -> str:
        cause, password = " ".join(str(error).split()), self._login.get("password")
        return without_secrets(cause.replace(f'"{password}"', '"***"') if password else cause)


def _open_sqlite(file: Path) -> sqlite3.Connection:
    """It creates no file. Where none can be created beside it either, it can still be read."""
    options = "mode=rw"
    if not (os.access(file, os.W_OK) and os.access(file.parent, os.W_OK)):
        options = "mode=ro" if os.path.exists(f"{file}-wal") else "immutable=1"
    uri = f"{file.absolute().as_uri()}?{options}"
    return sqlite3.connect(uri, 2, isolation_level=None, check_same_thread=False, uri=True)


def _identity(path: Path | str) -> int:
    try:
        return os.stat(path).st_ino
    except OSError:
        return 0


def sqlalchemy_url(location: str | Path) -> "sqlalchemy.URL":
    """As Optuna reads it."""
    import sqlalchemy

    if isinstance(location, Path):
        return sqlalchemy.URL.create("sqlite", database=str(location))
    try:
        return sqlalchemy.make_url(location).set(drivername="postgresql+psycopg")
    except (sqlalchemy.exc.ArgumentError, ValueError):
        raise InputError("storage is not a URL like postgresql://user@host:5432/name.") from None


def _login(location: str | Path) -> dict[str, Any]:
    url = sqlalchemy_url(location)
    return _POSTGRES | dict(url.get_dialect()().create_connect_args(url)[1])


def _psycopg() -> Any:
    try:
        import psycopg
    except ImportError:
        raise InputError("PostgreSQL needs its driver: pip install 'psycopg[binary]'") from None
    return psycopg


# Checks that a database has Optuna's schema, and creates it where there is none.

SCHEMA_REVISION = "v3.2.0.a"  # the one that our statements are written and tested for
_CREATION_LOCK = 0x7472_6961_6C77  # any number that nobody else uses
_NETWORK = ("nfs", "cifs", "smb", "lustre", "gpfs", "beegfs", "ceph", "gluster", "afs", "9p")
_MOUNTED = ("panfs", "wekafs", "sshfs", "gcsfuse", "s3fs", "rclone", "juicefs", "blobfuse")


def has_schema(database: Database) -> bool:
    """Whether the schema is there. One that we do not know is refused. Writes nothing."""
    if database.file is not None and not database.file.exists():
        return False
    try:
        return database.read(lambda sql: _check(sql, database.name))
    except DatabaseError as error:
        if database.file and (database.file.is_dir() or "not a database" in str(error)):
            raise InputError(
                f"{database.name} is not a database. Name another `storage`."
            ) from None
        raise


def ensure_schema(database: Database) -> str | None:
    """Create the schema if need be, however many do so at once. Return a warning, if any."""
    present, warning = has_schema(database), None
    if database.file is not None:
        database.file.parent.mkdir(parents=True, exist_ok=True)
        if not database.file.exists():  # touching one that is open would drop its locks
            database.file.touch()
        if kind := network_file_system(database.file):
            warning = (
                f"{database.name} is on a network file system ({kind}), where SQLite is slow and "
                "serves one host at a time. For more, set `storage` to PostgreSQL."
            )
        database.read(lambda sql: sql.value(f"PRAGMA journal_mode = {'DELETE' if kind else 'WAL'}"))
        database.close()
    if not present:
        database.write(lambda sql: _create(sql, database.name))
    return warning


def is_for_one_host(database: Database) -> bool:
    """Whether it is a SQLite file that other hosts can reach, but cannot safely share."""
    return database.file is not None and network_file_system(database.file) is not None


def network_file_system(path: Path) -> str | None:
    real = path.resolve()
    mounts = [m for m in psutil.disk_partitions(all=True) if real.is_relative_to(m.mountpoint)]
    kind = max(reversed(mounts), key=lambda mount: len(mount.mountpoint)).fstype if mounts else ""
    return kind if kind.removeprefix("fuse.").startswith(_NETWORK + _MOUNTED) else None


def _check(sql: Sql, name: str) -> bool:
    listing = (
        "SELECT tablename FROM pg_tables WHERE schemaname = ANY (current_schemas(false))"
        if sql.postgres
        else "SELECT name FROM sqlite_master WHERE type = 'table'"
    )
    tables = {row[0] for row in sql.rows(listing)}
    if not tables or (sql.postgres and not tables & {"alembic_version", "studies", "trials"}):
        return False
    revision = "alembic_version" in tables and sql.value("SELECT version_num FROM alembic_version")
    if revision != SCHEMA_REVISION:
        raise InputError(
            f"{name} has a schema that trialwatch does not know (revision {revision or 'none'}, "
            f"not Optuna's {SCHEMA_REVISION}), and is left as it is. Upgrade trialwatch, run "
            "`optuna storage upgrade` on an older database, or name another `storage`."
        )
    return True


def _create(sql: Sql, name: str) -> None:
    if sql.postgres:
        sql.rows(f"SELECT pg_advisory_xact_lock({_CREATION_LOCK})")
    if _check(sql, name):
        return
    statements, version = optuna_private.schema("postgresql" if sql.postgres else "sqlite")
    for statement in dict.fromkeys(statements):
        # A database whose tables were dropped still has their types.
        is_type = statement.startswith("CREATE TYPE")
        if not (is_type and sql.value("SELECT to_regtype(?)", statement.split()[2])):
            sql.run(statement)
    sql.run(
        "CREATE TABLE alembic_version (version_num VARCHAR(32) NOT NULL, "
        "CONSTRAINT alembic_version_pkc PRIMARY KEY (version_num))"
    )
    sql.insert("alembic_version (version_num)", [(SCHEMA_REVISION,)])
    sql.insert(
        "version_info (version_info_id, schema_version, library_version)",
        [(1, version, optuna.__version__)],
    )
