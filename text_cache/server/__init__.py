"""The ASGI application behind `text-cache serve`."""
