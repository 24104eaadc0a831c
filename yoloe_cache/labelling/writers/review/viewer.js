// One frame over the whole window, to zoom into and to judge.

const MIN_VIEW_PIXELS = 16;
const MAX_CLICK_PIXELS = 5; // A pointer that moves further is dragging.

class Viewer {
  #dialog = byId("viewer");
  #stage = byId("stage");
  #pointers = new Map();
  #dragged = 0;
  #items;
  #index;
  #picture;
  #view;
  #onChange;
  frame;
  chosen;

  actions = {
    "ArrowLeft": () => this.step(-1),
    "ArrowRight": () => this.step(1),
    "ArrowUp": () => this.#chooseNext(-1),
    "ArrowDown": () => this.#chooseNext(1),
    "Shift+ArrowLeft": () => this.#move(-100, 0),
    "Shift+ArrowRight": () => this.#move(100, 0),
    "Shift+ArrowUp": () => this.#move(0, -100),
    "Shift+ArrowDown": () => this.#move(0, 100),
    "+": () => this.#zoom(1.5),
    "=": () => this.#zoom(1.5),
    "-": () => this.#zoom(1 / 1.5),
    "0": () => this.#look(wholeView(this.frame)),
    "b": () => this.#stage.classList.toggle("without-boxes"),
    "Escape": () => this.close(),
  };

  // `onChange` is called when another item is shown, and on closing.
  constructor(onChange) {
    this.#onChange = onChange;
    this.#stage.addEventListener("wheel", event => {
      event.preventDefault();
      this.#zoom(2 ** (-event.deltaY / 300), this.#inImage(event.clientX, event.clientY));
    }, { passive: false });
    this.#stage.onpointerdown = event => {
      if (!this.#pointers.size) this.#dragged = 0;
      this.#pointers.set(event.pointerId, event);
      this.#stage.setPointerCapture(event.pointerId);
    };
    this.#stage.onpointermove = event => this.#follow(event);
    this.#stage.onlostpointercapture = ({ pointerId }) => this.#pointers.delete(pointerId);
    this.#stage.onclick = ({ clientX, clientY }) => {
      if (this.#dragged <= MAX_CLICK_PIXELS) this.#chooseAt(this.#inImage(clientX, clientY));
    };
    this.#dialog.oncancel = event => {
      event.preventDefault();
      this.close();
    };
    addEventListener("resize", () => this.isOpen && this.#look(this.#view));
    addEventListener("popstate", () => this.isOpen && this.close());
  }

  get isOpen() {
    return this.#dialog.open;
  }

  get item() {
    return this.#items[this.#index];
  }

  // The items are frames, or objects to zoom in on.
  open(items, index) {
    this.#items = items;
    if (!history.state?.hasViewer) history.pushState({ hasViewer: true }, ""); // So that Back closes it.
    if (!this.isOpen) this.#dialog.showModal();
    this.#show(index);
  }

  close() {
    this.#dialog.close();
    this.#onChange();
  }

  step(count) {
    this.#show(this.#index + count);
  }

  goTo(item) {
    if (item !== this.item) this.#show(this.#items.indexOf(item));
  }

  // Whether the whole picture is on screen, with every box that is kept and no other.
  get showsWhatIsKept() {
    const { x, y, width, height } = this.#view, { frame, chosen } = this;
    const isWhole = x <= 0 && y <= 0 && x + width >= frame.width && y + height >= frame.height;
    const hasExtraBox = chosen && !isKept(chosen) && chosen.mark !== "rejected";
    return isWhole && !hasExtraBox && !this.#stage.classList.contains("without-boxes");
  }

  showWhatIsKept() {
    this.chosen = null;
    this.#stage.classList.remove("without-boxes");
    this.#look(wholeView(this.frame));
    this.draw();
  }

  draw() {
    const { frame, chosen } = this;
    this.#picture.draw(this.#boxes(), { hasLabels: true, chosen });
    byId("viewer-title").textContent = `${frameTitle(frame)} (${this.#index + 1} of ${this.#items.length})`;
    byId("viewer-object").textContent = chosen ? `${chosen.label.name}: ${verdictText(chosen)}` : "Click a box";
    for (const button of byId("viewer-judging").querySelectorAll("button")) button.disabled = !chosen;
    showConfirmation(byId("viewer-confirm"), frame);
    byId("viewer-hint").hidden = true;
  }

  #boxes() {
    return this.frame.objects.filter(one => isDrawn(one) || one === this.chosen);
  }

  #show(index) {
    const item = this.#items[index];
    if (!item) return;
    this.#index = index;
    this.frame = item.frame ?? item;
    this.chosen = item.frame ? item : null;
    this.#picture = new Picture(this.frame);
    this.#picture.sharpen();
    this.#stage.replaceChildren(this.#picture.element);
    const close = this.chosen && viewAround(this.chosen, 4), { width, height } = this.frame;
    this.#look(close && close.width < Math.min(width, height) ? close : wholeView(this.frame));
    this.draw();
    this.#onChange();
  }

  #chooseNext(step) {
    const boxes = this.#boxes(), index = boxes.indexOf(this.chosen);
    this.chosen = boxes.at(index < 0 ? Math.min(step, 0) : (index + step) % boxes.length) ?? null;
    this.draw();
  }

  // The smallest box first, and with each further click the next one that lies there too.
  #chooseAt({ x, y }) {
    const hit = this.#boxes().filter(({ box }) => box[0] <= x && x <= box[2] && box[1] <= y && y <= box[3]);
    hit.sort((a, b) => a.width * a.height - b.width * b.height);
    this.chosen = hit[(hit.indexOf(this.chosen) + 1) % hit.length] ?? null;
    this.draw();
  }

  // One pointer drags. With two, the picture is stretched about the one that rests.
  #follow(event) {
    const last = this.#pointers.get(event.pointerId);
    if (!last) return;
    const other = [...this.#pointers.values()].find(one => one !== last);
    const distance = (a, b) => Math.hypot(a.clientX - b.clientX, a.clientY - b.clientY);
    this.#pointers.set(event.pointerId, event);
    this.#dragged += distance(event, last);
    if (!other) {
      this.#move(last.clientX - event.clientX, last.clientY - event.clientY);
    } else if (distance(last, other)) {
      this.#zoom(distance(event, other) / distance(last, other), this.#inImage(other.clientX, other.clientY));
    }
  }

  #inImage(x, y) {
    return new DOMPoint(x, y).matrixTransform(this.#picture.element.getScreenCTM().inverse());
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
    if (side > Math.max(this.frame.width, this.frame.height)) return this.#look(wholeView(this.frame));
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
