"""Seeded faults. Run `python -m tests.stress`; the tests run each in its quick form."""
