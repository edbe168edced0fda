"""Takes a topic's id from its description, and frees what confluent-kafka would leak.

Its C code keeps one reference too many to each id. That is about 100 bytes a topic each time that we look, which is
several times a second.
"""

import ctypes
import re
import sys

import confluent_kafka
from confluent_kafka.admin import TopicDescription  # type: ignore[attr-defined]

# In a later release, one more reference could have an owner.
_KNOWN_TO_LEAK = [int(number) for number in re.findall(r"\d+", str(confluent_kafka.__version__))[:2]] <= [2, 16]


def take_id(description: TopicDescription) -> str:
    # The description is the only rightful owner of both.
    if _KNOWN_TO_LEAK and sys.getrefcount(description.topic_id) == sys.getrefcount(description.partitions) + 1:
        ctypes.pythonapi.Py_DecRef(ctypes.py_object(description.topic_id))
    return str(description.topic_id)
