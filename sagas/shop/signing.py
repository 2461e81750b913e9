"""A webhook's signature: the time that it was sent, and an HMAC of that time and its body."""

import hmac
import time

HEADER = "Payment-Signature"
TOLERANCE_S = 300


def sign(secret: str, body: bytes, sent_at: int) -> str:
    digest = hmac.new(secret.encode(), b"%d.%b" % (sent_at, body), "sha256")
    return f"{sent_at}.{digest.hexdigest()}"


def is_genuine(secret: str, body: bytes, signature: str) -> bool:
    try:
        sent_at = int(signature.partition(".")[0])
    except ValueError:
        return False
    is_recent = abs(int(time.time()) - sent_at) <= TOLERANCE_S
    return is_recent and hmac.compare_digest(sign(secret, body, sent_at).encode(), signature.encode())
