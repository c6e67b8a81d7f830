"""A temporary PostgreSQL server on loopback, from Debian's binaries."""

import os
import secrets
import shutil
import socket
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import psycopg

BINARY_DIRECTORY = max((path.parent for path in Path("/usr/lib/postgresql").glob("*/bin/initdb")), default=None)
_TYPES_BY_SUFFIX = {
    "_id": "bigint",
    "_date": "date",
    "_datetime": "timestamp",
    "_number": "numeric",
    "_birth": "integer",
}


@dataclass(frozen=True)
class Server:
    port: int
    password: str

    @property
    def url(self) -> str:
        return f"postgresql+psycopg://site@127.0.0.1:{self.port}/postgres"

    def connect(self) -> psycopg.Connection:
        return psycopg.connect(
            host="127.0.0.1", port=self.port, user="site", password=self.password, dbname="postgres", autocommit=True
        )

    def load(self, directory: Path, schema: str) -> None:
        """Load each OMOP CSV file into a table with the CDM's types."""
        with self.connect() as session:
            session.execute(f"create schema {schema}")
            for path in directory.glob("*.csv"):
                with path.open("rb") as file:
                    columns = ", ".join(
                        f"{name} {_get_column_type(name)}" for name in file.readline().decode().strip().split(",")
                    )
                    session.execute(f"create unlogged table {schema}.{path.stem} ({columns})")
                    with session.cursor().copy(f"copy {schema}.{path.stem} from stdin (format csv)") as copy:
                        while block := file.read(1 << 20):
                            copy.write(block)


def _get_column_type(column: str) -> str:
    return next(
        (
            sql_type
            for suffix, sql_type in _TYPES_BY_SUFFIX.items()
            if column.endswith(suffix) and column != "vocabulary_id"
        ),
        "text",
    )


@contextmanager
def run_server() -> Iterator[Server]:
    user = "postgres" if os.geteuid() == 0 else None  # the server refuses to run as root
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        server = Server(probe.getsockname()[1], f"{secrets.token_hex(8)}@:/%")
    with tempfile.TemporaryDirectory() as directory:

        def run_program(program: str, *arguments: str) -> None:
            command = [BINARY_DIRECTORY / program, "--pgdata=data", *arguments]
            subprocess.run(command, user=user, cwd=directory, check=True, stdout=subprocess.DEVNULL)

        Path(directory, "password").write_text(server.password)
        for path in (directory, Path(directory, "password")) if user else ():
            shutil.chown(path, user)
        run_program(
            "initdb", "--username=site", "--pwfile=password", "--auth=scram-sha-256", "--no-sync", "--encoding=UTF8"
        )
        options = f"-p {server.port} -c listen_addresses=127.0.0.1 -c unix_socket_directories= -c fsync=off"
        run_program("pg_ctl", "start", "--wait", "--log=log", "--options", options)
        try:
            yield server
        finally:
            run_program("pg_ctl", "stop", "--mode=immediate")
