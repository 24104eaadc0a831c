// One frame in place of the gallery, to zoom into and to choose boxes in. editing.js gives it a `tool`.

const MIN_VIEW_PIXELS = 16, PAN_PIXELS = 100;
const MAX_CLICK_PIXELS = 5; // A pointer that moves further is dragging.
const ARROWS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };

class Viewer {
  #element = byId("viewer");
  #stage = byId("stage");
  #pointers = new Map();
  #dragged = 0;
  #gesture = null; // What the tool does with the drag that is under way.
  #items;
  #index;
  #picture;
  #view; // Null for the whole picture.
  frame;
  chosen;
  tool = null;

  actions = {
    "ArrowLeft": () => this.step(-1),
    "ArrowRight": () => this.step(1),
    "ArrowUp": () => this.chooseNext(-1),
    "ArrowDown": () => this.chooseNext(1),
    ...Object.fromEntries(Object.entries(ARROWS).map(([key, [right, down]]) =>
      [`Shift+${key}`, () => this.#pan(right * PAN_PIXELS, down * PAN_PIXELS)])),
    "+": () => this.#zoom(1.5),
    "=": () => this.#zoom(1.5),
    "-": () => this.#zoom(1 / 1.5),
    "0": () => this.#look(null),
    "b": () => this.#stage.classList.toggle("without-boxes"),
    "Escape": () => this.close(),
    "Close": () => this.close(),
  };

  constructor() {
    this.#stage.addEventListener("wheel", event => {
      event.preventDefault();
      this.#zoom(2 ** (-event.deltaY / 300), this.#inImage(event));
    }, { passive: false });
    this.#stage.onpointerdown = event => this.#press(event);
    this.#stage.onpointermove = event => this.#follow(event);
    this.#stage.onpointerup = this.#stage.onpointercancel = event => this.#release(event);
    this.#stage.oncontextmenu = event => event.preventDefault();
    new ResizeObserver(() => this.isOpen && this.draw()).observe(this.#stage);
  }

  get isOpen() {
    return !this.#element.hidden;
  }

  get isPressed() {
    return this.#pointers.size > 0;
  }

  get item() {
    return this.#items[this.#index];
  }

  get neighbours() {
    return this.#items.slice(Math.max(this.#index - 1, 0), this.#index + 2);
  }

  get view() {
    return this.#view ?? wholeView(this.frame);
  }

  // The size of a screen pixel in the picture.
  get pixel() {
    return this.#picture.pixel;
  }

  // The items are frames, or objects to zoom in on.
  open(items, index) {
    this.#items = items;
    if (!history.state?.viewed) history.pushState(null, ""); // So that Back closes it.
    this.#element.hidden = false;
    document.body.classList.add("viewing");
    this.#element.focus();
    this.#show(index);
  }

  close() {
    this.tool?.leave();
    this.#element.hidden = true;
    document.body.classList.remove("viewing");
    gallery.focus(view.items.indexOf(this.item));
    rememberPlace();
  }

  step(count) {
    this.#show(this.#index + count);
  }

  // Tells whether anything was out of sight.
  revealAll() {
    const wasHidden = this.#view !== null || this.#stage.classList.contains("without-boxes");
    this.#stage.classList.remove("without-boxes");
    this.#look(null);
    return wasHidden;
  }

  draw() {
    const { frame, chosen } = this, objects = this.#objects();
    this.#picture.look(this.view, this.#picture.element.getBoundingClientRect());
    this.#picture.draw(objects, { hasLabels: true, chosen, handles: this.tool?.handles() });
    setText(byId("viewer-title"), `${frameTitle(frame)} (${share(this.#index + 1, this.#items.length)})`);
    const about = chosen ? `${chosen.label.name}: ${verdictText(chosen)}` : folder.describeFrame(frame, objects).text;
    setText(byId("viewer-object"), frame.error ?? about);
    this.tool?.update();
  }

  choose(object) {
    this.tool?.leave();
    this.chosen = object ?? null;
    this.draw();
  }

  chooseNext(step) {
    const objects = this.#objects(), index = objects.indexOf(this.chosen);
    this.choose(objects.at(index < 0 ? Math.min(step, 0) : (index + step) % objects.length));
  }

  #objects() {
    const objects = this.tool?.objects() ?? this.frame.objects.filter(isDrawn);
    return this.chosen && !objects.includes(this.chosen) ? [...objects, this.chosen] : objects;
  }

  #show(index) {
    const item = this.#items[index];
    if (!item) return;
    this.tool?.leave();
    this.#index = index;
    this.frame = item.frame ?? item;
    this.chosen = item.frame ? folder.current(item) : null;
    this.#picture = new Picture(this.frame);
    this.#picture.sharpen();
    this.#stage.replaceChildren(this.#picture.element);
    const close = this.chosen && viewAround(this.chosen, 4), { width, height } = this.frame;
    this.#look(close && close.width < Math.min(width, height) ? close : null);
    folder.onViewChanged?.();
    rememberPlace();
  }

