// A scrolling grid of equal cells, of which only those in view exist.

const MAX_GRID_PIXELS = 15e6; // Browsers cut off taller elements, so a longer grid scrolls faster instead.

class Grid {
  #scroller;
  #content = document.createElement("div");
  #cells = new Map();
  #items = [];
  #kind;

  constructor(scroller) {
    this.#scroller = scroller;
    scroller.append(this.#content);
    scroller.addEventListener("scroll", () => this.#render());
    new ResizeObserver(() => this.#kind && this.#render()).observe(scroller);
  }

  // `kind` has a cell's least `width`, its `height`, and `create(item)`, which gives an `element` and its
  // `update(index)`. An item that stays in view keeps its element, and so its focus and a drag in progress.
  show(items, kind) {
    this.#items = items;
    this.#kind = kind;
    this.#render(true);
  }

  scrollTo(index) {
    const { columns, speed } = this.#layout();
    const middle = (Math.floor(index / columns) + 0.5) * this.#kind.height;
    this.#scroller.scrollTop = (middle - this.#scroller.clientHeight / 2) / speed;
    this.#render();
  }

  #layout() {
    const { clientWidth, clientHeight } = this.#scroller;
    const columns = Math.max(Math.floor(clientWidth / this.#kind.width), 1);
    const needed = Math.ceil(this.#items.length / columns) * this.#kind.height;
    const height = Math.min(needed, MAX_GRID_PIXELS);
    return { columns, height, speed: needed > height ? (needed - clientHeight) / (height - clientHeight) : 1 };
  }

  #render(hasChanged = false) {
    const { columns, height, speed } = this.#layout();
    this.#content.style.height = `${height}px`;
    const { scrollTop, clientHeight } = this.#scroller;
    const top = scrollTop * speed, rowHeight = this.#kind.height;
    // A row more on each side gives the Tab key somewhere to go.
    const first = Math.max(Math.floor(top / rowHeight) - 1, 0) * columns;
    const inView = this.#items.slice(first, (Math.ceil((top + clientHeight) / rowHeight) + 1) * columns);

    for (const [item, cell] of this.#cells) {
      if (inView.includes(item)) continue;
      cell.element.remove();
      this.#cells.delete(item);
    }
    inView.forEach((item, place) => {
      const index = first + place, isNew = !this.#cells.has(item);
      if (isNew) this.#cells.set(item, this.#kind.create(item));
      const { element, update } = this.#cells.get(item), occupant = this.#content.children[place] ?? null;
      if (occupant !== element) this.#content.insertBefore(element, occupant);
      if (isNew || hasChanged) update(index);
      Object.assign(element.style, {
        left: `${(index % columns) * 100 / columns}%`,
        top: `${Math.floor(index / columns) * rowHeight - top + scrollTop}px`,
        width: `${100 / columns}%`,
        height: `${rowHeight}px`,
      });
    });
  }
}
