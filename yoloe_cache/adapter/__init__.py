"""`CachedYOLOE`: Ultralytics' interface over our vocabularies, scoring and caches."""
