"""All that makes a `Vocabulary`: names, labels, example boxes, class files and NPZ files."""
