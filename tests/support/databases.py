"""Real databases for tests: SQLite files, and one throwaway PostgreSQL server for the session."""

import itertools
import os
import shutil
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import pytest


def find_postgres():
    """The folder of PostgreSQL's programs, or None."""
    installed = sorted(Path("/usr/lib/postgresql").glob("*/bin/pg_ctl"))
    program = installed[-1] if installed else shutil.which("pg_ctl")
    return Path(program).resolve().parent if program else None


class Postgres:
    """A server that listens only on a socket in its folder, which any network namespace reaches."""

    def __init__(self, programs, fsync=False):
        self._programs = programs
        self._names = (f"test{number}" for number in itertools.count())
        # PostgreSQL refuses to run as root.
        self._user = "postgres" if os.geteuid() == 0 else None
        # Not below pytest's folder: that is closed to other users, and too long for a socket.
        self.folder = Path(tempfile.mkdtemp(prefix="trainshed-pg-"))
        self._data = self.folder / "data"
        if self._user:
            shutil.chown(self.folder, self._user)
        options = "--username=postgres --auth=trust --encoding=UTF8 --no-locale --no-sync"
        self._run("initdb", *options.split())
        with (self._data / "postgresql.conf").open("a") as conf:
            conf.write(f"listen_addresses = ''\nunix_socket_directories = '{self.folder}'\n")
            conf.write(f"fsync = {fsync}\nmax_connections = 300\n")

    @property
    def running(self):
        return (self._data / "postmaster.pid").exists()

    def start(self):
        if not self.running:
            self._run("pg_ctl", "start", "--wait", f"--log={self.folder / 'log'}")

    def stop(self):
        if self.running:
            self._run("pg_ctl", "stop", "--wait", "--mode=fast")

    def create_database(self):
        """The URL of a new, empty database."""
        self.start()
        name = next(self._names)
        self._run("createdb", f"--host={self.folder}", "--username=postgres", name)
        return f"postgresql://postgres@/{name}?host={self.folder}"

    @contextmanager
    def pooled(self, url):
        """The URL of the same database through PgBouncer, in transaction mode with 3 sessions."""
        program = shutil.which("pgbouncer", path=f"{os.environ['PATH']}:/usr/sbin")
        if program is None:
            pytest.skip("PgBouncer is not installed")
        (self.folder / "users").write_text('"postgres" ""\n')
        (self.folder / "pgbouncer.ini").write_text(
            f"[databases]\n* = host={self.folder}\n[pgbouncer]\npool_mode = transaction\n"
            f"unix_socket_dir = {self.folder}\ndefault_pool_size = 3\n"
            "auth_type = trust\nauth_file = users\n"
        )
        socket = self.folder / ".s.PGSQL.6432"
        command = [program, "--quiet", "pgbouncer.ini"]
        with subprocess.Popen(command, user=self._user, cwd=self.folder) as pooler:
            try:
                while not socket.exists():
                    assert pooler.poll() is None, "PgBouncer did not start"
                    time.sleep(0.01)
                yield f"{url}&port=6432"
            finally:
                pooler.kill()
                socket.unlink(missing_ok=True)

    def remove(self):
        self.stop()
        shutil.rmtree(self.folder)

    def _run(self, program, *arguments):
        done = subprocess.run(
            [self._programs / program, *arguments],
            user=self._user,
            cwd=self.folder,
            env={"PGDATA": str(self._data), "LC_ALL": "C"},
            capture_output=True,
            text=True,
        )
        if done.returncode:
            raise RuntimeError(f"{program} failed: {done.stdout}{done.stderr}")


@pytest.fixture(scope="session")
def postgres():
    programs = find_postgres()
    if programs is None:
        pytest.skip("PostgreSQL is not installed")
    server = Postgres(programs)
    yield server
    server.remove()


@pytest.fixture(params=["sqlite", "postgresql"])
def database_url(request, tmp_path):
    """The URL of an empty database of each kind."""
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path / 'trainshed.db'}"
    return request.getfixturevalue("postgres").create_database()
