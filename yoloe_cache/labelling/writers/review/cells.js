// What the grids hold: the rows of the class list, and the gallery's cards and crops.

const MAX_CARD_LABELS = 5; // More would hide the thumbnail.
const SHARPEN_DELAY_MS = 250; // Crops that only pass by in a scroll load no large picture.
const CAPTION_PIXELS = 30, BUTTON_PIXELS = 38;

const isPhone = matchMedia("(max-width: 760px)");

const classRows = {
  width: () => Infinity,
  height: () => folder.classRowHeight,
  create(label) {
    const name = classChip(label, { title: label.name, onclick: () => folder.chooseClass(label) });
    const count = html("span", { className: "count note name" }), quality = html("span", { className: "quality note name" });
    const slider = html("input", { type: "range", min: 0, max: label.scale.last, ariaLabel: label.name }), value = html("output");
    const action = html("button", { className: "quiet", ...folder.classAction(label) });
    const heading = html("div", { className: "row" }, name, action);
    const element = html("div", { className: "threshold class" }, heading, count, slider, value, quality);
    slider.oninput = () => folder.setThreshold(label, label.scale.valueAt(slider.valueAsNumber));
    function update() {
      const about = folder.describeClass(label);
      coloured(element, label);
      coloured(name, label).ariaPressed = view.label === label;
      setText(count, about.count);
      setText(quality, about.quality ?? "");
      Object.assign(quality, { hidden: about.quality === undefined, title: about.qualityMethod ?? "" });
      action.hidden = about.hasAction === false;
      element.classList.toggle("empty", Boolean(about.isEmpty));
      element.classList.toggle("own", Boolean(about.hasOwnThreshold));
      showThreshold(slider, value, label.threshold, label.scale);
    }
    return { element, update };
  },
};

const cards = {
  width: () => isPhone.matches ? 170 : 250,
  height: width => Math.round((width - 12) * 3 / 4) + 12 + CAPTION_PIXELS,
  create(frame) {
    const { element, picture, describe } = galleryCell(frame, frame, "card");
    let drawn;
    function update(index, width) {
      const objects = frame.objects.filter(isInView), { text, state } = folder.describeFrame(frame, objects, true);
      describe(frameTitle(frame), text, state);
      // While the network goes through a folder, updates come ten times a second, and most change nothing here.
      const boxes = objects.map(({ label, box, score, state }) => [label.name, label.colour, box, score, state]);
      const wanted = JSON.stringify([width, frame.width, boxes]);
      if (wanted === drawn) return;
      drawn = wanted;
      picture.look(wholeView(frame), { width, height: width * 3 / 4 });
      picture.draw(objects, { hasLabels: objects.length <= MAX_CARD_LABELS && !isPhone.matches });
    }
    return { element, update };
  },
};

const crops = {
  width: () => folder.cropButtons ? 170 : 150,
  height: width => Math.round(width) + CAPTION_PIXELS + (folder.cropButtons ? BUTTON_PIXELS : 0),
  create(item) {
    const { element, picture, describe } = galleryCell(item, item.frame, "crop");
    if (folder.cropButtons) element.append(html("div", { className: "row" }, ...folder.cropButtons()));
    setTimeout(() => element.isConnected && picture.sharpen(), SHARPEN_DELAY_MS);
    function update(index, width) {
      const object = folder.current(item), isFirstDropped = index === view.cut;
      const name = object.label === view.label ? frameTitle(object.frame) : object.label.name;
      describe(isFirstDropped ? "The cut" : name, verdictText(object), object.state);
      element.classList.toggle("first-dropped", isFirstDropped);
      picture.look(viewAround(item, 1.4), { width, height: width });
      picture.draw([object], { hasLabels: false });
    }
    return { element, update };
  },
};

function galleryCell(item, frame, kind) {
  const picture = new Picture(frame);
  const name = html("span", { className: "name" }), verdict = html("span", { className: "verdict" });
  const caption = html("div", { className: "caption" }, name, verdict);
  const element = html("div", { className: `cell ${kind}`, tabIndex: 0, role: "group" }, picture.element, caption);
  element.onclick = event => {
    gallery.focus(view.items.indexOf(item), { scroll: false });
    if (event.target.closest("[data-key]")) return;
    ignoreSecondClick(event);
    openViewer(item);
  };
  function describe(nameText, verdictText, state = "") {
    setText(name, nameText);
    setText(verdict, verdictText);
    element.title = frame.error ?? frameTitle(frame);
    element.dataset.state = state;
  }
  return { element, picture, describe };
}

// A scale has `valueAt(position)` and `positionOf(value)`, for positions from 0 to `last`.
function showThreshold(slider, output, threshold, scale) {
  slider.value = scale.positionOf(threshold);
  slider.ariaValueText = output.value = Number(threshold.toPrecision(3));
}
