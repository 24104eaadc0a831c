// What the grids hold: the rows of the class list, and the gallery's cards and crops.

const MAX_CARD_LABELS = 12; // More would hide the thumbnail.
const SHARPEN_DELAY_MS = 250; // Crops that only pass by in a scroll load no large picture.

const classRows = {
  width: Infinity,
  height: 50,
  create(label) {
    const name = html("button", { className: "name", textContent: label.name, title: label.name });
    const kept = html("span", { className: "count" }), value = html("output");
    const slider = html("input", { type: "range", min: 0, max: 100, ariaLabel: label.name });
    const title = `Use the default threshold for ${label.name}`;
    const handBack = html("button", { className: "hand-back", textContent: "×", title, ariaLabel: title });
    const element = html("div", { className: "threshold class" }, name, kept, slider, value, handBack);
    element.style.setProperty("--class-colour", label.colour);
    name.onclick = () => choose(MODES[view.mode].takesLabel ? view.mode : "crops", label);
    slider.oninput = () => setThreshold(label, slider.valueAsNumber / label.steps);
    handBack.onclick = () => setThreshold(label, null);
    function update() {
      name.ariaPressed = view.label === label;
      const passing = count(label, label.threshold) + label.gained, total = label.total + label.added;
      // Beside an evaluation, "26 of 26" would read as a perfect score.
      kept.textContent = summary.isEvaluation ? `${passing.toLocaleString("en")} found` : share(passing, total);
      element.classList.toggle("empty", !total);
      element.classList.toggle("own", thresholds.hasOwn(label.name));
      showThreshold(slider, value, label.threshold, label.steps);
    }
    return { element, update };
  },
};

const cards = {
  width: 290,
  height: 245,
  create(frame) {
    const confirm = cellButton("c", "", "Confirm: these boxes are all that is in the picture (C)");
    const { element, picture, caption } = galleryCell(frame, frame, [confirm]);
    element.classList.add("card");
    picture.look(wholeView(frame), cards);
    function update() {
      const objects = frame.objects.filter(isInView);
      caption.textContent = frameTitle(frame);
      element.classList.toggle("corrected", frame.isConfirmed);
      showConfirmation(confirm, frame);
      picture.draw(objects, { hasLabels: objects.length <= MAX_CARD_LABELS });
    }
    return { element, update };
  },
};

const crops = {
  width: 132,
  height: summary.isEvaluation ? 168 : 184,
  create(object) {
    const buttons = [["a", "✓", "Accept"], ["r", "✗", "Reject"], ["l", "…", "Relabel"]]
      .map(([key, sign, name]) => Object.assign(cellButton(key, sign, `${name} (${key.toUpperCase()})`), { ariaLabel: name }));
    const { element, picture, caption } = galleryCell(object, object.frame, buttons);
    element.classList.add("crop");
    setTimeout(() => element.isConnected && picture.sharpen(), SHARPEN_DELAY_MS);
    picture.look(viewAround(object, 1.4), crops);
    function update(index) {
      const isFirstDropped = index === view.cut, name = object.label === view.label ? "" : `${object.label.name}: `;
      element.dataset.state = stateOf(object);
      element.classList.toggle("dropped", view.mode === "suggested" ? object.mark === "rejected" : !isDrawn(object));
      element.classList.toggle("first-dropped", isFirstDropped);
      const start = html("span", { className: "name", textContent: (isFirstDropped ? "cut: " : "") + name });
      caption.replaceChildren(start, verdictText(object));
      caption.title = caption.textContent;
      picture.draw([object], { hasLabels: false });
    }
    return { element, update };
  },
};

function galleryCell(item, frame, buttons) {
  const picture = new Picture(frame), caption = html("span", { className: "caption" });
  const properties = { className: "cell", title: frameTitle(frame), tabIndex: 0, role: "group" };
  const element = html("div", properties, picture.element, caption, html("div", { className: "judging" }, ...buttons));
  element.onclick = event => {
    const { key } = event.target.dataset;
    if (!key || !item.frame) ignoreSecondClick(event);
    gallery.focus(view.items.indexOf(item), { scroll: false });
    key ? decide(key, item) : openViewer(item);
  };
  return { element, picture, caption };
}

// Tab passes these by, because the cell itself takes their keys.
function cellButton(key, textContent, title) {
  const button = html("button", { textContent, title, tabIndex: -1 });
  button.dataset.key = key;
  return button;
}

function showConfirmation(button, frame) {
  button.textContent = frame.isConfirmed ? "Confirmed" : "Confirm";
  button.ariaPressed = frame.isConfirmed;
  button.disabled = frame.isCorrected && frame.isConfirmed; // It may stand for an edited label file.
}

function showThreshold(slider, output, threshold, steps) {
  // Rounded down, so that from the run's 0.125 the next step is 0.13. The margin is for 0.29 * 100 < 29.
  slider.value = Math.floor(threshold * steps + 1e-9);
  slider.ariaValueText = output.value = threshold;
}
