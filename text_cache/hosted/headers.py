"""What a request's address and headers mean to the cache."""

import json
import re
from typing import Any

from cache_core import make_key
from text_cache.responses.calls import checked_tags, described

KIND_HEADER = "x-response-cache"
KEY_HEADER = "x-response-cache-key"
TAGS_HEADER, SAMPLE_HEADER, SALT_HEADER = "x-cache-tags", "x-cache-sample", "x-cache-salt"
OUR_HEADERS = (TAGS_HEADER, SAMPLE_HEADER, SALT_HEADER)  # They are not sent on.

# These are the starts of names. Any other header, such as anthropic-beta or x-cache-salt, is part of the key.
CREDENTIALS = ("authorization", "proxy-authorization", "x-api-key", "api-key", "cookie", "x-amz-")
TRANSPORT_AND_TRACING = (
    *("accept-encoding", "connection", "content-length", "user-agent", "cache-control", "x-stainless-"),
    *("idempotency-key", "x-request-id", "x-client-request-id", "traceparent", "tracestate", "baggage"),
    *("sentry-trace", "x-datadog-", "b3", "x-b3-", "x-amzn-trace-id", "x-correlation-id"),
)
# What differs between clients and gateways. The first release had these in its keys.
OF_THE_ROUTE = (
    *("accept", "content-type", "host", "origin", "referer", "sec-", "priority", "pragma", "dnt", "via"),
    *("forwarded", "x-forwarded-for", "x-forwarded-host", "x-forwarded-port", "x-forwarded-proto"),
    *("x-real-ip", "x-envoy-", "x-cloud-trace-context", "cf-ray", "cf-connecting-ip", "postman-token"),
    *("amz-sdk-", "x-ms-client-request-id", TAGS_HEADER, SAMPLE_HEADER),
)
_MAX_AGE = re.compile(r"(?<![\w-])max-age=(\d{1,12})")


class RequestHeaders:
    """Raises ValueError if one of our own headers is wrong."""

    def __init__(self, request: Any) -> None:
        headers = dict(sorted(request.headers.items()))
        self._address = str(request.url.copy_with(userinfo=b""))
        self._formerly_keyed = _without(headers, CREDENTIALS + TRANSPORT_AND_TRACING)
        self._keyed = _without(self._formerly_keyed, OF_THE_ROUTE)
        self.credential = make_key(
            json.dumps([one for one in headers.items() if one[0].startswith(CREDENTIALS)])
        )
        self.is_signed = headers.get("authorization", "").startswith("AWS4")  # Over the body too.
        control = headers.get("cache-control", "").lower()
        self.max_age = int(match[1]) if (match := _MAX_AGE.search(control)) else None
        self.stores = "no-store" not in control
        self.reads = self.stores and "no-cache" not in control and self.max_age != 0
        self.tags = checked_tags(filter(None, map(str.strip, headers.get(TAGS_HEADER, "").split(","))))
        if not re.fullmatch("[0-9]{1,9}", sample := headers.get(SAMPLE_HEADER, "0")):
            raise ValueError(f"{SAMPLE_HEADER} is a whole number from 0, not {sample[:40]!r}.")
        self.sample = int(sample)

    def endpoint(self, is_shared: bool) -> str:
        return json.dumps(
            [self._address, list(self._keyed.items()), *([] if is_shared else [self.credential])]
        )

    def former_endpoint(self) -> str:
        return json.dumps([self._address, list(self._formerly_keyed.items())])

    def context(self, salt: str | None, is_shared: bool) -> dict[str, str]:
        parts = {
            "salt": salt,
            "endpoint": self._address,
            "credential": None if is_shared else self.credential,
        }
        return described(
            parts | {f"header {name}": value for name, value in self._keyed.items()}, self.sample
        )


def for_decoded_body(headers: Any) -> list[tuple[bytes, bytes]]:
    """A response's headers, once its body is unpacked. A cookie would change the caller's next key."""
    dropped = (b"content-encoding", b"content-length", b"transfer-encoding", b"set-cookie")
    return [(name, value) for name, value in headers.raw if name.lower() not in dropped]


def _without(headers: dict[str, str], starts: tuple[str, ...]) -> dict[str, str]:
    return {name: value for name, value in headers.items() if not name.startswith(starts)}
