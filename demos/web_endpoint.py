"""A web endpoint where each request brings its classes. One detector serves all threads, with no lock.

Run with --serve, then:  curl --data-binary @assets/shapes.jpg "localhost:PORT/?class=red+circle"
"""

import json
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

import httpx2

from yoloe_cache import Detector, bundled

MAX_UPLOAD_BYTES = 20_000_000

detector = Detector("shapes", cache_images=True)  # The bundled toy model.


class Detect(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        try:
            size = int(self.headers.get("Content-Length", 0))
            if not 0 < size <= MAX_UPLOAD_BYTES:
                raise ValueError(f"Send an image of up to {MAX_UPLOAD_BYTES:,} bytes.")
            image = self.rfile.read(size)
            classes = parse_qs(urlsplit(self.path).query).get("class", [])
            found = detector.detect(image, classes)
            pairs = zip(found.names, found.boxes.round().tolist(), strict=True)
            status, answer = 200, [{"name": name, "box": box} for name, box in pairs]
        except ValueError as error:
            status, answer = 400, [{"error": str(error)}]
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())


with ThreadingHTTPServer(("127.0.0.1", 0), Detect) as server:
    address = f"http://127.0.0.1:{server.server_port}/"
    if "--serve" in sys.argv:
        print("Listening on", address, flush=True)
        server.serve_forever()
    threading.Thread(target=server.serve_forever).start()
    for classes in (["red circle"], ["blue square", "green triangle"]):
        reply = httpx2.post(
            address,
            content=bundled.PICTURE.read_bytes(),
            params={"class": classes},
            timeout=60,
            trust_env=False,
        )
        print(classes, reply.json())
    server.shutdown()
