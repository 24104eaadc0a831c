"""Asking a response cache pairs of questions."""

import uuid


def asking(content):
    return {"model": "m", "messages": [{"role": "user", "content": content}]}


def pairs_in(file, same):
    """From a file of question_a, question_b and same, between tabs and under a header."""
    rows = [line.split("\t") for line in file.read_text("utf-8").splitlines()[1:]]
    return [(one, other) for one, other, label, *_ in rows if label == str(int(same))]


def served(responses, pairs):
    """The pairs whose second question gets the first one's answer."""

    def is_served(stored, asked):
        salt = uuid.uuid4().hex
        responses.put(asking(stored), "answer", salt=salt)
        return responses.get(asking(asked), salt=salt) is not None

    return [pair for pair in pairs if is_served(*pair)]
