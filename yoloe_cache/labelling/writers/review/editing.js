// Turns drags and keys into edits for the server: in the viewer, and on the crops of "Teach most".

const GRIP_PIXELS = { mouse: 8, pen: 12, touch: 22 }; // How near a pointer must be to a handle, on the screen.
const MIN_BOX_PIXELS = 6, NUDGE_PIXELS = 6; // On the screen too.
const NUMBERED_CLASSES = 9;
const VERDICTS = { a: "accept", r: "reject", Delete: "delete", Backspace: "delete" };

// Each handle names the sides that it moves, as indexes into a box.
const HANDLES = [
  [[0, 1], "nwse"], [[2, 1], "nesw"], [[0, 3], "nesw"], [[2, 3], "nwse"], [[0], "ew"], [[2], "ew"], [[1], "ns"], [[3], "ns"],
];
const ALL_SIDES = [0, 1, 2, 3];

class Editor {
  #label = null;
  #draft = null; // A box that is being drawn or changed. Its `original` is the object that it replaces.
  #unanswered = new Set(); // Drafts that were sent. They stay on screen until the server answers.
  #paletteKey = "";

  // The class of new boxes.
  get label() {
    return folder.labels.includes(this.#label) ? this.#label : folder.labels[0];
  }

  set label(label) {
    this.#label = label;
  }

  objects() {
    const drafts = [...this.#unanswered, this.#draft].filter(draft => draft?.frame === viewer.frame);
    const replaced = drafts.map(({ original }) => original);
    return [...viewer.frame.objects, ...drafts].filter(object => !replaced.includes(object));
  }

  // The chosen box stays chosen, and stays on screen even if the model no longer suggests it.
  onNewObjects(frame) {
    const { chosen } = viewer;
    for (const draft of [...this.#unanswered, this.#draft]) {
      if (draft?.original?.frame === frame) draft.original = successorOf(draft.original) ?? draft.original;
    }
    if (chosen?.frame !== frame || chosen === this.#draft) return;
    const isKept = chosen.state === "suggested" || this.#unanswered.has(chosen);
    viewer.chosen = successorOf(chosen) ?? (isKept && !frame.finished ? chosen : null);
  }

  handles() {
    const box = viewer.chosen?.box, along = (sides, axis) => box[sides.find(side => side % 2 === axis)] ?? (box[axis] + box[axis + 2]) / 2;
    return box ? HANDLES.map(([sides, arrow]) => ({ x: along(sides, 0), y: along(sides, 1), sides, cursor: `${arrow}-resize` })) : [];
  }

  #gripAt(point, pointerType) {
    if (!viewer.chosen) return null;
    const { box } = viewer.chosen, distance = ({ x, y }) => Math.hypot(x - point.x, y - point.y);
    const [nearest] = this.handles().sort((a, b) => distance(a) - distance(b)), isInside = contains(box, point);
    // The middle of a small box must still move it.
    const room = isInside ? Math.min(box[2] - box[0], box[3] - box[1]) / 3 : Infinity;
    if (distance(nearest) <= Math.min((GRIP_PIXELS[pointerType] ?? GRIP_PIXELS.mouse) * viewer.pixel, room)) return nearest;
    return isInside ? { sides: ALL_SIDES, cursor: "move" } : null;
  }

  cursorAt(point) {
    return this.#gripAt(point, "mouse")?.cursor ?? (this.#canDraw ? "crosshair" : "");
  }

  get #canDraw() {
    return Boolean(this.label && viewer.frame.width);
  }

  // A drag changes the chosen box if it starts on it, and otherwise draws a new one, even over other boxes.
  begin(start, pointerType) {
    if (!this.#canDraw) return null;
    const grip = this.#gripAt(start, pointerType), box = grip ? viewer.chosen.box : [start.x, start.y, start.x, start.y];
    let hasMoved = false;
    return {
      move: ({ x, y }) => {
        if (!hasMoved) {
          if (!grip) viewer.choose(null);
          this.#startDraft(box, viewer.chosen);
        }
        hasMoved = true;
        this.#reshape(box, grip?.sides ?? [2, 3], x - start.x, y - start.y);
      },
      end: () => this.leave(),
      cancel: () => hasMoved && this.#dropDraft(),
    };
  }

  #startDraft(box, original) {
    this.#draft ??= { frame: viewer.frame, label: original?.label ?? this.label, box, score: 1, state: "accepted", original };
    if (original) viewer.chosen = this.#draft;
  }

  #reshape(box, sides, right, down) {
    if (!this.#draft) return; // Esc has dropped it.
    const limits = [viewer.frame.width, viewer.frame.height];
    const shift = [right, down].map((step, axis) =>
      sides === ALL_SIDES ? clamp(step, -box[axis], limits[axis] - box[axis + 2]) : step);
    const [x1, y1, x2, y2] = box.map((side, n) =>
      Math.round(clamp(sides.includes(n) ? side + shift[n % 2] : side, 0, limits[n % 2]) * 10) / 10);
    this.#draft.box = [Math.min(x1, x2), Math.min(y1, y2), Math.max(x1, x2), Math.max(y1, y2)];
    viewer.draw();
  }

  #dropDraft() {
    if (viewer.chosen === this.#draft) viewer.chosen = this.#draft?.original ?? null;
    this.#draft = null;
    viewer.draw();
  }

  // Sends the draft, if there is one. It returns false for a slip of the hand, which is too small for a box.
  leave() {
    const draft = this.#draft;
    if (!draft) return true;
    const { frame, box, label, original } = draft;
    if (!original && Math.min(box[2] - box[0], box[3] - box[1]) < MIN_BOX_PIXELS * viewer.pixel) {
      this.#dropDraft();
      return false;
    }
    this.#draft = null;
    this.#unanswered.add(draft);
    const sent = original ? folder.edit(frame, "move", original, { box }) : folder.edit(frame, "add", null, { class: label.name, box });
    sent.then(() => {
      this.#unanswered.delete(draft);
      if (viewer.chosen === draft) viewer.chosen = null;
      refresh();
    });
    return true;
  }

  // Tells whether the key is one of editing. A key that is held down makes one decision.
  press(key, event) {
    if (viewer.isOpen && this.#shapeByKey(key, event)) return true;
    const isFinishing = key === "f" || key === "m";
    const isDecision = key in VERDICTS || /^[l1-9]$/.test(key) || (isFinishing && viewer.isOpen);
    if (!isDecision && key !== "u" && key !== "y") return false;
    if (event.repeat || viewer.isPressed) return true;
    this.leave();
    if (!isDecision) this.#rewind(key === "u" ? "undo" : "redo");
    else if (isFinishing) this.#finish(key === "m");
    else if (viewer.isOpen) this.#decideInViewer(key, event.type === "keydown");
    else if (event.target.closest(".crop")) this.#decideOnCrop(key, event.type === "keydown");
    return true;
  }

  #shapeByKey(key, { target }) {
    const { chosen } = viewer, [, modifier, arrow] = key.match(/^(Shift|Alt)\+(Arrow.*)/) ?? [];
    if (arrow && chosen) {
      const [right, down] = ARROWS[arrow].map(step => step * NUDGE_PIXELS * viewer.pixel);
      this.#startDraft(chosen.box, chosen);
      this.#reshape(chosen.box, modifier === "Shift" ? ALL_SIDES : [2, 3], right, down);
    } else if (key === "n" && this.#canDraw) {
      const { x, y, width, height } = viewer.view, half = Math.min(width, height) / 10;
      const middle = [clamp(x + width / 2, 0, viewer.frame.width), clamp(y + height / 2, 0, viewer.frame.height)];
      viewer.choose(null);
      this.#startDraft(ALL_SIDES.map(side => middle[side % 2] + (side < 2 ? -half : half)), null);
      viewer.chosen = this.#draft;
      this.#reshape(this.#draft.box, [], 0, 0);
    } else if (key === "Escape" && this.#draft) {
      this.#dropDraft();
    } else if ((key === "Escape" || (key === "Enter" && !target.matches("button"))) && chosen) {
      viewer.choose(null);
    } else {
      return false;
    }
    return true;
  }

  // `then` is called once the decision has been made.
  #decide(key, object, then) {
    const act = (action, fields) => {
      folder.edit(object.frame, action, object, fields);
      then();
    };
    if (key in VERDICTS) act(VERDICTS[key]);
    else this.#withLabel(key, label => act("relabel", { class: label.name }));
  }

  #withLabel(key, action) {
    if (key === "l") pickLabel(action);
    else if (folder.labels[key - 1]) action(folder.labels[key - 1]);
  }

