// The views of the gallery, and what connects them with the thresholds and the decisions.

const FOLLOW_DELAY_MS = 200;
const COPIED_SIGN_MS = 1500;

// A mode lists either `frames` or `objects`. Objects are listed once, so that none moves when it is judged.
const MODES = {
  all: { frames: () => frames },
  empty: { frames: () => frames.filter(isEmpty) },
  corrected: { frames: () => frames.filter(frame => frame.isConfirmed) },
  mistakes: { frames: () => frames.filter(hasMistakes) },
  images: { frames: () => frames.filter(frame => frame.objects.some(isInView)), takesLabel: true },
  crops: { objects: byScore, takesLabel: true },
  suggested: { objects: suggest, takesLabel: true },
  wrong: { objects: byScore, only: isWrong, takesLabel: true },
  missed: { objects: byScore, only: isMissed, takesLabel: true },
};

const labels = new Map(summary.classes.map(label =>
  [label.id, { ...label, total: count(label, -1), steps: stepsFor([label]) }]));
const confSteps = stepsFor(summary.classes);
const numberedLabels = [...labels.values()].slice(0, 9);
const commonestFirst = [...labels.values()].sort((a, b) => b.total - a.total);
const frames = readFrames(JSON.parse(byId("frames").textContent), labels);

const storage = new PageStorage(), thresholds = new Thresholds(summary);
const decisions = new Decisions(summary.isEvaluation ? [] : frames, labels, storage);
const classList = new Grid(byId("classes")), gallery = new Grid(byId("gallery"));
const viewer = new Viewer(() => viewer.isOpen || gallery.focus(view.items.indexOf(viewer.item)));
// `cut` is the index of the first crop under its threshold.
const view = { mode: "all", label: null, objects: [], items: [], cut: -1, following: null };

function byScore(objects) {
  return objects.sort((a, b) => b.score - a.score);
}

function isEmpty(frame) {
  return !frame.objects.some(isKept);
}

function hasMistakes(frame) {
  return frame.objects.some(one => isWrong(one) || isMissed(one));
}

function isOfClass(object) {
  return !view.label || object.label === view.label || object.found === view.label;
}

function isInView(object) {
  return (!view.label || object.label === view.label) && isDrawn(object);
}

function choose(mode, label = null) {
  Object.assign(view, { mode, label });
  updateLabels();
  view.objects = MODES[mode].objects?.(frames.flatMap(frame => frame.objects.filter(isOfClass)));
  byId("gallery").scrollTop = 0;
  refresh();
  if (label) document.querySelector("main").scrollIntoView(); // On a phone it lies under the class list.
}

function openViewer(item) {
  viewer.open(view.items, view.items.indexOf(item));
}

// A value of null hands the class back to the default. A label of null stands for the default itself.
function setThreshold(label, value) {
  label ? thresholds.setOwn(label.name, value) : thresholds.setConf(value);
  storage.set("thresholds", thresholds.choices);
  refresh();
  if (!view.label || (label ? label !== view.label : thresholds.hasOwn(view.label.name))) return;
  // Only once the slider rests: a screen of new crops at each step would make a drag stutter.
  clearTimeout(view.following);
  view.following = setTimeout(goToCut, FOLLOW_DELAY_MS);
}

function goToCut() {
  if (view.mode === "crops") gallery.scrollTo(view.cut);
}

// The run's tallies know nothing of this page's decisions, so `gained` and `added` correct them.
function updateLabels() {
  for (const label of commonestFirst) Object.assign(label, { threshold: thresholds.of(label.name), gained: 0, added: 0 });
  for (const frame of decisions.entries.keys()) {
    for (const object of frame.objects) {
      object.found.gained -= passes(object);
      object.label.gained += isKept(object);
      object.found.added -= object.score > 0;
      object.label.added += object.score > 0 || isKept(object);
    }
  }
}

function count({ tally }, threshold) {
  return tally.reduce((sum, [score, times]) => sum + (exceeds(score, threshold) ? times : 0), 0);
}

function refresh() {
  updateLabels();
  const mode = MODES[view.mode];
  view.items = mode.frames?.() ?? (mode.only ? view.objects.filter(mode.only) : view.objects);
  view.cut = view.mode === "crops" ? view.items.findLastIndex(passes) + 1 : -1;
  byId("shown").textContent = describeView();
  showControls();
  showDecisions();
  gallery.show(view.items, mode.frames ? cards : crops);
  const sought = byId("search").value.trim().toLowerCase();
  classList.show(commonestFirst.filter(({ name }) => name.toLowerCase().includes(sought)), classRows);
  if (viewer.isOpen) viewer.draw();
}