  #press(event) {
    this.#element.focus();
    this.#gesture?.cancel(); // A second finger makes it a pinch.
    if (!this.isPressed) this.#dragged = 0;
    const isForTool = !this.isPressed && event.button === 0 && !event.shiftKey;
    this.#gesture = isForTool ? this.tool?.begin(this.#inImage(event), event.pointerType) : null;
    this.#pointers.set(event.pointerId, event);
    this.#stage.setPointerCapture(event.pointerId);
  }

  // One pointer drags. With two, the picture is stretched about the one that rests.
  #follow(event) {
    const last = this.#pointers.get(event.pointerId);
    if (!last) return void (this.#stage.style.cursor = this.tool?.cursorAt(this.#inImage(event)) ?? "");
    const other = [...this.#pointers.values()].find(pointer => pointer !== last);
    const distance = (a, b) => Math.hypot(a.clientX - b.clientX, a.clientY - b.clientY);
    this.#pointers.set(event.pointerId, event);
    this.#dragged += distance(event, last);
    if (this.#gesture) {
      if (this.#dragged > MAX_CLICK_PIXELS) this.#gesture.move(this.#inImage(event));
    } else if (!other) {
      if (this.#view) this.#pan(last.clientX - event.clientX, last.clientY - event.clientY);
    } else if (distance(last, other)) {
      this.#zoom(distance(event, other) / distance(last, other), this.#inImage(other));
    }
  }

  #release(event) {
    if (!this.#pointers.delete(event.pointerId)) return;
    const gesture = this.#gesture;
    this.#gesture = null;
    if (event.type === "pointercancel") gesture?.cancel();
    else if (this.isPressed) this.#dragged = Infinity;
    else if (this.#dragged <= MAX_CLICK_PIXELS || gesture?.end() === false) this.#chooseAt(this.#inImage(event));
    folder.onViewChanged?.();
  }

  // The smallest box first, and with each further click the next one that lies there too, and then none.
  #chooseAt(point) {
    const hit = this.#objects().filter(({ box }) => contains(box, point));
    hit.sort((a, b) => isDrawn(b) - isDrawn(a) || area(a.box) - area(b.box));
    this.choose(hit[hit.indexOf(this.chosen) + 1]);
  }

  #inImage({ clientX, clientY }) {
    return new DOMPoint(clientX, clientY).matrixTransform(this.#picture.element.getScreenCTM().inverse());
  }

  #look(view) {
    this.#view = view;
    this.draw();
  }

  #pan(right, down) {
    const { view, pixel } = this;
    this.#look({ ...view, x: view.x + right * pixel, y: view.y + down * pixel });
  }

  #zoom(factor, fixedPoint) {
    const { x, y, width, height } = this.view, side = Math.max(width, height) / factor;
    if (side >= Math.max(this.frame.width, this.frame.height)) return this.#look(null);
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
