"""`yoloe-cache serve`: labelling a folder in the browser, and detection over HTTP."""
