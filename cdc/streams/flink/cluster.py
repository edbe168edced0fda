"""A JobManager, through its REST interface. An embedded one is no different."""

import re
import time
from typing import Any

import urllib3

from cdc.errors import FatalError, TransientError
from cdc.streams.flink.mutual_tls import MutualTls

SERIES = "2.2"
REQUEST_SECONDS = 20
CONNECTIONS = 32  # that are kept, since each stream asks from a thread of its own
RETAINED_KEY = "execution.checkpointing.num-retained"  # which a job cannot set for itself
RETAINED = 5  # so that one from before a pause is left when we notice that
ENDED = ("FAILED", "CANCELED", "FINISHED", "SUSPENDED")
# One that has just started answers 503 until it has made itself the leader.
_ELECTION = urllib3.Retry(
    30, connect=False, read=False, redirect=False, status_forcelist=[503], backoff_factor=0.05, backoff_max=1
)
_CAUSE = re.compile(r"^(?:Caused by: )?(?:[\w$]+\.)+([\w$]+(?:: .*)?)$", re.MULTILINE)


class Cluster:
    def __init__(self, address: str, tls: MutualTls | None = None) -> None:
        self.address = address
        host, _, port = address.rpartition(":")
        self.client_options = {"rest.address": host, "rest.port": port, **(tls.options if tls else {})}  # for Java's
        url = f"{'https' if tls else 'http'}://{address}"
        secured = {"ssl_context": tls.context, "assert_hostname": False} if tls else {}
        self._pool = urllib3.connection_from_url(
            url, retries=_ELECTION, timeout=REQUEST_SECONDS, maxsize=CONNECTIONS, **secured
        )

    def require_fit(self, slots: int) -> None:
        overview = self._ask("GET", "/overview") or {}
        version = str(overview.get("flink-version"))
        if not version.startswith(f"{SERIES}."):
            raise FatalError(f"The Flink at {self.address} is of version {version}.", f"Streams need Flink {SERIES}.")
        if overview["slots-total"] < slots and overview["taskmanagers"]:  # with none, it may start them on demand
            raise FatalError(f"The Flink at {self.address} has fewer than {slots} slots.", "Lower `parallelism`.")

    def retains_enough(self) -> bool:
        settings = {each["key"]: each["value"] for each in self._ask("GET", "/jobmanager/config") or ()}
        return int(settings.get(RETAINED_KEY) or settings.get("state.checkpoints.num-retained") or 1) >= RETAINED

    def live_jobs(self, prefix: str) -> dict[str, str]:
        """The name of each, by its id."""
        jobs = (self._ask("GET", "/jobs/overview") or {}).get("jobs", [])
        return {job["jid"]: job["name"] for job in jobs if job["name"].startswith(prefix) and job["state"] not in ENDED}

    def state(self, job: str) -> str:
        return str((self._ask("GET", f"/jobs/{job}/status") or {}).get("status", "CANCELED"))

    def failure(self, job: str) -> str | None:
        """Its innermost cause, as `Class: message`. The message may quote a row."""
        history = (self._ask("GET", f"/jobs/{job}/exceptions") or {}).get("exceptionHistory", {}).get("entries")
        causes = _CAUSE.findall(history[0]["stacktrace"]) if history else None
        return str(causes[-1][:500]) if causes else None

    def cancel(self, job: str) -> None:
        self._ask("PATCH", f"/jobs/{job}?mode=cancel")
        self._await_end(job)

    def stop_with_savepoint(self, job: str, folder: str) -> bool:
        """Without draining, which would close every open window."""
        started = self._ask("POST", f"/jobs/{job}/stop", {"targetDirectory": folder, "formatType": "NATIVE"})
        while started and (answer := self._ask("GET", f"/jobs/{job}/savepoints/{started['request-id']}")):
            if answer["status"]["id"] == "COMPLETED":
                if taken := "location" in answer["operation"]:
                    self._await_end(job)
                return taken
            time.sleep(0.1)
        return False

    def _await_end(self, job: str) -> None:
        while self.state(job) not in ENDED:
            time.sleep(0.1)

    def _ask(self, method: str, path: str, body: object = None) -> Any:
        """None if the job is unknown, or has ended."""
        try:
            answer = self._pool.request(method, path, json=body)
            if answer.status in (404, 409):
                return None
            if answer.status < 300:
                return answer.json()
            trouble = f"status {answer.status}"
        except (urllib3.exceptions.HTTPError, ValueError) as error:
            trouble = str(error).rpartition("): ")[2]
        raise TransientError(f"Flink at {self.address} does not answer: {trouble}", "Check that it is running.")
