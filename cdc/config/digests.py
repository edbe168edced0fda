"""Digests of settings, by which instances tell whether their files ask for the same."""

import hashlib

import msgspec
from pydantic import BaseModel, SecretStr



def digest(*values: object) -> str:
    plain = msgspec.to_builtins(values, enc_hook=_plain, str_keys=True, order="sorted")
    return hashlib.sha256(msgspec.json.encode(plain)).hexdigest()[:16]


def non_defaults(settings: BaseModel) -> dict[str, object]:
    """Defaults are left out, so that a release which adds a key changes no digest."""
    defaults = {name: each.get_default(call_default_factory=True) for name, each in type(settings).model_fields.items()}
    return {name: value for name, default in defaults.items() if (value := getattr(settings, name)) != default}


def _plain(value: object) -> object:
    if isinstance(value, BaseModel):
        return non_defaults(value)
    return value.get_secret_value() if isinstance(value, SecretStr) else str(value)
