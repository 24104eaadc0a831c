"""Running a detector over folders and videos, and writing what it finds."""
