"""Real processes for tests: scripts, web servers, Redis and PostgreSQL, on loopback."""

import contextlib
import glob
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import textwrap
from urllib.parse import urlsplit

import gunicorn.config
import pytest
import redis
from support import PATIENCE, eventually, free_port

POSTGRES_USER = "nobody" if os.getuid() == 0 else None  # it refuses root

NGINX = """
daemon off; master_process off; pid nginx.pid; error_log nginx.log;
events {{}}
http {{
    access_log off;
    client_body_temp_path body; proxy_temp_path proxy;
    fastcgi_temp_path f; uwsgi_temp_path u; scgi_temp_path s;
    server {{ listen 127.0.0.1:{port}; location / {{ proxy_pass {url}; {settings} }} }}
}}
"""

PGBOUNCER = """
[databases]
* = host=127.0.0.1 port={behind} user=test
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = {port}
unix_socket_dir =
auth_type = any
pool_mode = transaction
default_pool_size = 3
"""


def need(program):
    off_the_path = ["/usr/sbin", *glob.glob("/usr/lib/postgresql/*/bin")]
    places = [os.path.dirname(sys.executable), *os.get_exec_path(), *off_the_path]
    path = shutil.which(program, path=os.pathsep.join(places))
    return path or pytest.skip(f"{program} is not installed")


def listening(port):
    with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
        return True


