// A frame with its boxes, as SVG in the frame's own pixels. Cards, crops and the viewer differ in their view.

const LABEL_HEIGHT = 17, MAX_LABELS = 100, MAX_SUGGESTION_LABELS = 12, HANDLE_PIXELS = 9;
const SMALL_BOX_AREA = 30 ** 2; // On the screen. A label would hide most of such a box.
const MIN_CROP_PIXELS = 64; // Fewer are a blur, with nothing around the object to know it by.

const ruler = Object.assign(new OffscreenCanvas(1, 1).getContext("2d"), { font: "12px system-ui, sans-serif" });

class Picture {
  element = svg("svg", { class: "picture" });
  #boxes = svg("g");
  #labels = svg("g"); // Above all boxes, so that no line crosses a text.
  #frame;
  #visible;

  constructor(frame) {
    this.#frame = frame;
    this.element.append(this.#boxes, this.#labels);
    this.#addLayer(frame.thumbnail);
  }

  // The large picture covers the thumbnail once it has loaded, so the page also works without it.
  sharpen() {
    this.#addLayer(this.#frame.large);
  }

  #addLayer(href) {
    const image = svg("image", { href, decoding: "async" });
    image.addEventListener("error", () => folder.onMissingPicture(image));
    this.#boxes.before(image);
    this.#sizeLayers();
  }

  #sizeLayers() {
    const { width, height } = wholeView(this.#frame);
    for (const image of this.element.querySelectorAll("image")) {
      image.setAttribute("width", width);
      image.setAttribute("height", height);
      image.setAttribute("preserveAspectRatio", this.#frame.width ? "none" : "xMidYMid");
    }
  }

  // `screen` is the element's size, about. It keeps the labels' size the same at any zoom. Call `draw` next.
  look({ x, y, width, height }, screen) {
    this.pixel = Math.max(width / screen.width, height / screen.height);
    this.element.setAttribute("viewBox", `${x} ${y} ${width} ${height}`);
    this.element.style.setProperty("--pixel", this.pixel);
    this.#sizeLayers();
    // The part of the frame that is on screen. It exceeds the view if that has another shape than the element.
    const across = (screen.width * this.pixel - width) / 2, down = (screen.height * this.pixel - height) / 2;
    this.#visible = [
      Math.max(x - across, 0), Math.max(y - down, 0),
      Math.min(x + width + across, this.#frame.width), Math.min(y + height + down, this.#frame.height),
    ];
  }

  draw(objects, { hasLabels, chosen, handles = [] }) {
    const urgency = object => object === chosen ? 2 : Number(isMistake(object) || object.state === "accepted");
    const urgentFirst = objects.toSorted((a, b) => urgency(b) - urgency(a)), side = HANDLE_PIXELS * this.pixel;
    // In a crowd of suggestions, the weak ones are fainter, and none has a label unless it is chosen.
    const suggested = objects.filter(({ state, box }) => state === "suggested" && intersects(box, this.#visible));
    const crowd = new Set(suggested.length > MAX_SUGGESTION_LABELS ? suggested : []), best = new Map();
    for (const { label, score } of crowd) best.set(label, Math.max(score, best.get(label) ?? 0));
    crowd.delete(chosen);
    this.#boxes.replaceChildren(...urgentFirst.toReversed().map(object => {
      const box = groupFor(object, object === chosen ? "box chosen" : "box");
      if (crowd.has(object)) box.style.setProperty("--strength", object.score / best.get(object.label));
      box.append(rectangle(object.box, "halo"), rectangle(object.box, "outline"));
      for (const { x, y } of object === chosen ? handles : []) {
        box.append(rectangle([x - side / 2, y - side / 2, x + side / 2, y + side / 2], "handle"));
      }
      return box;
    }));
    const labelled = urgentFirst.filter(object => object === chosen || (isDrawn(object) && !crowd.has(object)));
    this.#drawLabels(hasLabels ? labelled : [], chosen);
  }

  // A label takes the first place at its box that hides no label and no small box. In a crowd it waits for a zoom.
  #drawLabels(objects, chosen) {
    const { pixel } = this, [left, top, right, bottom] = this.#visible, height = LABEL_HEIGHT * pixel;
    const inView = objects.filter(({ box }) => intersects(box, this.#visible));
    const taken = inView.map(({ box }) => box).filter(box => area(box) < SMALL_BOX_AREA * pixel ** 2);
    this.#labels.replaceChildren();
    for (const object of inView.slice(0, MAX_LABELS)) {
      const { box, label: { name }, state } = object;
      const text = state === "accepted" ? name : `${name} ${verdictText(object, 2)}`;
      const width = (ruler.measureText(text).width + 8) * pixel;
      const places = [box[1] - height, box[1], box[3]].flatMap(row => [box[0], box[2] - width].map(column => {
        const x = clamp(column, left, right - width), y = clamp(row, top, bottom - height);
        return [x, y, x + width, y + height];
      }));
      // The margin lets a label touch its own box despite rounding.
      const isFree = place => taken.every(other => !intersects(place, other, pixel / 100));
      const place = places.find(isFree) ?? (object === chosen ? places[0] : null);
      if (!place) continue;
      taken.push(place);
      const label = groupFor(object, "label");
      label.append(rectangle(place), svg("text", { x: place[0] + 4 * pixel, y: place[1], dy: "1.05em" }));
      label.lastChild.textContent = text;
      this.#labels.append(label);
    }
  }
}

function groupFor({ label, state }, kind) {
  return coloured(svg("g", { "class": kind, "data-state": state }), label);
}

function rectangle([x, y, right, bottom], kind = "") {
  return svg("rect", { x, y, width: right - x, height: bottom - y, class: kind });
}

// The server may not know a picture's size yet.
function wholeView({ width, height }) {
  return { x: 0, y: 0, width: width || 640, height: height || 480 };
}

// A square, moved into the picture as far as it fits.
function viewAround({ box: [left, top, right, bottom], frame }, factor) {
  const side = Math.max(Math.max(right - left, bottom - top) * factor, MIN_CROP_PIXELS);
  const start = (middle, room) => room < 0 ? room / 2 : clamp(middle - side / 2, 0, room);
  const x = start((left + right) / 2, frame.width - side), y = start((top + bottom) / 2, frame.height - side);
  return { x, y, width: side, height: side };
}
