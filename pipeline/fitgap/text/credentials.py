"""Keeps passwords and tokens out of whatever fitgap prints or stores."""

import os
import re

SECRET_NAME = re.compile("SECRET|TOKEN|PASSWORD|ACCESS_KEY|API_KEY|CONNECTION_STRING")
# Shorter values, such as 1 or true, are switches, and hiding them would garble the text.
SHORTEST_SECRET = 6


def without_credentials(text: str) -> str:
    secrets = (at for name, at in os.environ.items() if SECRET_NAME.search(name.upper()))
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= SHORTEST_SECRET:
            text = text.replace(secret, "***")
    return re.sub(r"://[^/\s]*@", "://", text)
