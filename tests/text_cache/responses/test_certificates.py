"""A TLS client certificate is a credential, though no request shows it."""

import asyncio
import ssl
import subprocess
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx2
import openai
import pytest
import truststore

from tests.support.sdks import HELLO

ANSWER = '{"choices": [{"message": {"content": "%s"}, "finish_reason": "stop"}]}'
CHAT = {"model": "m", "messages": HELLO}


class Greeter(BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["content-length"]))
        certificate = self.connection.getpeercert()
        self.server.asked.append(name := certificate["subject"][0][0][1] if certificate else "nobody")
        self.send_response(200)
        self.send_header("content-length", len(body := (ANSWER % name).encode()))
        self.send_header("content-type", "application/json")
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder, context = tmp_path_factory.mktemp("keys"), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    for name in ("ann", "bob", "site"):
        command = f"openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN={name}"
        subprocess.run([*command.split(), "-keyout", f"{name}.key", "-out", name], cwd=folder, check=True)
        context.load_verify_locations(folder / name)
    context.load_cert_chain(folder / "site", folder / "site.key")
    context.verify_mode = ssl.CERT_OPTIONAL
    with ThreadingHTTPServer(("127.0.0.1", 0), Greeter) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        server.url, server.folder, server.asked = f"https://127.0.0.1:{server.server_port}", folder, []
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def context_of(site, name, kind=ssl.SSLContext):
    context = kind(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    if name != "nobody":
        context.load_cert_chain(site.folder / name, site.folder / f"{name}.key")
    return context


class Retrying(httpx2.BaseTransport):
    def __init__(self, context):
        self.inner = httpx2.HTTPTransport(verify=context)

    def handle_request(self, request):
        return self.inner.handle_request(request)


class Opaque(httpx2.BaseTransport):
    def __init__(self, context):
        self.handle_request = httpx2.HTTPTransport(verify=context).handle_request


def posted(site, client):
    response = client.post(f"{site.url}/chat/completions", json=CHAT)
    response = asyncio.run(response) if isinstance(client, httpx2.AsyncClient) else response
    return response.json()["choices"][0]["message"]["content"]


def through_the_sdk(site, responses, context):
    http = openai.DefaultHttpxClient(verify=context, trust_env=False)
    client = responses.wrap(openai.OpenAI(api_key="same", base_url=site.url, http_client=http))
    return client.chat.completions.create(**CHAT).choices[0].message.content


def through(make):
    return lambda site, responses, context: posted(site, responses.http_client(make(context)))


Client = partial(httpx2.Client, trust_env=False)
WAYS = {
    "wrap": through_the_sdk,
    "async": through(lambda context: httpx2.AsyncClient(verify=context, trust_env=False)),
    "mounted": through(lambda context: Client(mounts={"https://": httpx2.HTTPTransport(verify=context)})),
    "nested": through(lambda context: Client(transport=Retrying(context))),
}


@pytest.mark.parametrize(
    ("way", "kind"), [*((way, ssl.SSLContext) for way in WAYS), ("wrap", truststore.SSLContext)]
)
def test_each_certificate_has_its_own_entries(site, responses, way, kind):
    names, before = ["ann", "bob", "nobody"], len(site.asked)
    assert [WAYS[way](site, responses, context_of(site, name, kind)) for name in names * 2] == names * 2
    assert site.asked[before:] == names


def test_a_transport_that_hides_its_certificate_shares_with_no_other(site, responses):
    names, before = ["ann", "bob"], len(site.asked)
    clients = [responses.http_client(Client(transport=Opaque(context_of(site, name)))) for name in names]
    assert [posted(site, client) for client in clients * 2] == names * 2
    assert site.asked[before:] == names


def test_a_certificate_that_is_loaded_later_counts(site, responses):
    client = responses.http_client(Client(verify=(context := context_of(site, "nobody"))))
    assert posted(site, client) == "nobody" and responses.erase(older_than=0) == 1
    context.load_cert_chain(site.folder / "ann", site.folder / "ann.key")
    assert posted(site, client) == posted(site, client) == "ann"
    assert WAYS["wrap"](site, responses, context_of(site, "nobody")) == "nobody"
    context.load_cert_chain(site.folder / "bob", site.folder / "bob.key")
    assert posted(site, client) == "bob"
