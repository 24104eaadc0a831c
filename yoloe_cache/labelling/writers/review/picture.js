// A frame with its boxes, as SVG in the frame's own pixels. Cards, crops and the viewer differ in their view.

const LABEL_HEIGHT = 16, MAX_LABELS = 100;
const SMALL_BOX_AREA = 30 ** 2; // On the screen. A label would hide most of such a box.
const MIN_CROP_PIXELS = 64; // Fewer are a blur, with nothing around the object to know it by.

const ruler = Object.assign(new OffscreenCanvas(1, 1).getContext("2d"), { font: "12px system-ui, sans-serif" });

class Picture {
  element = svg("svg");
  #boxes = svg("g");
  #labels = svg("g"); // Above all boxes, so that no line crosses a text.
  #frame;
  #visible;
  #labelled = [];
  #chosen;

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
    const { width, height } = this.#frame;
    const image = svg("image", { href, width, height, preserveAspectRatio: "none", decoding: "async" });
    image.addEventListener("error", () => {
      image.remove();
      document.getElementById("missing-note").hidden = false;
    });
    this.#boxes.before(image);
  }

  // `screen` is the element's size, about. It keeps the labels' size the same at any zoom.
  look({ x, y, width, height }, screen) {
    this.pixel = Math.max(width / screen.width, height / screen.height);
    this.element.setAttribute("viewBox", `${x} ${y} ${width} ${height}`);
    this.element.style.setProperty("--pixel", this.pixel);
    // The part of the frame that is on screen. It exceeds the view if that has another shape than the element.
    const across = (screen.width * this.pixel - width) / 2, down = (screen.height * this.pixel - height) / 2;
    this.#visible = [
      Math.max(x - across, 0), Math.max(y - down, 0),
      Math.min(x + width + across, this.#frame.width), Math.min(y + height + down, this.#frame.height),
    ];
    this.#drawLabels();
  }

  draw(objects, { hasLabels, chosen }) {
    const boxes = document.createDocumentFragment();
    for (const object of objects) {
      const { x, y, width, height } = object, box = coloured(svg("g", { class: "box" }), object);
      box.classList.toggle("dropped", !isKept(object));
      box.classList.toggle("chosen", object === chosen);
      if (object === chosen) box.append(svg("rect", { x, y, width, height, class: "halo" }));
      box.append(svg("rect", { x, y, width, height }));
      boxes.prepend(box); // The best end up on top.
    }
    if (chosen) boxes.append(this.#shadeAround(chosen), boxes.querySelector(".chosen"));
    this.#boxes.replaceChildren(boxes);
    this.#chosen = chosen;
    const urgency = object => object === chosen ? 2 : Number(isWrong(object) || isMissed(object));
    this.#labelled = hasLabels ? objects.toSorted((a, b) => urgency(b) - urgency(a)) : [];
    this.#drawLabels();
  }

  // A label takes the first place at its box that hides no label and no small box. In a crowd it waits for a zoom.
  #drawLabels() {
    const { pixel } = this, [left, top, right, bottom] = this.#visible, height = LABEL_HEIGHT * pixel;
    const inView = this.#labelled.filter(({ box }) => overlap(box, this.#visible));
    const taken = inView.filter(box => box.width * box.height < SMALL_BOX_AREA * pixel ** 2).map(({ box }) => box);
    this.#labels.replaceChildren();
    for (const object of inView.slice(0, MAX_LABELS)) {
      const text = boxText(object), width = (ruler.measureText(text).width + 6) * pixel, { box } = object;
      const places = [box[1] - height, box[1], box[3]].flatMap(row => [box[0], box[2] - width].map(column => {
        const x = clamp(column, left, right - width), y = clamp(row, top, bottom - height);
        return [x, y, x + width, y + height];
      }));
      // The margin lets a label touch its own box despite rounding.
      const isFree = place => taken.every(other => overlap(place, other) < 1e-6);
      const place = places.find(isFree) ?? (object === this.#chosen ? places[0] : null);
      if (!place) continue;
      taken.push(place);
      const [x, y] = place, label = coloured(svg("g", { class: "label" }), object);
      label.append(svg("rect", { x, y, width, height }), svg("text", { x: x + 3 * pixel, y, dy: "1em" }));
      label.lastChild.textContent = text;
      this.#labels.append(label);
    }
  }

  #shadeAround({ x, y, width, height }) {
    const whole = `M0 0h${this.#frame.width}v${this.#frame.height}H0z`;
    return svg("path", { class: "shade", d: `${whole}M${x} ${y}h${width}v${height}H${x}z` });
  }
}

function coloured(element, object) {
  element.style.setProperty("--class-colour", object.label.colour);
  element.style.setProperty("--class-ink", object.label.ink);
  element.dataset.state = stateOf(object);
  return element;
}

function clamp(value, least, most) {
  return Math.max(Math.min(value, most), least);
}

function boxText(object) {
  const { name } = object.label;
  return ["corrected", "confirmed"].includes(stateOf(object)) ? name : `${name} ${verdictText(object)}`;
}

function wholeView({ width, height }) {
  return { x: 0, y: 0, width, height };
}

// A square, moved into the picture as far as it fits.
function viewAround({ x, y, width, height, frame }, factor) {
  const side = Math.max(Math.max(width, height) * factor, MIN_CROP_PIXELS);
  const start = (middle, room) => room < 0 ? room / 2 : clamp(middle - side / 2, 0, room);
  return {
    x: start(x + width / 2, frame.width - side), y: start(y + height / 2, frame.height - side), width: side, height: side,
  };
}

function frameTitle({ name, seconds, isCorrected, isConfirmed }) {
  const title = isCorrected && isConfirmed ? `Corrected: ${name}` : name;
  if (seconds === null) return title;
  return `${title} at ${Math.floor(seconds / 60)}:${String(Math.floor(seconds % 60)).padStart(2, "0")}`;
}
