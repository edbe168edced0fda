"""Chooses the tables and columns that `cdc init` lists, and leaves out those whose names sound like secrets.

A name is read as lower-case words joined by `_`, so `apiKey`, `API-KEY` and `api_key` are alike. In the patterns, a
space stands for a `_` that may be missing, as in `apikey`.
"""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field

from cdc import ConfigError
from cdc.topic_names import collision_key
from cdc_postgres.catalog.documents.planner import ForeignKeys
from cdc_postgres.catalog.eligibility import CatalogScan, TableNeeds
from cdc_postgres.catalog.tables import Ineligible, PgRelation, SourceTable
from cdc_postgres.connection import PgConnection
from cdc_postgres.identifiers import display
from cdc_postgres.scope import Scope, TableRules
from cdc_postgres.suggest.ranking import bookkeeping

EVERY_TABLE = "*.*"  # what `cdc init` means with no --table

_ORIGINS = """
    SELECT c.oid, relispartition, relrowsecurity, (
               SELECT min(extname::text) FROM pg_depend JOIN pg_extension e ON e.oid = refobjid
                WHERE deptype = 'e' AND (classid, objid) IN (('pg_class'::regclass, c.oid),
                                                             ('pg_namespace'::regclass, relnamespace)))
      FROM pg_class c WHERE c.oid = ANY(%s::oid[])
"""
_REFERENCES = """
    SELECT conrelid, own, relname, attname, format_type(atttypid, atttypmod)
      FROM pg_constraint CROSS JOIN unnest(conkey, confkey) pair (own, other)
      JOIN pg_class c ON c.oid = confrelid JOIN pg_attribute ON (attrelid, attnum) = (confrelid, other)
     WHERE contype = 'f' AND conrelid = ANY(%s::oid[])
"""
_HOW_TO_CAPTURE = "To capture it all the same, name it: cdc init --force --table '*.*' --table NAME"


def _words(*patterns: str) -> re.Pattern[str]:
    return re.compile(rf"(?<![^_])(?:{'|'.join(patterns).replace(' ', '_?')})(?![^_])")


