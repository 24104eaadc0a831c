// One frame over the whole window, to zoom into.

const MIN_VIEW_PIXELS = 16;

class Viewer {
  #dialog = document.getElementById("viewer");
  #stage = document.getElementById("stage");
  #items;
  #index;
  #frame;
  #picture;
  #view;

  #actions = {
    "ArrowLeft": () => this.#show(this.#index - 1),
    "ArrowRight": () => this.#show(this.#index + 1),
    "Shift+ArrowLeft": () => this.#move(-100, 0),
    "Shift+ArrowRight": () => this.#move(100, 0),
    "Shift+ArrowUp": () => this.#move(0, -100),
    "Shift+ArrowDown": () => this.#move(0, 100),
    "+": () => this.#zoom(1.5),
    "=": () => this.#zoom(1.5),
    "-": () => this.#zoom(1 / 1.5),
    "0": () => this.#look(wholeView(this.#frame)),
    "b": () => this.#stage.classList.toggle("without-boxes"),
    "Escape": () => this.#dialog.close(),
  };

  constructor() {
    this.#dialog.addEventListener("click", ({ target }) => this.#actions[target.dataset.key]?.());
    document.addEventListener("keydown", event => {
      const { key, shiftKey, ctrlKey, metaKey, altKey } = event;
      const action = (shiftKey && this.#actions[`Shift+${key}`]) || this.#actions[key === "B" ? "b" : key];
      if (!this.#dialog.open || !action || ctrlKey || metaKey || altKey) return;
      event.preventDefault();
      action();
    });
    this.#stage.addEventListener("wheel", event => {
      event.preventDefault();
      const toImage = this.#picture.element.getScreenCTM().inverse();
      this.#zoom(2 ** (-event.deltaY / 300), new DOMPoint(event.clientX, event.clientY).matrixTransform(toImage));
    }, { passive: false });
    this.#stage.addEventListener("pointermove", ({ buttons, movementX, movementY }) => {
      if (buttons) this.#move(-movementX, -movementY);
    });
    addEventListener("resize", () => this.#dialog.open && this.#look(this.#view));
  }

  // The items are frames, or objects to zoom in on.
  open(items, index) {
    this.#items = items;
    this.#dialog.showModal();
    this.#show(index);
  }

  #show(index) {
    const item = this.#items[index];
    if (!item) return;
    const chosen = item.frame && item, frame = item.frame ?? item;
    this.#index = index;
    this.#frame = frame;
    document.getElementById("viewer-title").textContent =
      `${frameTitle(frame)} (${index + 1} of ${this.#items.length})`;
    this.#picture = new Picture(frame);
    this.#picture.sharpen();
    this.#stage.replaceChildren(this.#picture.element);
    const close = chosen && viewAround(chosen, 4);
    this.#look(close && close.width < Math.min(frame.width, frame.height) ? close : wholeView(frame));
    this.#picture.draw(frame.objects.filter(one => isKept(one) || one === chosen), { hasLabels: true, chosen });
  }

  #look(view) {
    this.#view = view;
    this.#picture.look(view, this.#stage.getBoundingClientRect());
  }

  #move(right, down) {
    const { x, y } = this.#view, { pixel } = this.#picture;
    this.#look({ ...this.#view, x: x + right * pixel, y: y + down * pixel });
  }

  #zoom(factor, fixedPoint) {
    const { x, y, width, height } = this.#view, side = Math.max(width, height) / factor;
    if (side > Math.max(this.#frame.width, this.#frame.height)) return this.#look(wholeView(this.#frame));
    if (side < MIN_VIEW_PIXELS) return;
    const fixed = fixedPoint ?? { x: x + width / 2, y: y + height / 2 };
    this.#look({
      x: fixed.x - (fixed.x - x) / factor,
      y: fixed.y - (fixed.y - y) / factor,
      width: width / factor,
      height: height / factor,
    });
  }
}
