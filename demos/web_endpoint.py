"""A web endpoint where each request brings its classes. One model serves all threads, with no lock.

Run with --serve, then:  curl --data-binary @assets/shapes.jpg "localhost:PORT/?class=red+circle"
"""

import json
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from io import BytesIO
from urllib.parse import parse_qs, urlsplit

import requests
from PIL import Image

from yoloe_cache import CachedYOLOE, bundled

MAX_UPLOAD_BYTES = 20_000_000

model = CachedYOLOE("shapes", cache="memory://", cache_images=True)  # The bundled toy model.


class Detect(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        try:
            size = int(self.headers.get("Content-Length", 0))
            if not 0 < size <= MAX_UPLOAD_BYTES:
                raise ValueError(f"Send an image of up to {MAX_UPLOAD_BYTES:,} bytes.")
            image = Image.open(BytesIO(self.rfile.read(size)))
            classes = parse_qs(urlsplit(self.path).query).get("class", [])
            (result,) = model.predict(image, prompts=classes, verbose=False)
            status, answer = (
                200,
                [{key: found[key] for key in ("name", "box")} for found in result.summary(decimals=0)],
            )
        except (ValueError, OSError) as error:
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
        print(classes, requests.post(address, bundled.PICTURE.read_bytes(), params={"class": classes}).json())
    server.shutdown()
