"""The headers that are credentials, and those that change no answer. Any other is part of the key.

Names match whole: origin-user-id only starts like origin, and it may well pick the account.
"""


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
