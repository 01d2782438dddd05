"""Checks that a database has Optuna's schema, and creates it where there is none."""

from pathlib import Path

import optuna
import psutil

from trialwatch._core import optuna_private
from trialwatch._core.errors import DatabaseError, InputError
from trialwatch._storage.database import Database, Sql

REVISION = "v3.2.0.a"  # the one that our statements are written and tested for
_CREATION_LOCK = 0x7472_6961_6C77  # any number that nobody else uses
_NETWORK = ("nfs", "cifs", "smb", "lustre", "gpfs", "beegfs", "ceph", "gluster", "afs", "9p")
_MOUNTED = ("panfs", "wekafs", "sshfs", "gcsfuse", "s3fs", "rclone", "juicefs", "blobfuse")


def exists(database: Database) -> bool:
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


def ensure(database: Database) -> str | None:
    """Create the schema if need be, however many do so at once. Return a warning, if any."""
    present, warning = exists(database), None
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
    if revision != REVISION:
        raise InputError(
            f"{name} has a schema that trialwatch does not know (revision {revision or 'none'}, "
            f"not Optuna's {REVISION}), and is left as it is. Upgrade trialwatch, run `optuna "
            "storage upgrade` on an older database, or name another `storage`."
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
    sql.insert("alembic_version (version_num)", [(REVISION,)])
    sql.insert(
        "version_info (version_info_id, schema_version, library_version)",
        [(1, version, optuna.__version__)],
    )