_KINDS_OF_KEY = (
    "access|account|activation|admin|aes|api|app|auth|aws|client|confirmation|consumer|crypto|decryption|deploy|"
    "encryption|gpg|hmac|licen[cs]e|master|openai|pgp|priv|private|recovery|reset|rsa|secret|security|service|session|"
    "shared|signing|ssh|ssl|stream|stripe|tls|verification|webhook"
)
_KINDS_OF_CODE = (
    "2 fa|access|activation|auth|authorization|backup|confirm|confirmation|invitation|invite|login|recovery|reset|"
    "scratch|security|sms|unlock|verification|verify"
)
# Secret only as text: as a number, each of these counts or measures something.
_SECRET_TEXT = _words(
    r"\w*?(pass (word|wd|wrd|phrase)|passwort|kennwort|contrasena|wachtwoord|mot de passe)(?!less)[^_]*",
    r"[^_]*pwd[^_]*|pw|pw (hash|salt)|passw|psw|pswd|senha|haslo|parola|losenord|salasana|пароль|\w*(密码|密碼)\w*",
    r"^pass$|pass (hash|salt|digest|key)|(admin|db|ftp|hashed|imap|login|mail|proxy|root|smtp|ssh|user|wifi) pass",
    r"[^_]*secrets?|secret (hash|value|token)|[^_]*tokens?|token (hash|digest|value|key)|[^_]*credentials?|creds",
    r"access key id",
    rf"({_KINDS_OF_KEY}) keys?|[^_]*(api|private|secret|access)keys?(hash)?|key (hash|digest|material)|keystore|psk",
    r"salt|bcrypt|scrypt|argon|pbkdf|(auth|login|reset|remember|activation|session) (hash|digest)",
    r"encrypted[^_]*|crypted|cipher text|enc$|jwt|bearer|cookies?$|cookie (value|jar)|^authorization$",
    r"auth(orization)? (header|data)|basic auth|session (id|data)|sessid|magic link|(reset|webhook) (link|url)",
    r"(seed|recovery) (phrase|words)|wallet seed|mnemonic|security (answers?|questions?|stamp)|maiden name",
    r"dsn|conn(ection)? (string|str|uri|url)|(database|db|jdbc|redis|mongo|amqp) ur[il]",
    r"mfa|2 fa|tfa|two factor|two fa|pan|sin|tin",
)
_SECRET_TEXT_OR_NUMBER = _words(
    rf"[th]?otp(seed|key|code)?|({_KINDS_OF_CODE}|mfa|two factor) codes?|pass code|pin$|pin (code|hash|digest|number)",
    r"[^_]*ssn(hash)?|social security( number| no)?|social insurance|national (id|identity|insurance)|nino|nhs number",
    r"tax (id|number|identifier|identification)|tax payer (id|number)|itin|aadhaa?r|cpf|bsn|pesel|personnummer",
    r"passport( number| no| num| id)?|driv(er|ers|er s|ing) licen[cs]e( number)?",
    r"[^_]*(card|cc) (number|num|no|nr|pan)|(credit|debit) card|ccn|cvv|cvc|cvn|card (verification|security)|track 2",
    r"iban|bank account( number)?|(account|acct|routing) (number|num|no)|sort code",
)
# A last word that makes the column a fact about the secret, and not the secret.
_ABOUT = _words(
    "(ids?|uuid|at|on|by|date|time|timestamp|expiry|expires|expiration|ttl|count|attempts|length|size|limit|usage|used|"
    "type|kind|format|status|state|enabled|required|verified|version|name|label|description|scopes?|policy|strength|"
    "algorithm|algo|method|provider|issuer|endpoint|brand|country|symbol|address|amount|price|balance|fee)$"
)
# Columns that say nothing alone, and take their meaning from the table: `number` in `credit_cards`.
_GENERIC = _words("^(key|value|code|hash|digest|number|seed|data|answer)$")

_KINDS_OF_SESSION = (
    "account|active|admin|api|app|auth|browser|ci|customer|device|django|express|flask|http|login|member|oauth|oidc|"
    "php|rails|saml|spring|sso|user|web"
)
_SECRET_TABLE = _words(
    rf"(^|({_KINDS_OF_SESSION}) )sessions?( (store|data|attributes))?$",
    r"[^_]*(token|secret|credential|password|passwd|passkey)s?( (resets?|history|histories|hashes|store|vault))?$",
    rf"({_KINDS_OF_KEY}) keys?$|[^_]*apikeys?$|({_KINDS_OF_CODE}) codes?$|magic links?$|jwks?$|^(vault|keystore)$",
    r"[th]?otps?|totpdevice|(mfa|2 fa|two factor) (devices?|factors?|challenges?)$",
    r"oauth (2 )?(provider |access )?grants?$|reset password requests?$|password reset requests?$",
)

_NUMBER = re.compile(r"(smallint|integer|bigint|numeric)\b")
_NEVER_SECRET = re.compile(r"(boolean|date|time|timestamp|interval|real|double|money)\b")


@dataclass
class CandidateTable:
    """A table with the entry that `cdc init` would write for it, or with the reason why it is left out."""

    relation: PgRelation
    table: SourceTable | None = None  # None if no entry could capture it
    options: dict[str, object] = field(default_factory=dict)
    problem: str = ""  # why it is left out
    notes: list[str] = field(default_factory=list)
    lacks_only_rights: bool = False
    secrets: list[str] = field(default_factory=list)  # its columns that are excluded
    sensitive: bool = False  # all of it is left out, as secret
    bookkeeping: str = ""  # its kind, if it is left out as a framework's own
    selected: bool = False  # --table names it, or has a wildcard for it that is narrower than EVERY_TABLE
    embed_only: bool = False  # it is here only for the documents of tables that --table names
    embedded: bool = False  # a suggested document names it
    listed: bool = True  # False if it is to have no topic and view of its own

    @property
    def spelling(self) -> str:
        schema, name = self.relation.schema, self.relation.name
        return display(name) if schema == "public" else display(schema, name)

    @property
    def columns(self) -> list[str]:
        """Always listed, so that neither a later column nor an edit elsewhere in the file can add one."""
        return [each.name for each in self.relation.attributes if each.name not in self.secrets]

    @property
    def entry(self) -> dict[str, object]:
        exclude = {"exclude": self.secrets} if self.secrets else {}
        return {"name": self.spelling, "columns": self.columns, **exclude, **self.options}


