// Keys and buttons that make decisions, and undoing them.

const MAX_UNDO_STEPS = 200;
const DECISION_KEY = /^([arlc1-9]|Backspace)$/;

// Each step is a frame's `id` and its former `snapshot`, or the `thresholds` before a reset.
let undoSteps = storage.get("undo") ?? [];

function addUndoStep(step) {
  undoSteps = [...undoSteps, step].slice(-MAX_UNDO_STEPS);
  storage.set("undo", undoSteps);
}

function undo() {
  const step = undoSteps.pop();
  if (!step) return;
  storage.set("undo", undoSteps);
  const frame = step.id && decisions.frameOf(step.id);
  if (frame) decisions.restore(frame, step.snapshot);
  if (step.thresholds) thresholds.choices = step.thresholds;
  storage.set("thresholds", thresholds.choices);
  refresh();
  const item = frame && view.items.find(one => one === frame || (one.frame === frame && idOf(one) === step.item));
  if (item) viewer.isOpen ? viewer.goTo(item) : gallery.focus(view.items.indexOf(item));
}

function change(item, action) {
  const frame = item.frame ?? item, snapshot = decisions.snapshot(frame);
  action();
  if (JSON.stringify(snapshot) !== JSON.stringify(decisions.snapshot(frame))) {
    addUndoStep({ id: frame.id, item: idOf(item), snapshot });
  }
  refresh();
}

// `item` is an object or a frame. `then` is called once the decision has been made.
function decide(key, item, then = () => {}) {
  if (summary.isEvaluation) return;
  if (key === "c") return toggleConfirmed(item, then);
  if (!item.frame) return;
  function judge(label) {
    change(item, () => decisions.judge(item, label));
    if (label !== undefined) then();
  }
  if (key === "l") pickLabel([...labels.values()], judge);
  else if (key === "a") judge(item.label);
  else if (key === "r") judge(null);
  else if (key === "Backspace") judge(undefined);
  else if (numberedLabels[key - 1]) judge(numberedLabels[key - 1]);
}

// Only what the person sees can be confirmed. If that is a part, the whole is shown first.
function toggleConfirmed(item, then) {
  const frame = item.frame ?? item;
  if (frame.isConfirmed) {
    if (!frame.isCorrected) change(frame, () => decisions.setConfirmed(frame, false));
  } else if (viewer.isOpen ? viewer.showsWhatIsKept : !item.frame && frame.objects.filter(isKept).every(isInView)) {
    change(frame, () => decisions.setConfirmed(frame, true));
    then();
  } else {
    if (!viewer.isOpen) openViewer(item);
    viewer.showWhatIsKept();
    byId("viewer-hint").hidden = false;
  }
}

// After a decision by key, the next item comes by itself.
function pressInViewer(key, isByKey) {
  const item = key === "c" ? viewer.frame : viewer.chosen;
  if (key in viewer.actions) viewer.actions[key]();
  else if (key === "u") undo();
  else if (item) decide(key, item, () => isByKey && item === viewer.item && viewer.step(1));
}

function pressInGallery(key) {
  const item = gallery.current, index = view.items.indexOf(item);
  if (!item) return;
  if (key === "Enter" || key === " ") return openViewer(item);
  decide(key, item, () => gallery.focus(view.items[index] === item ? index + 1 : index));
}

addEventListener("keydown", event => {
  const key = commandOf(event), { target } = event;
  if (!key || byId("picker").open) return;
  const isDecision = DECISION_KEY.test(key), isInGallery = byId("gallery").contains(target);
  if (event.repeat && isDecision) return;
  if (viewer.isOpen) {
    if (!isDecision && key !== "u" && !(key in viewer.actions)) return;
    pressInViewer(key, true);
  } else if (key === "u") {
    undo();
  } else if (isInGallery && (isDecision || key === "Enter" || key === " ")) {
    // A cell that has been scrolled away is first brought back.
    target.closest(".cell") ? pressInGallery(key) : gallery.navigate("ArrowRight");
  } else if (target.matches("input") || (byId("classes").contains(target) && !key.startsWith("Arrow"))) {
    return;
  } else if (!gallery.navigate(key)) {
    return;
  }
  event.preventDefault();
});

byId("viewer").onclick = event => {
  const { key } = event.target.dataset;
  if (["Escape", "c", "l"].includes(key)) ignoreSecondClick(event);
  if (key) pressInViewer(key, false);
};
byId("undo").onclick = undo;
byId("save").onclick = () => {
  decisions.save();
  refresh();
};
byId("viewer-judging").append(...numberedLabels.map(({ name }, index) =>
  Object.assign(cellButton(index + 1, `${index + 1} ${name}`, `Relabel as ${name}`), { className: "name" })));

addEventListener("beforeunload", event => {
  if (storage.hasFailed && decisions.unsavedCount) event.preventDefault();
});
