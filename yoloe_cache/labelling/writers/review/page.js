// The class list, the gallery, and what connects them. Names enter the page only as text.

const MAX_CARD_LABELS = 12; // More would hide the thumbnail.
const FOLLOW_DELAY_MS = 200;
const SHARPEN_DELAY_MS = 250; // Crops that only pass by in a scroll load no large picture.

const byId = id => document.getElementById(id);
const summary = JSON.parse(byId("summary").textContent);
const frames = JSON.parse(byId("frames").textContent);
const labels = new Map(summary.classes.map(one => [one.id, { ...one, objects: [], total: count(one, -1) }]));
for (const frame of frames) {
  frame.objects = frame.objects.map(([id, score, x, y, right, bottom]) => {
    const object = { frame, label: labels.get(id), score, x, y, width: right - x, height: bottom - y };
    object.label.objects.push(object);
    return object;
  });
}
const corrected = frames.filter(frame => frame.isCorrected);
const commonestFirst = [...labels.values()].sort((a, b) => b.total - a.total);

const thresholds = new Thresholds(summary);
const classList = new Grid(byId("classes")), gallery = new Grid(byId("gallery")), viewer = new Viewer();
// The mode is "all", "empty" or "corrected", or with a label "crops" or "images".
// `cut` is the number of kept crops.
const view = { mode: "all", label: null, items: [], cut: 0, following: null };

const classRows = {
  width: Infinity,
  height: 50,
  create(label) {
    const name = html("button", { className: "name", textContent: label.name, title: label.name });
    const kept = html("span", { className: "count" }), value = html("output");
    const slider = html("input", { type: "range", min: 0, max: 100, ariaLabel: label.name });
    const element = html("div", { className: "threshold class" }, name, kept, slider, value);
    element.style.setProperty("--id", label.id);
    name.onclick = () => choose(view.mode === "images" ? "images" : "crops", label);
    slider.oninput = () => {
      thresholds.setOwn(label.name, slider.valueAsNumber / 100);
      refresh();
      if (view.label === label) followCut();
    };
    function update() {
      name.ariaPressed = view.label === label;
      kept.textContent = share(count(label, label.threshold), label.total);
      element.classList.toggle("own", thresholds.own.has(label.name));
      showThreshold(slider, value, label.threshold);
    }
    return { element, update };
  },
};

const cards = {
  width: 290,
  height: 245,
  create(frame) {
    const { element, picture, caption } = galleryCell(frame, frame);
    picture.look(wholeView(frame), cards);
    caption.textContent = frameTitle(frame);
    function update() {
      const objects = frame.objects.filter(isShown);
      picture.draw(objects, { hasLabels: objects.length <= MAX_CARD_LABELS });
    }
    return { element, update };
  },
};

const crops = {
  width: 132,
  height: 152,
  create(object) {
    const { element, picture, caption } = galleryCell(object, object.frame);
    setTimeout(() => element.isConnected && picture.sharpen(), SHARPEN_DELAY_MS);
    picture.look(viewAround(object, 1.4), crops);
    function update(index) {
      const isFirstDropped = index === view.cut;
      element.classList.toggle("dropped", !isKept(object));
      element.classList.toggle("first-dropped", isFirstDropped);
      caption.textContent = (isFirstDropped ? "cut: " : "") + scoreText(object.score);
      picture.draw([object], { hasLabels: false });
    }
    return { element, update };
  },
};

function galleryCell(item, frame) {
  const picture = new Picture(frame), caption = html("span", { className: "caption" });
  const element = html("button", { className: "cell", title: frameTitle(frame) }, picture.element, caption);
  element.classList.toggle("corrected", frame.isCorrected);
  element.onclick = () => viewer.open(view.items, view.items.indexOf(item));
  return { element, picture, caption };
}

function isShown(object) {
  return (!view.label || object.label === view.label) && isKept(object);
}

function choose(mode, label = null) {
  label?.objects.sort((a, b) => b.score - a.score);
  Object.assign(view, { mode, label });
  byId("gallery").scrollTop = 0;
  refresh();
}

function goToCut() {
  if (view.mode === "crops") gallery.scrollTo(view.cut);
}

// Only once the slider rests: a screen of new crops at each step would make a drag stutter.
function followCut() {
  clearTimeout(view.following);
  view.following = setTimeout(goToCut, FOLLOW_DELAY_MS);
}

function refresh() {
  for (const label of commonestFirst) label.threshold = thresholds.of(label.name);
  const { mode, label } = view, empty = frames.filter(frame => !frame.objects.some(isKept));
  if (mode === "crops") {
    view.items = label.objects;
    view.cut = label.objects.findLastIndex(isKept) + 1;
    byId("shown").textContent =
      `${label.name}: ${share(view.cut, view.items.length)} crops are above ${label.threshold}`;
  } else {
    view.items = { all: frames, empty, corrected }[mode] ?? frames.filter(frame => frame.objects.some(isShown));
    byId("shown").textContent = `${share(view.items.length, frames.length)} images`;
  }
  gallery.show(view.items, mode === "crops" ? crops : cards);

  const sought = byId("search").value.trim().toLowerCase();
  classList.show(commonestFirst.filter(({ name }) => name.toLowerCase().includes(sought)), classRows);
  showThreshold(byId("conf"), byId("conf-value"), thresholds.conf);
  byId("flags").value = thresholds.flags;
  byId("empty-count").textContent = empty.length.toLocaleString("en");
  byId("class-views").hidden = !label;
  byId("go-to-cut").hidden = mode !== "crops";
  for (const other of ["all", "empty", "corrected", "crops", "images"]) {
    byId(`show-${other}`).ariaPressed = mode === other;
  }
}

function showThreshold(slider, output, threshold) {
  // Rounded down, so that from the run's 0.125 the next step is 0.13. The margin is for 0.29 * 100 < 29.
  slider.value = Math.floor(threshold * 100 + 1e-9);
  slider.ariaValueText = output.value = threshold;
}

function count({ tally }, threshold) {
  return tally.reduce((sum, [score, times]) => sum + (exceeds(score, threshold) ? times : 0), 0);
}

function share(part, whole) {
  return `${part.toLocaleString("en")} of ${whole.toLocaleString("en")}`;
}

function html(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

byId("conf").oninput = ({ target }) => {
  thresholds.setConf(target.valueAsNumber / 100);
  refresh();
  if (view.label && !thresholds.own.has(view.label.name)) followCut();
};
byId("reset").onclick = () => {
  thresholds.reset();
  refresh();
};
byId("copy").onclick = () => {
  byId("flags").select();
  document.execCommand("copy"); // Unlike navigator.clipboard, it also works from a plain HTTP server.
};
byId("search").oninput = refresh;
byId("go-to-cut").onclick = goToCut;
for (const mode of ["all", "empty", "corrected"]) byId(`show-${mode}`).onclick = () => choose(mode);
for (const mode of ["crops", "images"]) byId(`show-${mode}`).onclick = () => choose(mode, view.label);

byId("model").textContent = `Model-labelled${summary.model ? `, by ${summary.model}` : ""}`
  + (corrected.length ? ", with a person's corrections" : "");
byId("show-corrected").hidden = !corrected.length;
byId("corrected-count").textContent = corrected.length.toLocaleString("en");
byId("video-note").hidden = !summary.hasVideo;
byId("truncated-note").hidden = !summary.truncated;
byId("truncated-note").textContent =
  `Images that reached --max-det: ${summary.truncated}. With these flags they may gain objects that aren't shown.`;
refresh();