class TopicChooser:
    """Finds another topic for what Kafka could not tell from an earlier one."""

    def __init__(self, scope: Scope) -> None:
        self._taken = set(map(collision_key, (*scope.reserved_topics, scope.outbox_topic)))

    def option(self, default: str) -> dict[str, object]:
        topic, number = default, 1
        while collision_key(topic) in self._taken:
            number += 1
            topic = f"{default[:240]}-{number}"
        self._taken.add(collision_key(topic))
        return {} if topic == default else {"topic": topic}


def find_candidates(scan: CatalogScan, topics: TopicChooser) -> list[CandidateTable]:
    """All that the settings mean, and what is related to a named table. A partition is its parent's, unless named."""
    scope = scan.scope
    _require_matches(scan)
    related = _related(scan.connection, [scan.oids[name] for name in scope.named])
    meant = {
        oid: (schema, name) for oid, schema, name, _ in scan.names if oid in related or scope.entries(schema, name)
    }
    origins = {
        oid: (row_security, extension)
        for oid, partition, row_security, extension in scan.connection.execute(_ORIGINS, [list(meant)])
        if not partition or meant[oid] in scope.named
    }
    referring = _referring_to_secrets(scan.connection, origins)
    candidates = []
    for relation in scan.load(origins):
        row_security, extension = origins[relation.oid]
        named = meant[relation.oid] in scope.named
        columns = [each.name for each in relation.attributes]
        if extension and not named:
            problem = f"{relation.label} belongs to the extension {extension}."
            candidates += [CandidateTable(relation, problem=problem)] if relation.is_table else []
        elif relation.is_table and (row_security or is_secret_table(relation.name)) and not named:
            why = "has row-level security, which a view would not keep" if row_security else "sounds like secrets"
            problem = f"{relation.label} {why}."
            candidates.append(CandidateTable(relation, problem=problem, notes=[_HOW_TO_CAPTURE], sensitive=True))
        elif relation.is_table and not named and (kind := bookkeeping(*meant[relation.oid], columns)):
            problem = f"{relation.label} is bookkeeping: {kind}."
            candidates.append(CandidateTable(relation, problem=problem, notes=[_HOW_TO_CAPTURE], bookkeeping=kind))
        elif relation.kind in ("v", "m"):
            how = "Give it as a document's `table`" if relation.kind == "v" else "Give its query as a document's `sql`"
            notes = [f"{how}, with a `key`."]
            candidates.append(CandidateTable(relation, problem=f"{relation.label} is a view.", notes=notes))
        else:
            secrets = _secret_columns(relation, referring[relation.oid])
            rules = TableRules(scope.topic_of(*meant[relation.oid]))
            candidates.append(_candidate(scan, relation, rules, topics, secrets))
    for each in candidates:
        patterns = {scope.settings.tables[index].name for index in scope.entries(*meant[each.relation.oid])}
        each.selected, each.embed_only, each.listed = bool(patterns - {EVERY_TABLE}), not patterns, bool(patterns)
    return candidates


def _related(connection: PgConnection, oids: Collection[int]) -> set[int]:
    """What a document of these tables could embed: their parents and children, and what those children refer to."""
    steps = [step for step in ForeignKeys(connection, oids).steps if step.start in oids]
    children = {step.end for step in steps if not step.forward}
    onward = [step for step in ForeignKeys(connection, children).steps if step.start in children and step.forward]
    return {step.end for step in (*steps, *onward)}


