"""What a request's address and headers mean to the cache.

A header is part of the key unless it is listed as changing no answer. Names match whole: origin-user-id only
starts like origin, and it may well pick the account.
"""

import json
import re
from collections.abc import Collection
from typing import Any

from cache_core import make_key
from text_cache.responses.request import Origin, checked_tags, hashed_context

KIND_HEADER = "x-response-cache"
KEY_HEADER = "x-response-cache-key"
TAGS_HEADER, SAMPLE_HEADER, SALT_HEADER = "x-cache-tags", "x-cache-sample", "x-cache-salt"
REPLAYABLE_HEADER = "x-cache-replayable"
OUR_HEADERS = (TAGS_HEADER, SAMPLE_HEADER, SALT_HEADER, REPLAYABLE_HEADER)  # They are not sent on.

_OPTIONS = (TAGS_HEADER, SAMPLE_HEADER, REPLAYABLE_HEADER)
_CREDENTIAL_PARAMETERS = ("key", "api_key", "api-key", "apikey", "access_token", "subscription-key")
# The first release had these in its keys, and they were the same on every call of an SDK.
_LEGACY_KEYED = ("accept", "content-type", "host")
_DIRECTIVE = re.compile(r'([\w-]+)(?:="([^"]*)"|=([^\s,]*))?')
# Cloudflare sets these on a provider's answers, and renews them. They tell it a bot, and name no account.
_BOT_COOKIES = ("__cf_bm=", "_cfuvid=")
_AWS_KEY_ID = re.compile(r"AWS4\S* Credential=[^/]*")


def _names(words: str, prefix: str = "") -> frozenset[str]:
    return frozenset(prefix + word for word in words.split())


# Others, such as x-goog-api-key, are in the key as any header is, and so are never shared.
_CREDENTIALS = _names(
    "authorization proxy-authorization x-api-key api-key cookie cookie2 x-amz-security-token"
)
# These say who pays. They are always in an entry's key, and never in a recording's.
ACCOUNT_HEADERS = (
    *("openai-organization", "openai-project", "anthropic-workspace-id", "x-goog-user-project"),
    *("x-goog-api-key", "ocp-apim-subscription-key", "apikey", "x-auth-token", "x-litellm-api-key"),
    *("helicone-auth", "x-portkey-api-key", "x-portkey-virtual-key", "cf-aig-authorization"),
    *("cf-access-client-id", "cf-access-client-secret"),
)

