"""The client of the model's HTTP API."""

import json
from dataclasses import dataclass
from urllib.error import HTTPError
from urllib.request import Request, urlopen

from orchestrator import Permanent, RetryAfter


@dataclass(frozen=True)
class Model:
    url: str

    def ask(self, role: str, *messages: str) -> str:
        body = json.dumps({"role": role, "messages": messages}).encode()
        request = Request(self.url, body, {"Content-Type": "application/json"})
        try:
            with urlopen(request, timeout=60) as response:
                return str(json.load(response)["text"])
        except HTTPError as error:
            error.close()
            if error.code == 429:
                # The limit is the account's, so every agent holds back. This uses no attempt.
                raise RetryAfter(error.headers.get("Retry-After", "1"), scope="queue") from None
            if error.code < 500:
                raise Permanent(f"the model refused the request with {error.code}") from None
            raise
