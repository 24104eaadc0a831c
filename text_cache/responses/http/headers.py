"""What a request's address and headers mean to the cache."""

import json
import re
from collections.abc import Collection
from typing import Any

from cache_core import make_key
from text_cache.responses.calls import Origin, checked_tags, described
from text_cache.responses.http.header_names import ACCOUNT_HEADERS, is_credential, is_ignored

KIND_HEADER = "x-response-cache"
KEY_HEADER = "x-response-cache-key"
TAGS_HEADER, SAMPLE_HEADER, SALT_HEADER = "x-cache-tags", "x-cache-sample", "x-cache-salt"
REPLAYABLE_HEADER = "x-cache-replayable"
OUR_HEADERS = (TAGS_HEADER, SAMPLE_HEADER, SALT_HEADER, REPLAYABLE_HEADER)  # They are not sent on.

_OPTIONS = (TAGS_HEADER, SAMPLE_HEADER, REPLAYABLE_HEADER)
_CREDENTIAL_PARAMETERS = ("key", "api_key", "api-key", "apikey", "access_token", "subscription-key")
# The first release had these in its keys, and they were the same on every call of an SDK.
_FORMERLY_KEYED = ("accept", "content-type", "host")
_DIRECTIVE = re.compile(r'([\w-]+)(?:="([^"]*)"|=([^\s,]*))?')
# Cloudflare sets these on a provider's answers, and renews them. They tell it a bot, and name no account.
_BOT_COOKIES = ("__cf_bm=", "_cfuvid=")
_AWS_KEY_ID = re.compile(r"AWS4\S* Credential=[^/]*")


def directives(headers: Any) -> dict[str, str]:
    """Return the directives in Cache-Control, each with its argument or with ""."""
    found = _DIRECTIVE.findall(headers.get("cache-control", "").lower())
    return {name: quoted or plain for name, quoted, plain in found}


def seconds(text: str) -> int | None:
    return int(text) if re.fullmatch("[0-9]{1,12}", text) else None


class RequestHeaders:
    """These are a request's headers, sorted by their meaning. A wrong one of ours raises ValueError.

    `signer` stands for the credentials of a wrapped client that its request doesn't show, and
    `certificate` for the one that it shows in TLS.
    """

    def __init__(
        self, request: Any, also_ignored: Collection[str], signer: str | None, certificate: str
    ) -> None:
        headers = dict(sorted(request.headers.items()))
        if "cookie" in headers:
            cookies = [
                cookie for cookie in headers["cookie"].split("; ") if not cookie.startswith(_BOT_COOKIES)
            ]
            headers["cookie"] = "; ".join(cookies)
            if not cookies:
                del headers["cookie"]
        self._headers, userinfo = headers, request.url.userinfo
        self._url = request.url.copy_with(userinfo=b"") if userinfo else request.url  # A copy is slow.
        self._address = str(self._url)
        credentials = {name: value for name, value in headers.items() if is_credential(name)}
        self._keyed = {
            name: value
            for name, value in headers.items()
            if not (name in credentials or is_ignored(name) or name in _OPTIONS or name in also_ignored)
        }
        aws_key_id = _AWS_KEY_ID.match(headers.get("authorization", ""))
        self.is_signed = bool(aws_key_id)  # Over the body too.
        if aws_key_id and signer is not None:  # The rest differs on every call.
            credentials["authorization"] = aws_key_id[0]
        unseen = filter(None, [userinfo, signer, certificate])
        self.credential = make_key(json.dumps(list(credentials.items())), *unseen)
        control = directives(headers)
        self.max_age = seconds(control.get("max-age", ""))
        self.stores = "no-store" not in control
        self.reads = self.stores and "no-cache" not in control and self.max_age != 0
        self.tags = checked_tags(filter(None, map(str.strip, headers.get(TAGS_HEADER, "").split(","))))
        if not re.fullmatch("[0-9]{1,9}", sample := headers.get(SAMPLE_HEADER, "0")):
            raise ValueError(f"{SAMPLE_HEADER} is a whole number from 0, not {sample[:40]!r}.")
        self.sample = int(sample)
        if (replayable := headers.get(REPLAYABLE_HEADER, "false").lower()) not in ("true", "false"):
            raise ValueError(f"{REPLAYABLE_HEADER} is true or false, not {replayable[:40]!r}.")
        self.is_replayable = replayable == "true"

    def endpoint(self, is_shared: bool) -> str:
        return json.dumps(
            [self._address, list(self._keyed.items()), *([] if is_shared else [self.credential])]
        )

    def former_endpoint(self) -> str:
        keyed = [one for one in self._headers.items() if one[0] in self._keyed or one[0] in _FORMERLY_KEYED]
        return json.dumps([self._address, keyed])

    def origin(self, salt: str | None, is_shared: bool) -> Origin:
        account = [self.credential] * (not is_shared) + [self._keyed.get(n, "") for n in ACCOUNT_HEADERS]
        address = self._public_address()
        account += [self._address] * (self._address != address)
        parts = {"salt": salt, "endpoint": address, "credential": "".join(account) or None}
        public = [(name, value) for name, value in self._keyed.items() if name not in ACCOUNT_HEADERS]
        headers = {f"header {name}": value for name, value in public}
        return Origin(described(parts | headers, self.sample), json.dumps([address, public]), address)

    def _public_address(self) -> str:
        url = self._url
        for name in _CREDENTIAL_PARAMETERS if url.query else ():
            url = url.copy_remove_param(name) if name in url.params else url
        return self._address if url is self._url else str(url)


def for_decoded_body(headers: Any) -> list[tuple[bytes, bytes]]:
    """Return the headers for a response's unpacked body. A cookie would change the caller's next key."""
    dropped = (b"content-encoding", b"content-length", b"transfer-encoding", b"set-cookie")
    return [(name, value) for name, value in headers.raw if name.lower() not in dropped]
