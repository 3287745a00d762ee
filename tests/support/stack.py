"""Runs the services of docker-compose.yml as plain processes on loopback.

Their commands, environments and health checks are the file's own. Only host names, ports and
folders are replaced, and PostgreSQL's folder is set up as its image would do it.
"""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

from support import processes

ROOT = Path(__file__).parent.parent.parent
SECRETS = {
    "POSTGRES_PASSWORD": "dummy",
    "S3_ACCESS_KEY": "dummy",
    "S3_SECRET_KEY": "dummy-secret",
    "PREFECT_AUTH_STRING": "admin:dummy",
}
ALLOWED_CODE = {"TOKENMILL_ALLOW_CODE": "s3://tokenmill/code"}


def compose_config(secrets=SECRETS):
    command = [
        "docker-compose",
        "--env-file",
        os.devnull,
        "--profile",
        "dask",
        "config",
        "--format",
        "json",
    ]
    return subprocess.run(
        command, cwd=ROOT, env=os.environ | secrets, capture_output=True, text=True
    )


class Stack:
    def __init__(self, folder):
        self.folder, self.running = Path(folder), []
        self.services = json.loads(compose_config(SECRETS | ALLOWED_CODE).stdout)["services"]
        self.ports = {
            port: str(processes.free_port())
            for port in ("4200", "5200", "5432", "8080", "8333", "8786", "8787", "8790")
        }
        self.folder.chmod(0o755)
        (self.folder / "data").mkdir()

    def native(self, text):
        text = re.sub(rf"0\.0\.0\.0|(?<=[/@])({'|'.join(self.services)})(?=:\d)", "127.0.0.1", text)
        text = re.sub(r"\b\d{4}\b", lambda found: self.ports.get(found[0], found[0]), text)
        return re.sub(r"(?<![\w/])/(data|home/tokenmill)\b", rf"{self.folder}/\1", text)

    def environment(self, name):
        inherited = {n: v for n, v in os.environ.items() if not n.startswith("PREFECT_LOGGING")}
        own = {
            variable: self.native(value)
            for variable, value in self.services[name]["environment"].items()
        }
        return inherited | {"PREFECT_HOME": str(self.folder / "home" / name)} | own

    def command(self, name):
        return list(map(self.native, self.services[name]["command"]))

    def run(self, command):
        """As `docker compose run worker` would."""
        return subprocess.run(
            command,
            env=self.environment("worker"),
            cwd=self.folder,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def start(self, name, *more, **options):
        log = self.folder / f"{name}.log"
        process = processes.start(
            [*self.command(name), *more],
            log,
            env=self.environment(name),
            cwd=self.folder,
            **options,
        )
        self.running.append(process)
        check = list(map(self.native, self.services[name]["healthcheck"]["test"][1:]))
        if check[0] == "wget":  # the image has it; this machine may not
            check = ["python", "-c", f"import urllib.request as r; r.urlopen({check[-1]!r})"]

        def healthy():
            assert process.poll() is None, log.read_text()[-1500:]
            return subprocess.run(check, capture_output=True).returncode == 0

        processes.wait_for(healthy, name)
        return process

    def start_postgres(self):
        settings, folder = self.environment("postgres"), self.folder / "postgres"
        folder.mkdir()
        user = {"user": "nobody"} if os.geteuid() == 0 else {}
        if user:
            shutil.chown(folder, "nobody")
        (password := self.folder / "password").write_text(settings["POSTGRES_PASSWORD"])
        initdb = [
            "initdb",
            "-D",
            folder,
            "-U",
            settings["POSTGRES_USER"],
            "--pwfile",
            password,
            "-A",
            "scram-sha-256",
            "-E",
            "UTF8",
            "--no-locale",
        ]
        subprocess.run(initdb, check=True, capture_output=True, cwd=folder, **user)
        self.start("postgres", "-D", folder, "-k", folder, **user)
        createdb = [
            "createdb",
            "-h",
            "127.0.0.1",
            "-p",
            self.ports["5432"],
            "-U",
            settings["POSTGRES_USER"],
        ]
        createdb.append(settings["POSTGRES_USER"])
        subprocess.run(
            createdb, env=os.environ | {"PGPASSWORD": settings["POSTGRES_PASSWORD"]}, check=True
        )

    def up(self):
        self.start_postgres()
        self.services["s3"]["command"].insert(0, "weed")  # the image's entry point
        self.start("s3", *processes.seaweed_ports(self.folder), "-volume.max=100")
        self.start("server")
        for _ in range(2):
            done = self.run(self.command("setup"))
            assert done.returncode == 0, done.stdout
        self.start("explorer")
        self.start("worker")

    def start_dask_worker(self):
        self.ports["8790"] = str(processes.free_port())
        return self.start("dask-worker", "--host", "127.0.0.1")

    def down(self):
        for process in reversed(self.running):
            if process.args[0] == "postgres":  # its children are in groups of their own
                process.send_signal(3)
                process.wait()
            processes.kill(process)
