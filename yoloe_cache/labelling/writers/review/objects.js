// What the page shows, whether it was written to a file (written.js) or comes from the server (served.js).
//
// A frame has an `id`, a `name`, a `width` and `height`, the addresses `thumbnail` and `large`, and `objects`.
// An object has its `frame`, a `label` for its class, a `box` (left, top, right, bottom), a `score` and a `state`:
//   "suggested" by the model, or "dropped" by its threshold; "accepted" or "rejected" by a person;
//   "right", "wrong" or "missed" in an evaluation.

function isDrawn({ state }) {
  return state !== "dropped" && state !== "rejected";
}

function isMistake({ state }) {
  return state === "wrong" || state === "missed";
}

// Such as "0.912", "wrong 0.912" or "accepted".
function verdictText({ state, score }, digits = 3) {
  if (state === "accepted" || state === "rejected" || !score) return state;
  const number = score.toFixed(score < 0.1 ? 3 : digits);
  return isMistake({ state }) ? `${state} ${number}` : number;
}

// Such as "2 yours · 7 suggested". Counts of 0 are left out.
function countsText(counts) {
  return Object.entries(counts).filter(([, count]) => count).map(([word, count]) => counted(count, word)).join(" · ");
}

function countOf(objects, state) {
  return objects.reduce((sum, object) => sum + (object.state === state), 0);
}

function frameTitle({ name, seconds }) {
  if (seconds == null) return name;
  return `${name} at ${Math.floor(seconds / 60)}:${String(Math.floor(seconds % 60)).padStart(2, "0")}`;
}

function area([left, top, right, bottom]) {
  return (right - left) * (bottom - top);
}

function intersects(a, b, margin = 0) {
  return Math.min(a[2], b[2]) - Math.max(a[0], b[0]) > margin && Math.min(a[3], b[3]) - Math.max(a[1], b[1]) > margin;
}

function contains([left, top, right, bottom], { x, y }) {
  return left <= x && x <= right && top <= y && y <= bottom;
}

// Among a frame's objects of now, the one that `object` has become. The server may have rounded its box.
function successorOf(object) {
  const same = object.frame.objects.filter(({ box }) => box.every((side, n) => Math.abs(side - object.box[n]) < 0.5));
  const kept = same.find(({ state }) => state === "accepted");
  return kept ?? same.find(({ label }) => label === object.label);
}
