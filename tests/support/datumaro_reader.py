"""Prints a data set's boxes as Datumaro reads them. It runs in an environment of its own.

Datumaro needs an older Pillow and another build of OpenCV than the project's environment has.
"""

import json
import sys

import datumaro


def read(path, kind):
    dataset = datumaro.Dataset.import_from(path, kind)
    labels = dataset.categories()[datumaro.AnnotationType.label]
    return [
        {
            "subset": item.subset,
            "shape": item.media.data.shape[:2],
            "objects": [
                [labels[one.label].name, list(map(float, one.points))]
                for one in item.annotations
                if one.type == datumaro.AnnotationType.bbox
            ],
        }
        for item in dataset
    ]


if __name__ == "__main__":
    print(json.dumps([read(*request) for request in json.loads(sys.argv[1])]))
