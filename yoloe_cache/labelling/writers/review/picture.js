// A frame with its boxes, as SVG in the frame's own pixels. Cards, crops and the viewer differ in their view.

class Picture {
  element = svg("svg");
  #boxes = svg("g");
  #frame;

  constructor(frame) {
    this.#frame = frame;
    this.element.append(this.#boxes);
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
  }

  draw(objects, { hasLabels, chosen }) {
    const boxes = document.createDocumentFragment();
    for (const object of objects) {
      const { x, y, width, height, label } = object, box = svg("g", { class: "box" });
      box.style.setProperty("--id", label.id);
      box.dataset.state = stateOf(object);
      box.classList.toggle("dropped", !isKept(object));
      box.classList.toggle("chosen", object === chosen);
      if (object === chosen) box.append(svg("rect", { x, y, width, height, class: "halo" }));
      box.append(svg("rect", { x, y, width, height }));
      if (hasLabels) {
        // A label runs towards the middle, so that the picture's edge doesn't cut it.
        const anchor = x > this.#frame.width / 2 ? { "x": x + width, "text-anchor": "end" } : { x };
        const text = svg("text", { ...anchor, y, dy: y > 16 * this.pixel ? "-0.4em" : "1.1em" });
        text.textContent = boxText(object);
        box.append(text);
      }
      boxes.prepend(box); // The best end up on top.
    }
    if (chosen) boxes.append(this.#shadeAround(chosen), boxes.querySelector(".chosen"));
    this.#boxes.replaceChildren(boxes);
  }

  #shadeAround({ x, y, width, height }) {
    const whole = `M0 0h${this.#frame.width}v${this.#frame.height}H0z`;
    return svg("path", { class: "shade", d: `${whole}M${x} ${y}h${width}v${height}H${x}z` });
  }
}

function boxText(object) {
  const { name } = object.label;
  return ["corrected", "confirmed"].includes(stateOf(object)) ? name : `${name} ${verdictText(object)}`;
}

function wholeView({ width, height }) {
  return { x: 0, y: 0, width, height };
}

function viewAround({ x, y, width, height }, factor) {
  const side = Math.max(width, height, 8) * factor;
  return { x: x + (width - side) / 2, y: y + (height - side) / 2, width: side, height: side };
}

function frameTitle({ name, seconds, isCorrected, isConfirmed }) {
  const title = isCorrected && isConfirmed ? `Corrected: ${name}` : name;
  if (seconds === null) return title;
  return `${title} at ${Math.floor(seconds / 60)}:${String(Math.floor(seconds % 60)).padStart(2, "0")}`;
}
