"""Finding and reading pictures and videos."""
