"""Redact passwords from text that is logged or stored."""

import re

PASSWORD_VARIABLE = "MATINEE_REDIS_PASSWORD"


def redact_passwords(text: str) -> str:
    """Return `text` without the passwords of its URLs, whether in the userinfo or in the query."""
    # Spaces may be part of a password only where the text is one URL, or one flag with its URL.
    password = ".*" if re.match(r"\S*://[^:/@\s]*:", text) else r"\S*"
    text = re.sub(rf"(://[^:/@\s]*):{password}@", r"\1@", text).replace("://@", "://")
    return re.sub(r"(?<=[?&])\w*password=[^&\s]*&?", "", text)
