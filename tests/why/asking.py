"""Asks `cdc why` in the test's own process, which is quick."""

import json

import msgspec
import pytest

import cdc
from cdc.health.observer import Observer
from cdc.operations.wait import Deadline, wait_for_reader
from cdc.why.report import explanation_lines


class Answer(dict):
    """The JSON, with the text beside it."""

    def __init__(self, found):
        super().__init__(json.loads(msgspec.json.encode(found)))
        self.text = "\n".join(explanation_lines(found))

    def says(self, verdict, *words):
        print(self.text)
        assert (self["verdict"], self["ok"]) == (verdict, verdict == "right")
        assert [word for word in words if word not in f"{self['summary']} {self['remedy']}"] == []
        return self

    @property
    def fields(self):
        return {each["path"]: (each.get("expected"), each.get("found")) for x in self["drift"] for each in x["fields"]}

    @property
    def parts(self):
        return {each["table"]: [json.loads(key) for key in each["keys"]] for each in self["made_of"]}


def wait_for_a_dead_letter(rig):
    """All else has arrived by then."""
    with pytest.raises(cdc.FatalError, match="dead letter"):
        rig.wait()


def reach_kafka(rig):
    with Observer(rig.pipeline()) as observer:
        wait_for_reader(observer, "store", Deadline(60), lambda _: None)


def why(rig, view, key):
    return Answer(cdc.load(rig.file, rig.environment).why(view, key))
