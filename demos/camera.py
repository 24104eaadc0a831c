"""Detect, track and draw on a camera's frames, without torch. It needs `pip install supervision trackers`.

python demos/camera.py 0                    # A webcam's number, a video or an rtsp:// address. Q quits.
python demos/camera.py                      # The bundled picture slides past, and no window opens.
"""

import sys
from collections.abc import Iterator
from typing import Any

import cv2
import numpy as np
import supervision as sv
from trackers import ByteTrackTracker

from yoloe_cache import Detector, bundled


def camera_frames(source: str) -> Iterator[Any]:
    camera = cv2.VideoCapture(int(source) if source.isdigit() else source)
    if not camera.isOpened():
        sys.exit("Can't open that camera or video.")
    try:
        while (frame := camera.read()[1]) is not None:
            yield frame
    finally:
        camera.release()


def sliding_picture() -> Iterator[Any]:
    picture: Any = cv2.imread(str(bundled.PICTURE))
    return (np.roll(picture, 3 * step, axis=1) for step in range(5))


source = sys.argv[1] if len(sys.argv) > 1 else None
detector = Detector("shapes")  # The bundled toy model.
classes = detector.vocabulary(["red circle", "blue square"])
# A track starts only from a score above both of these, and their defaults are high for open classes.
tracker = ByteTrackTracker(track_activation_threshold=0.3, high_conf_det_threshold=0.3)
boxes, labels = sv.BoxAnnotator(), sv.LabelAnnotator()

for frame in camera_frames(source) if source else sliding_picture():
    tracked = tracker.update(detector.detect(frame, classes, conf=0.1).to_supervision())
    tracked = tracked[tracked.tracker_id >= 0]  # An object has -1 until its track is confirmed.
    texts = [f"{data['class_name']} #{track}" for *_, track, data in tracked]
    drawn = labels.annotate(boxes.annotate(frame, tracked), tracked, texts)
    if not source:
        print(sorted(texts))
        continue
    cv2.imshow("camera", drawn)
    if cv2.waitKey(1) == ord("q"):
        break