_TRANSPORT = _names(
    "accept accept-charset accept-encoding accept-language cache-control connection content-length "
    "content-type date dnt expect host idempotency-key keep-alive origin pragma priority proxy-connection "
    "referer te transfer-encoding user-agent postman-token x-cache-tags x-cache-sample"
)
_BROWSERS = _names(
    "fetch-dest fetch-mode fetch-site fetch-user fetch-storage-access gpc purpose ch-ua ch-ua-arch "
    "ch-ua-bitness ch-ua-form-factors ch-ua-full-version ch-ua-full-version-list ch-ua-mobile ch-ua-model "
    "ch-ua-platform ch-ua-platform-version ch-ua-wow64 ch-prefers-color-scheme ch-prefers-reduced-motion "
    "ch-dpr ch-viewport-width ch-viewport-height ch-device-memory",
    prefix="sec-",
)
# Not x-forwarded-user, x-forwarded-client-cert or x-envoy-original-path, which say who asks, or for what.
_ROUTE = _names(
    "via forwarded x-forwarded-for x-forwarded-host x-forwarded-port x-forwarded-proto x-forwarded-protocol "
    "x-real-ip cf-ray cf-connecting-ip cf-connecting-ipv6 fly-request-id x-amz-cf-id x-azure-ref "
    "x-vercel-id x-varnish x-request-start x-queue-start"
) | _names(
    "attempt-count decorator-operation downstream-service-cluster downstream-service-node "
    "expected-rq-timeout-ms external-address internal is-timeout-retry max-retries peer-metadata "
    "peer-metadata-id retry-on retry-grpc-on force-trace upstream-rq-timeout-ms "
    "upstream-rq-per-try-timeout-ms",
    prefix="x-envoy-",
)
_SDKS = _names(
    "arch async custom-event-handler custom-poll-interval helper helper-method lang os os-version "
    "package-version poll-helper raw-response read-timeout retry-count runtime runtime-version "
    "stream-helper timeout kotlin-version",
    prefix="x-stainless-",
) | _names(
    "amz-sdk-invocation-id amz-sdk-request amz-sdk-retry x-amz-date x-amz-content-sha256 x-amz-user-agent "
    "x-ms-client-request-id"
)
_TRACING = _names(
    "x-request-id x-client-request-id x-correlation-id request-id correlation-id x-trace-id "
    "traceparent tracestate baggage "  # W3C
    "b3 x-b3-traceid x-b3-spanid x-b3-parentspanid x-b3-sampled x-b3-flags "
    "x-datadog-trace-id x-datadog-parent-id x-datadog-sampling-priority x-datadog-origin x-datadog-tags "
    "x-datadog-sampled dd-pathway-ctx dd-pathway-ctx-base64 "
    "newrelic x-newrelic-id x-newrelic-transaction x-newrelic-synthetics "
    "uber-trace-id jaeger-debug-id jaeger-baggage "
    "ot-tracer-traceid ot-tracer-spanid ot-tracer-sampled x-ot-span-context "
    "sentry-trace elastic-apm-traceparent x-dynatrace x-instana-t x-instana-s x-instana-l "
    "sw8 sw8-correlation sw8-x "  # SkyWalking
    "singularityheader x-honeycomb-trace "  # AppDynamics, Honeycomb
    "x-amzn-trace-id x-cloud-trace-context grpc-trace-bin "
    "request-context correlation-context x-ms-request-id x-ms-request-root-id x-ms-correlation-request-id "
    "langsmith-trace"
)
_IGNORED = _TRANSPORT | _BROWSERS | _ROUTE | _SDKS | _TRACING


def is_credential(name: str) -> bool:
    """Tell whether the header with this lower-case name proves who is calling."""
    return name in _CREDENTIALS


def is_ignored(name: str) -> bool:
    """Tell whether the header with this lower-case name is left out of the key."""
    return name in _IGNORED


def directives(headers: Any) -> dict[str, str]:
    """Return the directives in Cache-Control, each with its argument or with ""."""
    found = _DIRECTIVE.findall(headers.get("cache-control", "").lower())
    return {name: quoted or plain for name, quoted, plain in found}


def seconds(text: str) -> int | None:
    return int(text) if re.fullmatch("[0-9]{1,12}", text) else None


class RequestHeaders:
    """These are a request's headers, sorted by their meaning. A wrong one of ours raises ValueError.

    `signer` and `certificate` are the sender's credentials, which the request doesn't show.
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
        self.no_store, self.only_if_cached = "no-store" in control, "only-if-cached" in control
        self.no_cache = "no-cache" in control or self.max_age == 0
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

    def legacy_endpoint(self) -> str:
        names = {*self._keyed, *_LEGACY_KEYED}
        keyed = [(name, value) for name, value in self._headers.items() if name in names]
        return json.dumps([self._address, keyed])

    def origin(self, salt: str | None, is_shared: bool) -> Origin:
        account = [self.credential] * (not is_shared) + [self._keyed.get(n, "") for n in ACCOUNT_HEADERS]
        address = self._public_address()
        account += [self._address] * (self._address != address)
        parts = {"salt": salt, "endpoint": address, "credential": "".join(account) or None}
        public = [(name, value) for name, value in self._keyed.items() if name not in ACCOUNT_HEADERS]
        headers = {f"header {name}": value for name, value in public}
        return Origin(hashed_context(parts | headers, self.sample), json.dumps([address, public]), address)

    def _public_address(self) -> str:
        url = self._url
        for name in _CREDENTIAL_PARAMETERS if url.query else ():
            url = url.copy_remove_param(name) if name in url.params else url
        return self._address if url is self._url else str(url)


def for_decoded_body(headers: Any) -> list[tuple[bytes, bytes]]:
    """Return the headers for a response's unpacked body. A cookie would change the caller's next key."""
    dropped = (b"content-encoding", b"content-length", b"transfer-encoding", b"set-cookie")
    return [(name, value) for name, value in headers.raw if name.lower() not in dropped]