class Programs:
    """Each runs in ``folder``, in a process group of its own, which `close` ends."""

    def __init__(self, folder):
        self.folder = folder
        self._started = []
        self._cleanup = contextlib.ExitStack()

    def start(self, *command, env=None, cwd=None, **options):
        process = subprocess.Popen(
            list(map(str, command)),
            cwd=cwd or self.folder,
            env={**os.environ, **(env or {})},
            start_new_session=True,
            **options,
        )
        self._started.append(process)
        return process

    def write(self, name, code):
        (self.folder / name).write_text(textwrap.dedent(code))
        return name

    def piped(self, *command, **options):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        return self.start(*command, **{**pipes, "text": True, **options})

    def python(self, code, *arguments, **options):
        return self.piped(sys.executable, "-u", self.write("script.py", code), *arguments, **options)

    def run(self, code, *arguments, **options):
        """Run a script to its end, and give ``(stdout, stderr)``."""
        process = self.python(code, *arguments, **options)
        out, err = process.communicate(timeout=3 * PATIENCE)
        assert process.returncode == 0 and "Traceback" not in err, err
        return out, err

    def gunicorn(self, app, *options, workers=1, port=None, **more):
        """The process has a ``url``."""
        port = port or free_port()
        if "control_socket_disable" in gunicorn.config.Config().settings:
            options += ("--no-control-socket",)
        command = [sys.executable, "-m", "gunicorn", f"--bind=127.0.0.1:{port}", "--log-level=warning"]
        marks = self.folder / f"ready-{len(list(self.folder.iterdir()))}"
        marks.mkdir()
        hook = f"def post_worker_init(worker): open(f'{marks}/{{worker.pid}}', 'w').close()"
        options += (f"--workers={workers}", "--config", self.write("hooks.py", hook))
        process = self.serving(self.start(*command, *options, app, **more), port)
        eventually(lambda: len(list(marks.iterdir())) >= workers)  # one that is still booting misses signals
        return process

    def uwsgi(self, app, *options, **more):
        """The process has a ``url``."""
        port = free_port()
        command = [need("uwsgi"), "--http-socket", f"127.0.0.1:{port}", "--module", app, "--need-app"]
        if sys.prefix != sys.base_prefix:
            command += ["--virtualenv", sys.prefix]
        return self.serving(self.start(*command, "--disable-logging", *options, **more), port)

    def uvicorn(self, app, *options, **more):
        """The process has a ``url``."""
        port = free_port()
        command = [sys.executable, "-m", "uvicorn", "--host=127.0.0.1", f"--port={port}", "--lifespan=off"]
        return self.serving(self.start(*command, "--log-level=warning", *options, app, **more), port)

    def waitress(self, app, *options, **more):
        """The process has a ``url``."""
        port = free_port()
        command = [sys.executable, "-m", "waitress", f"--listen=127.0.0.1:{port}"]
        return self.serving(self.start(*command, *options, app, **more), port)

    def _postgres_files(self, *command):
        """A new folder, which ``command`` fills. `folder` is closed to PostgreSQL's user."""
        data = self._cleanup.enter_context(tempfile.TemporaryDirectory())
        if POSTGRES_USER:
            shutil.chown(data, POSTGRES_USER)
        options = {"cwd": data, "user": POSTGRES_USER, "stdout": subprocess.DEVNULL, "env": {"LC_ALL": "C"}}
        subprocess.run([*command, "-D", data, "--no-sync"], check=True, **options)
        return data

    def postgres_copy(self, process):
        return self._postgres_files(need("pg_basebackup"), "--checkpoint=fast", "--dbname", process.url)

    def stop_postgres(self, process):
        process.send_signal(signal.SIGQUIT)  # its children leave the process group
        process.wait(PATIENCE)

    def postgres(self, data=None, port=None, env=None):
        """With stock limits. The process has a ``url``."""
        data = data or self._postgres_files(need("initdb"), "-Utest", "--auth=trust", "--encoding=UTF8")
        port = port or free_port()
        command = [need("postgres"), "-D", data, "-h", "127.0.0.1", "-p", port, "-k", "", "-F"]
        process = self.serving(self.start(*command, cwd=data, user=POSTGRES_USER, env=env), port)
        self._cleanup.callback(self.stop_postgres, process)
        ready = [need("pg_isready"), "-q", "-h", "127.0.0.1", "-p", str(port), "-U", "test", "-d", "postgres"]
        eventually(lambda: subprocess.run(ready, check=False).returncode == 0)
        process.url = f"postgresql://test@127.0.0.1:{port}/postgres"
        return process

    def pgbouncer(self, url):
        """Transaction pooling in front of a database of `postgres`. The process has a ``url``."""
        port, behind = free_port(), urlsplit(url).port
        settings = self.write("pgbouncer.ini", PGBOUNCER.format(port=port, behind=behind))
        owner = ["--user=nobody"] if os.getuid() == 0 else []
        process = self.serving(self.start(need("pgbouncer"), "--quiet", *owner, settings), port)
        process.url = url.replace(f":{behind}/", f":{port}/")
        return process

    def nginx(self, url, settings=""):
        port = free_port()
        self.write("nginx.conf", NGINX.format(port=port, url=url, settings=settings))
        command = [need("nginx"), "-p", self.folder, "-e", "nginx.log", "-c", "nginx.conf"]
        return self.serving(self.start(*command), port).url

    def redis(self, *options, port=None, env=None):
        """The process has a ``url``. Another one in this folder carries on with its data."""
        port = port or free_port()
        command = [
            need("redis-server"),
            "--bind",
            "127.0.0.1",
            "--port",
            port,
            "--save",
            "",
            "--logfile",
            "redis.log",
        ]
        process = self.serving(self.start(*command, "--appendonly", "yes", *options, env=env), port)
        process.url = f"redis://127.0.0.1:{port}/0"
        with redis.Redis.from_url(process.url) as client:
            eventually(lambda: not client.info("persistence")["loading"])
        return process

    def serving(self, process, port):
        eventually(lambda: process.poll() is not None or listening(port))
        assert process.poll() is None
        process.port, process.url = port, f"http://127.0.0.1:{port}/"
        return process

    def kill(self, process):
        """kill -9 of a process and its children."""
        self._started.remove(process)
        with process, contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)

    def close(self):
        self._cleanup.close()
        for process in self._started[::-1]:
            self.kill(process)
