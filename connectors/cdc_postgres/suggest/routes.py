"""The ways from each table to its related rows, and a field's name for each."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence

from cdc.suggestion import Names
from cdc_postgres.catalog.relations import Relation
from cdc_postgres.documents.joins import Link, Route, two_hops


class Routes:
    """One step from table to table, or two across a link table. So no cycle is ever followed."""

    def __init__(self, links: Iterable[Link], relations: Mapping[int, Relation], captured: set[int]) -> None:
        self._relations = relations
        self._captured = captured
        self._from: dict[int, list[Link]] = defaultdict(list)
        seen = set()
        for link in sorted(links, key=lambda link: not link.forward):
            if {link.start, link.end} <= relations.keys() and (link.start, link.end, link.pairs) not in seen:
                seen.add((link.start, link.end, link.pairs))
                self._from[link.start].append(link)

    def of(self, oid: int) -> list[Route]:
        """What it refers to comes first. A link table has none."""
        routes: list[Route] = []
        for link in [] if self._only_links(oid) else self._from[oid]:
            across = not link.forward and self._only_links(link.end)
            routes += two_hops([link], self._references(link.end)) if across else [(link,)]
        return [route for route in routes if route[-1].end in self._captured]

    def onward(self, route: Route) -> list[Route]:
        """What an embedded child refers to besides its parent, as an order's line does to its product."""
        if route[-1].forward:
            return []
        return [each for each in self.of(route[-1].end) if each[0].forward and not each[0].reverses(route[-1])]

    def named(self, oid: int, routes: Sequence[Route]) -> list[tuple[str, Route]]:
        names = Names(each.name for each in self._relations[oid].attributes)
        ends = Counter((route[0].forward, route[-1].end) for route in routes)
        return [(names.take(*self._wishes(each, ends[each[0].forward, each[-1].end] > 1)), each) for each in routes]

    def _wishes(self, route: Route, has_rival: bool) -> list[str]:
        first, last = route[0], route[-1]
        target = self._relations[last.end].name
        if first.forward:
            plain = "" if has_rival or first.start == last.end else target
            return [_role(first.outer), plain, f"{first.outer[-1]}_row"]
        if len(route) > 1:
            exact = f"{self._relations[first.end].name}_{_role(last.outer) or target}"
        else:
            exact = f"{target}_by_{_role(first.inner) or first.inner[-1]}"
        return [exact] if has_rival or first.start == last.end else [target, exact]

    def _references(self, oid: int) -> list[Link]:
        return [link for link in self._from[oid] if link.forward]

    def _only_links(self, oid: int) -> bool:
        """Whether it pairs the rows of two tables, and holds nothing else but an id of its own and times."""
        relation, references = self._relations[oid], self._references(oid)
        if len(references) != 2 or len(self._from[oid]) != 2:
            return False
        joined = {column for link in references for column in link.outer}
        own_id = [index.columns for index in relation.unique if index.primary]
        return all(
            each.name in joined or [each.number] in own_id or each.declared.startswith("timestamp")
            for each in relation.attributes
        )


def _role(columns: Sequence[str]) -> str:
    """`buyer` of `buyer_id` or `buyerId`. In a key of several columns, the last tends to be the telling one."""
    match = re.fullmatch(r"(.+?)(_id|_ID|Id|ID|_code|_key|_ref|_uuid)", columns[-1])
    return match[1] if match else ""