  // After a decision by key, the next suggestion is chosen.
  #decideInViewer(key, isByKey) {
    const { chosen, frame, item } = viewer;
    if (!chosen) return this.#withLabel(key, label => folder.chooseClass(label));
    this.#decide(key, chosen, () => {
      if (isByKey && item.frame) return viewer.step(1);
      const next = frame.objects.slice(frame.objects.indexOf(chosen) + 1).find(({ state }) => state === "suggested");
      viewer.choose(isByKey && chosen.state === "suggested" ? next : null);
    });
  }

  #decideOnCrop(key, isByKey) {
    const item = gallery.current;
    this.#decide(key, folder.current(item), () => isByKey && gallery.focus(view.items.indexOf(item) + 1));
  }

  // Only what the person sees can be finished. If that is a part, the whole is shown first.
  async #finish(onlyOwn) {
    const { frame, item } = viewer;
    viewer.choose(null);
    if (frame.finished) return onlyOwn || folder.edit(frame, "reopen");
    if (viewer.revealAll()) return say("If these boxes are all that is in the picture, finish it again.");
    const isSaved = await (onlyOwn ? folder.finishWithOwn(frame) : folder.edit(frame, "finish"));
    if (isSaved && viewer.isOpen && viewer.item === item) viewer.step(1);
  }

  // The last edit may be in any picture, so the page goes there or names it.
  async #rewind(direction) {
    const frame = await folder.rewind(direction), index = view.items.indexOf(frame);
    if (!frame || (viewer.isOpen && viewer.frame === frame)) return;
    if (viewer.isOpen && index >= 0) viewer.open(view.items, index);
    say(`${direction === "undo" ? "Undid" : "Redid"} an edit in ${frame.name}.`);
  }

  // Shows the viewer's buttons for the chosen box.
  update() {
    const { chosen, frame } = viewer, state = chosen?.state, button = key => byId("viewer").querySelector(`[data-key=${key}]`);
    button("a").disabled = !chosen || state === "accepted";
    button("r").disabled = !chosen || state === "rejected";
    button("Delete").disabled = !chosen || state === "rejected";
    button("m").disabled = !this.#canDraw || frame.finished;
    button("f").disabled = !this.#canDraw;
    button("f").classList.toggle("primary", !frame.finished);
    setText(button("f").firstChild, frame.finished ? "Reopen" : "Finish");
    setText(byId("palette-title"), chosen ? "Relabel" : "Draw");
    this.#showPalette(chosen?.label ?? this.label);
  }

  #showPalette(current) {
    const numbered = folder.labels.slice(0, NUMBERED_CLASSES), hasMore = folder.labels.length > NUMBERED_CLASSES;
    const other = numbered.includes(current) ? { name: "Other…", colour: "gray" } : current;
    const labels = hasMore ? [...numbered, other] : numbered, key = JSON.stringify(labels.map(({ name, colour }) => [name, colour]));
    if (key !== this.#paletteKey) {
      byId("palette").replaceChildren(...labels.map((label, index) => {
        const chip = classChip(label);
        chip.dataset.key = index < NUMBERED_CLASSES ? index + 1 : "l";
        chip.append(html("kbd", { textContent: chip.dataset.key.toUpperCase(), ariaHidden: true }));
        return chip;
      }));
    }
    this.#paletteKey = key;
    labels.forEach((label, index) => byId("palette").children[index].ariaPressed = label === current);
  }
}

viewer.tool = new Editor();
