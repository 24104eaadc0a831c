// The frames and their objects, and which objects count.
// An object's `found` is the class that the run gave it, and its `label` the one that it has now.

function readFrames(frames, labels) {
  for (const frame of frames) {
    frame.id = JSON.stringify([frame.digest, frame.number, frame.name]);
    frame.isConfirmed = frame.isCorrected;
    frame.objects = frame.objects.map(([id, score, left, top, right, bottom, mark]) =>
      newObject(frame, labels.get(id), score, [left, top, right, bottom], mark));
  }
  return frames;
}

// The mark is "accepted" or "rejected" by a person, or "right", "wrong" or "missed" in an evaluation.
function newObject(frame, label, score, box, mark = "") {
  const [x, y, right, bottom] = box, isConfirmed = frame.isCorrected && mark !== "rejected";
  return {
    frame, found: label, label, was: label.name, score, mark, isConfirmed,
    box, x, y, width: right - x, height: bottom - y,
  };
}

// It names a frame or an object across visits.
function idOf(item) {
  return item.frame ? `${item.frame.id} ${item.found.name} ${item.box}` : item.id;
}

function isKept(object) {
  if (object.mark === "accepted" || object.mark === "rejected") return object.mark === "accepted";
  return object.frame.isConfirmed ? object.isConfirmed : passes(object);
}

function passes({ score, found }) {
  return exceeds(score, found.threshold);
}

function isWrong(object) {
  return object.mark === "wrong" && passes(object);
}

// A missed object has a score of 0, and a right one is missed too once its threshold drops it.
function isMissed(object) {
  return (object.mark === "missed" || object.mark === "right") && !passes(object);
}

function isDrawn(object) {
  return isKept(object) || isMissed(object);
}

function stateOf(object) {
  if (isMissed(object)) return "missed";
  if (object.mark === "wrong") return passes(object) ? "wrong" : "";
  if (object.mark) return object.mark === "right" ? "" : object.mark;
  if (!object.frame.isConfirmed) return "";
  return !object.isConfirmed ? "left-out" : object.frame.isCorrected ? "corrected" : "confirmed";
}

// Such as "0.912", "wrong 0.912" or "accepted".
function verdictText(object) {
  const hasScore = object.score > 0 && object.score < CORRECTED_SCORE;
  const score = hasScore ? (object.score / 1000).toFixed(3) : "";
  return `${stateOf(object).replace("-", " ")} ${score}`.trim() || "undecided";
}

function overlap(a, b) {
  const width = Math.min(a[2], b[2]) - Math.max(a[0], b[0]), height = Math.min(a[3], b[3]) - Math.max(a[1], b[1]);
  const area = ([left, top, right, bottom]) => (right - left) * (bottom - top);
  if (width <= 0 || height <= 0) return Number(`${a}` === `${b}`);
  return width * height / (area(a) + area(b) - width * height);
}
