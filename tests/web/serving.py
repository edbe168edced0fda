"""Asks a `cdc run` what a probe, Prometheus or a person would."""

import json
import re
from contextlib import closing
from http.client import HTTPConnection
from typing import NamedTuple
from urllib.parse import urlsplit

from prometheus_client.parser import text_string_to_metric_families

from tests.support.waiting import eventually

STEP = re.compile(r"\w+ \S+: \w+$")


class Answer(NamedTuple):
    status: int
    text: str
    headers: dict


class Scrape:
    def __init__(self, text):
        self.text = text
        self._samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]

    def __call__(self, name, **labels):
        """The one such sample's value, or None."""
        found = [each.value for each in self._samples if each.name == name and labels.items() <= each.labels.items()]
        assert len(found) < 2
        return found[0] if found else None


class Site:
    def __init__(self, url):
        self.url = url

    @classmethod
    def of(cls, running):
        def logged():
            assert running.supervisor.poll() is None, running.log
            return [entry["url"] for entry in running.entries() if "url" in entry]

        return cls(eventually(logged)[0])

    def get(self, path, method="GET", **headers):
        with closing(HTTPConnection(urlsplit(self.url).netloc, timeout=60)) as connection:
            connection.request(method, path, headers=headers)
            answer = connection.getresponse()
            return Answer(answer.status, answer.read().decode(), dict(answer.headers))

    def says(self, path, *lines):
        """Waits until a probe answers so. Returns its status. The steps that /readyz lists next are not compared."""

        def answered():
            answer = self.get(path)
            return [line for line in answer.text.splitlines() if not STEP.match(line)] == list(lines) and answer.status

        return eventually(answered)

    def report(self):
        return json.loads(self.get("/status.json").text)

    def scrape(self, until=lambda _: True):
        return eventually(lambda: until(scrape := Scrape(self.get("/metrics").text)) and scrape)
