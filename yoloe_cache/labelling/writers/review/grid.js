// A scrolling grid of equal cells, of which only those in view exist.

const MAX_GRID_PIXELS = 15e6; // Browsers cut off taller elements, so a longer grid scrolls faster instead.

class Grid {
  #scroller;
  #content = document.createElement("div");
  #cells = new Map();
  #items = [];
  #kind;
  #onRender;
  #cellWidth;
  current = null; // The item that has the focus, or had it last.

  constructor(scroller, onRender) {
    this.#onRender = onRender;
    this.#scroller = scroller;
    scroller.append(this.#content);
    scroller.tabIndex = -1;
    scroller.addEventListener("focusin", ({ target }) => {
      for (const [item, { element }] of this.#cells) if (element.contains(target)) this.current = item;
    });
    scroller.addEventListener("scroll", () => this.#kind && this.#render());
    new ResizeObserver(() => this.#kind && this.#render()).observe(scroller);
  }

  get inView() {
    return [...this.#cells.keys()];
  }

  // `kind` has a cell's least `width()`, its `height(width)`, and `create(item)`, which gives an `element` and its
  // `update(index, width)`. An item that stays in view keeps its element, and so its focus and a drag.
  show(items, kind) {
    this.#items = items;
    this.#kind = kind;
    this.#render(true);
  }

  scrollTo(index) {
    const { columns, speed, rowHeight } = this.#layout();
    const middle = (Math.floor(index / columns) + 0.5) * rowHeight;
    this.#scroller.scrollTop = (middle - this.#scroller.clientHeight / 2) / speed;
    this.#render();
  }

  // It scrolls no further than it must.
  focus(index, { scroll = true } = {}) {
    const item = this.#items[Math.min(index, this.#items.length - 1)];
    if (item && scroll) {
      const { columns, speed, rowHeight } = this.#layout(), { scrollTop, clientHeight } = this.#scroller;
      const top = Math.floor(Math.min(index, this.#items.length - 1) / columns) * rowHeight;
      const least = (top + rowHeight - clientHeight) / speed;
      this.#scroller.scrollTop = Math.min(Math.max(scrollTop, least), top / speed);
      this.#render();
    }
    (this.#cells.get(item)?.element ?? this.#scroller).focus({ preventScroll: true });
  }

  // Moves the focus, and tells whether the key is one that does.
  navigate(key) {
    const { columns, speed, rowHeight } = this.#layout(), { length } = this.#items;
    const rows = Math.max(Math.floor(this.#scroller.clientHeight / rowHeight), 1);
    const step = {
      ArrowLeft: -1, ArrowRight: 1, ArrowUp: -columns, ArrowDown: columns,
      PageUp: -rows * columns, PageDown: rows * columns, Home: -length, End: length,
    }[key];
    if (step === undefined) return false;
    const hasFocus = this.#content.contains(document.activeElement);
    const from = hasFocus ? this.#items.indexOf(this.current) : Math.floor(this.#scroller.scrollTop * speed / rowHeight) * columns;
    if (key.startsWith("Page")) this.#scroller.scrollTop += Math.sign(step) * rows * rowHeight / speed;
    this.focus(Math.max(from + (hasFocus || !key.startsWith("Arrow") ? step : 0), 0));
    return true;
  }

  #layout() {
    const { clientWidth, clientHeight } = this.#scroller;
    const columns = Math.max(Math.floor(clientWidth / this.#kind.width()), 1);
    const cellWidth = clientWidth / columns, rowHeight = this.#kind.height(cellWidth);
    const needed = Math.ceil(this.#items.length / columns) * rowHeight;
    const height = Math.min(needed, MAX_GRID_PIXELS);
    const speed = needed > height ? (needed - clientHeight) / (height - clientHeight) : 1;
    return { columns, cellWidth, rowHeight, height, speed };
  }

  #render(hasChanged = false) {
    if (!this.#scroller.clientWidth) return; // It is hidden.
    const { columns, cellWidth, rowHeight, height, speed } = this.#layout();
    hasChanged ||= cellWidth !== this.#cellWidth;
    this.#cellWidth = cellWidth;
    this.#content.style.height = `${height}px`;
    const { scrollTop, clientHeight } = this.#scroller;
    const top = scrollTop * speed;
    // A row more on each side gives the Tab key somewhere to go.
    const first = Math.max(Math.floor(top / rowHeight) - 1, 0) * columns;
    const inView = this.#items.slice(first, (Math.ceil((top + clientHeight) / rowHeight) + 1) * columns);

    for (const [item, cell] of this.#cells) {
      if (inView.includes(item)) continue;
      // Otherwise the focus would leave the grid, and its keys would stop working.
      if (cell.element.contains(document.activeElement)) this.#scroller.focus({ preventScroll: true });
      cell.element.remove();
      this.#cells.delete(item);
    }
    inView.forEach((item, place) => {
      const index = first + place, isNew = !this.#cells.has(item);
      if (isNew) this.#cells.set(item, this.#kind.create(item));
      const { element, update } = this.#cells.get(item), occupant = this.#content.children[place] ?? null;
      if (occupant !== element) this.#content.insertBefore(element, occupant);
      if (isNew || hasChanged) update(index, cellWidth);
      Object.assign(element.style, {
        left: `${(index % columns) * 100 / columns}%`,
        top: `${Math.floor(index / columns) * rowHeight - top + scrollTop}px`,
        width: `${100 / columns}%`,
        height: `${rowHeight}px`,
      });
    });
    this.#onRender?.();
  }
}
