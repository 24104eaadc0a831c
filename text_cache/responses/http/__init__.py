"""The response cache over HTTP. `wrap`, `http_client` and the proxy all send through `sending.send`."""
