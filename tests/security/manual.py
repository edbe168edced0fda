"""What docs/operations/security.md says, as values. The tests use its files and privileges, so it cannot drift."""

import json
import re
from pathlib import Path

from ruamel.yaml import YAML

PAGE = (Path(__file__).parents[2] / "docs/operations/security.md").read_text()
# These serve only a Cluster, and keys that two rows make. The test of a Cluster uses them.
REDIS_COMMANDS_OF_RARE_CASES = {"cluster|slots", "asking", "hrandfield", "hlen"}


def section(heading):
    return re.search(rf"^#+ {heading}\n(.*?)(?=^#+ |\Z)", PAGE, re.DOTALL | re.MULTILINE)[1]


def blocks(heading):
    return re.findall(r"^```\w*\n(.*?)^```", section(heading), re.DOTALL | re.MULTILINE)


def pipeline():
    return YAML(typ="safe", pure=True).load(blocks("Security")[0])


def sentinel_keys():
    return YAML(typ="safe", pure=True).load(blocks("Redis Sentinel")[0])


def postgres_grants():
    return blocks("Postgres")[0]


def kafka_grants():
    """Each is a resource, a prefix and operations."""
    rows = re.findall(r"^\| (\w+) \| `(.+)` \| (.+) \|$", section("Kafka"), re.MULTILINE)
    return [(resource, prefix, operations.split(", ")) for resource, prefix, operations in rows]


def kafka_foreign_operations():
    return re.findall(r"`(\w+)`", section("Kafka").partition("others write")[2])


def search_role():
    return json.loads(blocks("Elasticsearch")[0])


def search_pipeline_privilege():
    return re.search(r"cluster privilege `(\w+)`", section("Elasticsearch"))[1]


def redis_user(password):
    return [word.replace("PASSWORD", password) for word in blocks("Redis")[0].split()]


def redis_commands():
    return {word[1:] for word in redis_user("") if word.startswith("+")}


def sentinel_user(password):
    return [word.replace("PASSWORD", password) for word in blocks("Redis")[1].split()]