def _require_matches(scan: CatalogScan) -> None:
    for index, entry in enumerate(scan.scope.settings.tables):
        if entry.name != EVERY_TABLE and not any(entry.pattern.matches(*name) for name in scan.oids):
            if entry.pattern.exact:
                finding = scan.no_table(entry.pattern.exact, ("tables", index))
                raise ConfigError(finding.problem, finding.remedy)
            raise ConfigError(f"No table matches {entry.name}.", "With no schema, a wildcard means only `public`.")


def _candidate(
    scan: CatalogScan, relation: PgRelation, rules: TableRules, topics: TopicChooser, secrets: list[str]
) -> CandidateTable:
    names = {each.number: each.name for each in relation.attributes}
    admitted, refusals = [], []
    for key in [(), *(tuple(names[number] for number in index.columns) for index in relation.unique)]:
        try:
            table, fixes = scan.admit(relation, TableRules(rules.topic, key=key), TableNeeds())
        except Ineligible as error:
            refusals.append(error)
            continue
        if hidden := [name for name in table.key if name in secrets]:
            remedy = "A key is in every event. If it is none, list the table yourself."
            refusals.append(Ineligible(f"has the key {hidden[0]}, which sounds like a secret.", remedy))
        else:
            admitted.append((key, table, fixes))
    if not admitted:
        advice = refusals[0].remedy.split("\n") if relation.is_table else []
        return CandidateTable(relation, problem=f"{relation.label} {refusals[0].problem}", notes=advice)
    key, table, fixes = min(admitted, key=lambda each: len(each[2]))
    options: dict[str, object] = {"key": key} if key else {}
    notes = ["What is excluded sounds like a secret, and never reaches Kafka."] if secrets else []
    only_rights = not any(fix.sql.startswith("ALTER TABLE") for fix in fixes)
    return CandidateTable(relation, table, options | topics.option(rules.topic), "", notes, only_rights, secrets)


def _referring_to_secrets(connection: PgConnection, oids: Collection[int]) -> dict[int, set[int]]:
    """The numbers of each table's columns that hold another table's secret, by a foreign key."""
    found = defaultdict(set)
    for oid, number, *referred in connection.execute(_REFERENCES, [list(oids)]):
        if is_secret_column(*referred):
            found[oid].add(number)
    return found


def _secret_columns(relation: PgRelation, referring: set[int]) -> list[str]:
    numbers = referring | {
        each.number for each in relation.attributes if is_secret_column(relation.name, each.name, each.declared)
    }
    numbers |= {result for result, source in relation.computed_from if source in numbers}
    return [each.name for each in relation.attributes if each.number in numbers]


def is_secret_column(table: str, column: str, declared: str) -> bool:
    """Whether a column sounds like a credential, or a number that identifies someone. `declared` is its SQL type."""
    if _NEVER_SECRET.match(declared):
        return False
    name = _as_words(column)
    if name.endswith(("session_id", "sessionid")) and declared == "uuid":
        return False  # a cookie's value is text, and this refers to a row
    patterns = [_SECRET_TEXT_OR_NUMBER] if _NUMBER.match(declared) else [_SECRET_TEXT_OR_NUMBER, _SECRET_TEXT]
    if _GENERIC.search(name):
        owner = _as_words(table).removesuffix("s").removesuffix("_key" if name == "key" else "")
        name = f"{owner}_{name}"
        return any(match.end() >= len(owner) for each in patterns for match in each.finditer(name))
    ends = (match.end() for each in patterns for match in each.finditer(name))
    return any(not _ABOUT.search(name, end) for end in ends)


def is_secret_table(table: str) -> bool:
    return bool(_SECRET_TABLE.search(_as_words(table)))


def _as_words(name: str) -> str:
    letters = "".join(each for each in unicodedata.normalize("NFKD", name) if not unicodedata.combining(each))
    parted = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})|(?<=\d)(?=\D)|(?<=\D)(?=\d)", "_", letters)
    return "_".join(re.findall(r"[^\W_]+", parted.lower()))
