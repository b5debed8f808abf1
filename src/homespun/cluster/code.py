"""The secret that the machines of a cluster share. Whoever has it is a member."""

import base64
import os
import re
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field

from homespun.errors import InputError

CODE_VARIABLE = "HOMESPUN_CODE"
CODE_LENGTH = 32  # In base32, that is 160 bits.


@dataclass(frozen=True)
class Code:
    """Printing or logging one does not show it."""

    _text: str = field(repr=False)

    @classmethod
    def new(cls) -> "Code":
        return cls(base64.b32encode(secrets.token_bytes(CODE_LENGTH * 5 // 8)).decode())

    @classmethod
    def parse(cls, text: str, source: str = "The code") -> "Code":
        """Case, dashes and spaces do not count. An error never quotes the text, which may be nearly right."""
        text = re.sub(r"[-\s]", "", text)
        if text and not (text.isascii() and text.isalnum()):
            problem = "may have only letters, digits and dashes"
        elif len(text) < CODE_LENGTH:
            problem = f"needs at least {CODE_LENGTH} letters and digits, and has {len(text)}"
        else:
            return cls(text.upper())
        raise InputError(
            f"{source} {problem}. Copy all of it from the first machine, or make one with: openssl rand -hex 20"
        )

    @classmethod
    def from_environment(cls, env: Mapping[str, str] = os.environ) -> "Code | None":
        """A variable that is set but empty is an error, so that a slip in a script cannot leave a run unprotected."""
        if CODE_VARIABLE not in env:
            return None
        return cls.parse(env[CODE_VARIABLE], CODE_VARIABLE)

    def reveal(self) -> str:
        return self._text

    def key_material(self) -> bytes:
        """A new code has no 0 or 1, so one who types them from another screen means O and I."""
        return self._text.replace("0", "O").replace("1", "I").encode()
