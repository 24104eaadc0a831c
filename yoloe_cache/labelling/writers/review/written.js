// The folder of a page that `detect` or `evaluate` wrote: for looking, and for choosing thresholds.

const FOLLOW_DELAY_MS = 200, COPIED_SIGN_MS = 1500;

class WrittenObject {
  constructor(frame, label, score, box, mark) {
    Object.assign(this, { frame, label, score, box, mark });
  }

  get passes() {
    return this.score > this.label.threshold;
  }

  // A missed object has a score of 0, and a right one is missed too once its threshold drops it.
  get state() {
    if (this.passes) return this.mark ?? "suggested";
    return this.mark === "right" ? "missed" : !this.mark || this.mark === "wrong" ? "dropped" : this.mark;
  }
}

class WrittenFolder {
  #summary = JSON.parse(byId("summary").textContent);
  #frames = JSON.parse(byId("frames").textContent);
  #thresholds = new Thresholds(this.#summary);
  #confScale = scaleFor(this.#summary.classes);
  #following;
  classRowHeight = 74;

  constructor() {
    const labels = new Map(this.#summary.classes.map(label =>
      [label.id, { ...label, total: countAbove(label, -1), scale: scaleFor([label]), objects: [] }]));
    this.#frames.forEach((frame, index) => {
      frame.id = `frame ${index}`;
      frame.objects = frame.objects.map(([id, score, left, top, right, bottom, mark]) =>
        new WrittenObject(frame, labels.get(id), score / 1000, [left, top, right, bottom], mark));
      for (const object of frame.objects) object.label.objects.push(object);
    });
    this.labels = [...labels.values()].sort((a, b) => b.total - a.total);
    for (const { objects } of this.labels) objects.sort((a, b) => b.score - a.score);
    this.#applyThresholds();
    this.modes = this.#modes();
  }

  #modes() {
    const pictures = (title, isListed) =>
      ({ title, kind: cards, list: label => this.#frames.filter(frame => isListed(frame, label)) });
    const has = (frame, label, test) => frame.objects.some(object => (!label || object.label === label) && test(object));
    const inState = (title, state) => ({
      title, kind: crops,
      list: label => (label ? [label] : this.labels).flatMap(({ objects }) => objects.filter(object => object.state === state)),
    });
    const modes = {
      all: pictures("Pictures", (frame, label) => !label || has(frame, label, isDrawn)),
      crops: { title: "Crops", kind: crops, list: label => label.objects, needsLabel: true, isOffered: () => !!view.label },
    };
    if (this.#summary.isEvaluation) {
      const mistakes = pictures("With mistakes", (frame, label) => has(frame, label, isMistake));
      return { ...modes, mistakes, wrong: inState("Wrong", "wrong"), missed: inState("Missed", "missed") };
    }
    modes.empty = pictures("Nothing found", (frame, label) => !has(frame, label, isDrawn));
    if (this.#frames.some(frame => frame.finished)) modes.finished = pictures("Finished", frame => frame.finished);
    return modes;
  }

  start() {
    const { isEvaluation, model, hasVideo, truncated } = this.#summary;
    const isCorrected = this.#frames.some(frame => frame.finished || countOf(frame.objects, "accepted"));
    const origin = `Model-labelled${model ? ` by ${model}` : ""}${isCorrected ? ", with a person's corrections" : ""}`;
    if (isEvaluation) showTitles("Mistakes", `${model ?? "The model"} against the data set's labels`);
    else showTitles("Detections", origin);
    byId("remarks").textContent = [
      hasVideo && !isEvaluation && "Of a video, a frame a second and each class's best are shown. Objects are counted in all frames.",
      truncated && `Pictures that reached --max-det: ${truncated}. With other thresholds they may gain objects that aren't shown.`,
    ].filter(Boolean).join(" ");
    byId("search").placeholder = `Find among ${counted(this.labels.length, "class", "classes")}`;
    byId("search").hidden = this.labels.length < 6;
    byId("search").oninput = refresh;
    byId("conf").oninput = ({ target }) => this.setThreshold(null, this.#confScale.valueAt(target.valueAsNumber));
    byId("go-to-cut").onclick = () => gallery.scrollTo(view.cut);
    byId("reset").onclick = () => {
      this.#thresholds.reset();
      refresh();
    };
    byId("copy").onclick = ({ target }) => {
      byId("flags").select();
      // Unlike navigator.clipboard, it also works from a plain HTTP server.
      target.textContent = document.execCommand("copy") ? "Copied" : "Press Ctrl+C";
      setTimeout(() => target.textContent = "Copy flags", COPIED_SIGN_MS);
    };
    openPage();
  }

  // Brings the view up to date with the thresholds, and returns what the page says of it.
  update() {
    const { mode, label } = view, { kind, list } = this.modes[mode], sought = byId("search").value.trim().toLowerCase();
    this.#applyThresholds();
    const items = view.items = list(label);
    view.cut = mode === "crops" ? items.findLastIndex(object => object.passes) + 1 : -1;
    showThreshold(byId("conf"), byId("conf-value"), this.#thresholds.conf, this.#confScale);
    byId("flags").value = this.#thresholds.flags;
    byId("go-to-cut").hidden = mode !== "crops";
    const shown = kind === cards ? `${share(items.length, this.#frames.length)} pictures`
      : mode === "crops" ? `${share(view.cut, items.length)} crops are above ${label.threshold}`
      : counted(items.length, mode);
    const labels = this.labels.filter(({ name }) => name.toLowerCase().includes(sought));
    return { labels, shown, nothing: "There are none at these thresholds." };
  }

  #applyThresholds() {
    for (const label of this.labels) label.threshold = this.#thresholds.of(label.name);
  }

  // A value of null hands the class back to the default. A label of null stands for the default itself.
  setThreshold(label, value) {
    label ? this.#thresholds.setOwn(label.name, value) : this.#thresholds.setConf(value);
    refresh();
    if (!view.label || (label ? label !== view.label : this.#thresholds.hasOwn(view.label.name))) return;
    // Only once the slider rests: a screen of new crops at each step would make a drag stutter.
    clearTimeout(this.#following);
    this.#following = setTimeout(() => view.mode === "crops" && gallery.scrollTo(view.cut), FOLLOW_DELAY_MS);
  }

  chooseClass(label) {
    if (label === view.label) return showAllClasses();
    choose(view.mode === "all" && !view.label ? "crops" : view.mode, label);
  }

  classAction(label) {
    const ariaLabel = `Use the default threshold for ${label.name}`;
    return { textContent: "Use default", ariaLabel, onclick: () => this.setThreshold(label, null) };
  }

  describeClass(label) {
    const hasOwnThreshold = this.#thresholds.hasOwn(label.name);
    const count = this.#summary.isEvaluation
      ? ["right", "wrong", "missed"].map(state => counted(countOf(label.objects, state), state)).join(" · ")
      : `${counted(countAbove(label, label.threshold), "kept")} of ${counted(label.total, "found")}`;
    return { count, isEmpty: !label.total && !label.objects.length, hasOwnThreshold, hasAction: hasOwnThreshold };
  }

  describeFrame(frame, objects) {
    if (frame.finished) return { text: "✓ Finished", state: "finished" };
    if (!this.#summary.isEvaluation) return { text: counted(objects.length, "object", "objects") };
    const wrong = countOf(objects, "wrong"), missed = countOf(objects, "missed");
    return { text: countsText({ wrong, missed }) || "No mistakes", state: wrong ? "wrong" : missed ? "missed" : "right" };
  }

  current(object) {
    return object;
  }

  onMissingPicture(image) {
    image.remove();
    byId("missing-note").hidden = false;
  }
}

const folder = new WrittenFolder();
