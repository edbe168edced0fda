"""`cdc check --sql`: the findings as one script, which a DBA can run as it is."""

import re
from collections.abc import Iterable

from cdc.finding import Finding

# A quoted name may hold a semicolon or a line break. A comment after the statement stays with it.
_STATEMENT = re.compile(r"""\s*((?:"[^"]*"|'[^']*'|[^"';])+;(?: *--.*)?)""")


def as_script(findings: Iterable[Finding]) -> str:
    """Each statement once, under the first finding that needs it. What SQL cannot fix is only a comment."""
    written: set[str] = set()
    parts = []
    for finding in findings:
        remark = finding.problem if finding.sql else f"{finding.problem}\n{finding.remedy}"
        statements = [each for each in _STATEMENT.findall(finding.sql) if each not in written]
        written.update(statements)
        parts.append("\n".join([*(f"-- {line}" for line in remark.splitlines()), *statements]))
    return "\n\n".join(parts) or "-- There is nothing for a DBA to do."
