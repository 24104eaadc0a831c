// A person's decisions, frame by frame. Each is remembered at once, and all are saved in one file.
// A frame's entry is { time, confirmed, rows }, and a row is [box, was, class or null, isImplied].
// An implied row is there only because its picture was confirmed.

const MIN_SAME_OBJECT_IOU = 0.7; // A later run's box may differ a little.

class Decisions {
  entries = new Map(); // By frame.
  #frames;
  #byContent;
  #labels;
  #storage;
  #savedTime;

  constructor(frames, labels, storage) {
    this.#frames = new Map(frames.map(frame => [frame.id, frame]));
    this.#labels = new Map([...labels.values()].map(label => [label.name, label]));
    this.#storage = storage;
    for (const name of ["saved", ...storage.namesStartingWith("frame ")]) this.read(name);
  }

  read(name) {
    if (name === "saved") this.#savedTime = this.#storage.get(name) ?? 0;
    const frame = name.startsWith("frame ") && this.frameOf(name.slice("frame ".length));
    const entry = frame && this.#storage.get(name);
    if (!entry || entry.time <= (this.entries.get(frame)?.time ?? 0)) return;
    // The page already shows an entry that a run has read, along with any later work, such as an edited file.
    if (frame.readTimes.includes(entry.time)) return;
    this.entries.set(frame, entry);
    this.#apply(frame, entry);
  }

  // A renamed photo is known by its content.
  frameOf(id) {
    if (this.#frames.has(id)) return this.#frames.get(id);
    const [digest, number] = JSON.parse(id);
    this.#byContent ??= new Map([...this.#frames.values()].map(one => [`${one.digest} ${one.number}`, one]));
    return digest ? this.#byContent.get(`${digest} ${number}`) : undefined;
  }

  get unsavedCount() {
    return [...this.entries.values()].filter(({ time }) => time > this.#savedTime).length;
  }

  // `label` null rejects the object, and undefined takes the decision back.
  judge(object, label) {
    object.mark = label ? "accepted" : label === null ? "rejected" : "";
    object.label = label ?? this.#labels.get(object.was) ?? object.found;
    if (label !== undefined) object.isConfirmed = object.frame.isConfirmed && label !== null;
    this.#remember(object.frame);
  }

  // The boxes that are kept now become all of the picture's, whatever the thresholds do later.
  setConfirmed(frame, isConfirmed) {
    for (const object of frame.objects) object.isConfirmed = isConfirmed && isKept(object);
    frame.isConfirmed = isConfirmed;
    this.#remember(frame);
  }

  snapshot(frame) {
    const decided = frame.objects.filter(({ mark, isConfirmed }) => mark || isConfirmed);
    const rows = decided.map(({ box, was, label, mark }) => [box, was, mark === "rejected" ? null : label.name, +!mark]);
    return { confirmed: frame.isConfirmed, rows: [...rows, ...frame.rowsOfOtherClasses ?? []] };
  }

  restore(frame, snapshot) {
    this.#apply(frame, snapshot);
    this.#remember(frame);
  }

  #remember(frame) {
    // The latest entry wins, even if the clock has been set back.
    const earlier = Math.max(this.#savedTime, this.entries.get(frame)?.time ?? 0, ...frame.readTimes);
    const time = Math.max(Date.now(), earlier + 1);
    this.entries.set(frame, { time, ...this.snapshot(frame) });
    this.#storage.set(`frame ${frame.id}`, this.entries.get(frame));
  }

  #apply(frame, { confirmed, rows }) {
    const free = new Set(frame.objects);
    for (const object of free) Object.assign(object, { mark: "", isConfirmed: false, label: object.found });
    Object.assign(frame, { isConfirmed: confirmed, rowsOfOtherClasses: [] });
    for (const row of rows) {
      const [box, was, name, isImplied] = row, label = this.#labels.get(name ?? was);
      if (!label) {
        frame.rowsOfOtherClasses.push(row);
        continue;
      }
      const object = closest(free, box, one => one.found === label && one.score === CORRECTED_SCORE)
        ?? closest(free, box, one => one.was === was)
        ?? closest(free, box, one => one.found === label)
        ?? this.#addObject(frame, label, box);
      free.delete(object);
      const mark = isImplied ? "" : name === null ? "rejected" : "accepted";
      Object.assign(object, { label, was, mark, isConfirmed: confirmed && name !== null });
    }
  }

  // This run didn't find what the person judged.
  #addObject(frame, label, box) {
    frame.objects.push(newObject(frame, label, 0, box));
    return frame.objects.at(-1);
  }

  save() {
    const frames = [...this.entries].map(([{ name, digest, number, width, height }, { time, confirmed, rows }]) => ({
      source: name, digest, frame: number, width, height, time, confirmed,
      objects: rows.map(([box, was, name]) => ({ box, class: name, was })),
    }));
    const text = JSON.stringify({ format: "yoloe-cache corrections", version: 1, frames });
    const href = URL.createObjectURL(new Blob([text], { type: "application/json" }));
    html("a", { href, download: "corrections.json" }).click();
    this.#savedTime = frames.reduce((latest, { time }) => Math.max(latest, time), this.#savedTime);
    this.#storage.set("saved", this.#savedTime);
  }
}

function closest(objects, box, isCandidate) {
  const near = [...objects].filter(one => isCandidate(one) && overlap(one.box, box) >= MIN_SAME_OBJECT_IOU);
  return near.sort((a, b) => overlap(b.box, box) - overlap(a.box, box))[0];
}