function describeView() {
  const { mode, label, items, cut } = view, start = label ? `${label.name}: ` : "";
  if (MODES[mode].frames) return `${share(items.length, frames.length)} images`;
  if (mode === "crops") return `${start}${share(cut, items.length)} crops are above ${label.threshold}`;
  if (mode !== "suggested") return `${start}${items.length.toLocaleString("en")} ${mode}`;
  const judged = items.filter(stateOf).length, next = judged === items.length ? ". Click Teach most for more." : "";
  return items.length ? `${start}${share(judged, items.length)} judged${next}` : `${start}nothing is left to judge`;
}

function showControls() {
  const { mode, label } = view, confirmed = MODES.corrected.frames().length;
  showThreshold(byId("conf"), byId("conf-value"), thresholds.conf, confSteps);
  if (label) showThreshold(byId("near-slider"), byId("near-value"), label.threshold, label.steps);
  byId("flags").value = thresholds.flags;
  byId("empty-count").textContent = MODES.empty.frames().length.toLocaleString("en");
  byId("corrected-count").textContent = confirmed.toLocaleString("en");
  byId("show-corrected").hidden = !confirmed && mode !== "corrected";
  if (summary.isEvaluation) byId("mistakes-count").textContent = MODES.mistakes.frames().length.toLocaleString("en");
  byId("class-views").hidden = byId("near-threshold").hidden = !label;
  byId("go-to-cut").hidden = mode !== "crops";
  for (const other in MODES) byId(`show-${other}`).ariaPressed = mode === other;
}

function showDecisions() {
  const unsaved = decisions.unsavedCount, hasAny = decisions.entries.size > 0;
  byId("save").disabled = !hasAny;
  byId("save").classList.toggle("unsaved", unsaved > 0);
  byId("undo").disabled = !undoSteps.length;
  byId("saving").textContent = unsaved ? `Unsaved decisions on ${unsaved} ${unsaved > 1 ? "images" : "image"}`
    : hasAny ? "Downloaded corrections.json. Put it in this page's folder." : "";
  byId("storage-note").hidden = !storage.hasFailed;
  document.title = unsaved ? "● Detections" : "Detections";
}

byId("conf").oninput = ({ target }) => setThreshold(null, target.valueAsNumber / confSteps);
byId("near-slider").oninput = ({ target }) => setThreshold(view.label, target.valueAsNumber / view.label.steps);
byId("reset").onclick = event => {
  ignoreSecondClick(event);
  addUndoStep({ thresholds: thresholds.choices });
  thresholds.reset();
  storage.set("thresholds", thresholds.choices);
  refresh();
};
byId("copy").onclick = ({ target }) => {
  byId("flags").select();
  // Unlike navigator.clipboard, it also works from a plain HTTP server.
  target.textContent = document.execCommand("copy") ? "Copied" : "Press Ctrl+C";
  setTimeout(() => target.textContent = "Copy flags", COPIED_SIGN_MS);
};
byId("search").oninput = refresh;
byId("go-to-cut").onclick = goToCut;
byId("to-classes").onclick = () => scrollTo(0, 0);
for (const [mode, { takesLabel }] of Object.entries(MODES)) {
  byId(`show-${mode}`).onclick = () => choose(mode, takesLabel ? view.label : null);
}

thresholds.choices = storage.get("thresholds") ?? thresholds.choices;
storage.onChangeInAnotherTab(name => {
  if (name === "thresholds") thresholds.choices = storage.get(name);
  if (name === "undo") undoSteps = storage.get(name);
  decisions.read(name);
  refresh();
});
// A page that Back takes from the browser's cache has missed what other tabs did.
addEventListener("pageshow", ({ persisted }) => persisted && !storage.hasFailed && location.reload());

const hasCorrections = frames.some(frame => frame.isCorrected || frame.objects.some(one => one.score === CORRECTED_SCORE));
byId("model").textContent = `Model-labelled${summary.model ? `, by ${summary.model}` : ""}`
  + (hasCorrections ? ", with a person's corrections" : "");
document.body.classList.toggle("evaluation", summary.isEvaluation);
byId("show-suggested").hidden = summary.isEvaluation;
for (const mode of ["mistakes", "wrong", "missed"]) byId(`show-${mode}`).hidden = !summary.isEvaluation;
byId("search").placeholder = labels.size > 1 ? `Find among ${labels.size.toLocaleString("en")} classes` : "Find a class";
byId("video-note").hidden = !summary.hasVideo || summary.isEvaluation;
byId("truncated-note").hidden = !summary.truncated;
byId("truncated-note").textContent =
  `Images that reached --max-det: ${summary.truncated}. With these flags they may gain objects that aren't shown.`;
