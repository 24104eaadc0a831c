// The folder of `yoloe-cache serve`. The server decides everything: this sends what a person does, and shows its answers.

const RETRY_MS = 1000, MESSAGE_MS = 6000, RELIST_MS = 1000;
const TEACHING_CROPS = 24, SUREST_CROPS = 60, MAX_PICTURES_AT_ONCE = 200;
const THUMBNAIL_PIXELS = devicePixelRatio > 1 && !isPhone.matches ? 640 : 320;

// Thousandths up to 0.01, where the scores of a class that the model hardly knows lie, and then hundredths.
const THRESHOLD_SCALE = {
  last: 108,
  valueAt: position => position < 9 ? (position + 1) / 1000 : (position - 8) / 100,
  positionOf: value => Math.round(value < 0.01 ? value * 1000 - 1 : value * 100 + 8),
};

class ServerGone extends Error {}

async function request(method, path, body) {
  const options = { method, headers: { "content-type": "application/json" }, body: JSON.stringify(body), cache: "no-store" };
  const response = await fetch(`api/${path}`, options).catch(() => null), answer = await response?.json().catch(() => null);
  if (!answer && response?.status !== 500) throw new ServerGone("The server didn't answer.");
  if (!response.ok) throw new Error(answer?.error ?? "The server failed. Its terminal shows why.");
  return answer;
}

function queryFor(label, fields) {
  return new URLSearchParams(label ? { ...fields, class: label.name } : fields);
}

function sleep(milliseconds) {
  return new Promise(done => setTimeout(done, milliseconds));
}

function say(text) {
  Object.assign(byId("message"), { textContent: text, hidden: false });
  clearTimeout(say.timer);
  say.timer = setTimeout(() => byId("message").hidden = true, MESSAGE_MS);
}

function report(error) {
  if (error instanceof ServerGone) byId("gone").hidden = false;
  else say(error.message);
}

// Returns a function that runs `task` once at a time. Calls that come meanwhile become one more run.
function coalesced(task) {
  let isRunning = false, isWanted = false;
  return async () => {
    isWanted = true;
    if (isRunning) return;
    for (isRunning = true; isWanted;) {
      isWanted = false;
      await task().catch(report);
    }
    isRunning = false;
  };
}

class ServedFolder {
  #frames = new Map();
  #changes = Promise.resolve();
  #unanswered = 0;
  #hasFailed = false;
  #epoch = 0; // Counts the server's states. A frame that was fetched in an earlier one is stale.
  state = null;
  labels = [];
  classRowHeight = 88; // With room for the quality, so that no slider moves when that becomes known.

  modes = {
    all: this.#pictures("Pictures", "all"),
    unfinished: this.#pictures("To do", "unfinished"),
    finished: this.#pictures("Finished", "finished"),
    teaching: this.#crops("Teach most", "next", TEACHING_CROPS),
    surest: { ...this.#crops("Surest", "finds", SUREST_CROPS), needsLabel: true, isOffered: () => Boolean(view.label) },
  };

  #pictures(title, show) {
    const list = label => request("GET", `ids?${queryFor(label, { show })}`)
      .then(({ ids }) => ids.map(id => this.#frame(id)), report);
    return { title, kind: cards, list };
  }

  #crops(title, path, limit) {
    const objectOf = ({ picture, name, width, height, ...box }) =>
      this.#object(Object.assign(this.#frame(picture), { name, width, height }), { ...box, state: "suggested" });
    const list = label => request("GET", `${path}?${queryFor(label, { limit })}`)
      .then(({ finds }) => finds.flatMap(objectOf), report);
    return { title, kind: crops, list };
  }

  #frame(id) {
    if (!this.#frames.has(id)) {
      const large = `api/pictures/${id}/image`, thumbnail = `${large}?size=${THUMBNAIL_PIXELS}`;
      this.#frames.set(id, { id, name: "", width: 0, height: 0, objects: [], boxes: [], answers: 0, thumbnail, large });
    }
    return this.#frames.get(id);
  }

  // In a list, which is empty if the class has just gone.
  #object(frame, { class: name, box, score, state }) {
    const label = this.labels.find(other => other.name === name);
    return label ? [{ frame, label, box, score, state }] : [];
  }

  async start() {
    byId("more").onclick = () => choose(view.mode);
    addEventListener("beforeunload", event => this.#unanswered && event.preventDefault());
    // A browser has only six connections to a server, so a hidden tab gives up its own.
    const untilShown = () => new Promise(done => document.addEventListener("visibilitychange", done, { once: true }));
    for (let isFirst = true; ;) {
      try {
        const isFollowing = this.state && byId("gone").hidden;
        const state = await request("GET", isFollowing ? `state?after=${this.state.version}` : "state");
        if (!isFollowing) this.#onConnected();
        this.#takeState(state);
        if (isFirst) await openPage();
        isFirst = false;
        if (document.hidden) await untilShown();
      } catch (error) {
        report(error);
        await sleep(RETRY_MS);
      }
    }
  }

  #onConnected() {
    byId("gone").hidden = true;
    for (const image of document.querySelectorAll("image.missing")) {
      image.classList.remove("missing");
      image.setAttribute("href", image.getAttribute("href"));
    }
  }

  onMissingPicture(image) {
    image.classList.add("missing");
  }

  #takeState(state) {
    const earlier = this.state;
    if (earlier?.run === state.run && earlier.version > state.version) return;
    this.state = state;
    if (earlier?.run !== state.run || earlier.version !== state.version) this.#epoch++;
    const known = new Map(this.labels.map(label => [label.name, label]));
    this.labels = state.classes.map(told => {
      const label = Object.assign(known.get(told.name) ?? { scale: THRESHOLD_SCALE }, told);
      return Object.assign(label, { threshold: label.wantedThreshold ?? told.conf });
    });
    if (view.label && !this.labels.includes(view.label)) showAllClasses();
    if (earlier) this.#extendList();
    refresh();
  }

  // Pictures that join the list go to its end, and those that leave it stay, so that nothing moves under the pointer.
  #extendList = coalesced(async () => {
    const { mode, label, items } = view, { kind, list } = this.modes[mode];
    if (kind === crops ? items.length : mode === "all" && !label && items.length === this.state.total) return;
    const listed = new Set(items), now = await list(label);
    for (const item of now ?? []) if (!listed.has(item)) items.push(item);
    refresh();
    await sleep(RELIST_MS);
  });

  // What is in view is kept up to date. Asking for a picture also puts it first in the network's queue.
  onViewChanged = coalesced(async () => {
    const items = viewer.isOpen ? [viewer.frame, ...viewer.neighbours] : gallery.inView, epoch = this.#epoch;
    const inView = [...new Set(items.map(item => item.frame ?? item))];
    const stale = inView.filter(frame => frame.epoch !== epoch && !this.#isHeld(frame)).slice(0, MAX_PICTURES_AT_ONCE);
    if (!stale.length || !byId("gone").hidden) return;
    const answers = new Map(stale.map(frame => [frame, frame.answers]));
    const { pictures } = await request("GET", `pictures?ids=${stale.map(({ id }) => id)}`);
    for (const frame of stale) {
      // An edit's answer that came meanwhile is newer.
      if (frame.answers !== answers.get(frame) || this.#isHeld(frame)) continue;
      frame.epoch = epoch;
      const picture = pictures.find(({ id }) => id === frame.id);
      if (picture) this.#takePicture(picture);
    }
    refresh();
  });

  #isHeld(frame) {
    return viewer.isPressed && viewer.frame === frame;
  }

  #takePicture(picture) {
    const frame = Object.assign(this.#frame(picture.id), picture);
    frame.objects = picture.boxes.flatMap(box => this.#object(frame, box));
    viewer.tool.onNewObjects(frame);
    return frame;
  }

  // Changes go one at a time and in order. Each is "Saved" only once the server has answered.
  #change(send) {
    this.#unanswered++;
    this.#showSaving();
    const answer = this.#changes.then(send);
    this.#changes = answer.then(() => false, () => true).then(hasFailed => {
      this.#hasFailed ||= hasFailed;
      this.#unanswered--;
      this.#showSaving();
      if (!this.#unanswered) this.#hasFailed = false;
      refresh();
    });
    return answer;
  }

  #showSaving() {
    const state = this.#hasFailed ? "failed" : this.#unanswered ? "saving" : "saved";
    byId("saving").dataset.state = state;
    setText(byId("saving"), { failed: "Not saved", saving: "Saving…", saved: "Saved" }[state]);
  }

  // It promises the frame that changed, or nothing after a failure, which it reports.
  #changePicture(path, body) {
    return this.#change(async () => {
      const frame = this.#takePicture((await request("POST", path, body())).picture);
      frame.answers++;
      return frame;
    }).catch(report);
  }

  edit(frame, action, object, fields = {}) {
    const target = object && { class: object.label.name, box: object.box, score: object.score, state: object.state };
    // `seen` is read when the edit's turn comes, so that it has the effect of those before it.
    return this.#changePicture(`pictures/${frame.id}/edits`, () => ({ action, target, seen: frame.boxes, ...fields }));
  }

  // The suggestions are left out of what was seen, so they don't become labels.
  finishWithOwn(frame) {
    const body = () => ({ action: "finish", seen: frame.boxes.filter(({ state }) => state !== "suggested") });
    return this.#changePicture(`pictures/${frame.id}/edits`, body);
  }

  // `direction` is "undo" or "redo".
  rewind(direction) {
    return this.#changePicture(direction, () => ({}));
  }

  changeClasses(method, body) {
    return this.#change(async () => this.#takeState(await request(method, "classes", body)));
  }

  async export(formats, onlyFinished) {
    await this.#changes;
    this.#takeState(await request("POST", "export", { formats, only_finished: onlyFinished }));
  }

  setThreshold(label, value) {
    label.threshold = label.wantedThreshold = value;
    refresh();
    this.#sendThresholds();
  }

  #sendThresholds = coalesced(async () => {
    for (const label of this.labels.filter(({ wantedThreshold }) => wantedThreshold)) {
      const conf = label.wantedThreshold;
      await this.changeClasses("PATCH", { name: label.name, conf }).catch(report);
      if (label.wantedThreshold === conf) Object.assign(label, { wantedThreshold: null, threshold: label.conf });
    }
  });

  // Shows the server's state, and returns what the page says of the view.
  update() {
    const { title, model, total, scored, finished, failed, teaching, problem, can_undo, can_redo } = this.state;
    const isLooking = this.labels.length > 0 && scored < total;
    const work = isLooking ? `Looking: ${share(scored, total)}` : teaching ? "Learning…" : model;
    showTitles(title, `${share(finished, total)} finished · ${work}${failed ? ` · ${counted(failed, "unreadable")}` : ""}`);
    Object.assign(byId("progress"), { hidden: !isLooking, max: total || 1, value: scored });
    Object.assign(byId("problem"), { hidden: !problem, textContent: problem });
    document.querySelector("[data-key=u]").disabled = !can_undo;
    document.querySelector("[data-key=y]").disabled = !can_redo;
    showExport(this.state);

    const { mode, items } = view, hasCrops = this.modes[mode].kind === crops;
    const judged = hasCrops && items.filter(item => this.current(item).state !== "suggested").length;
    byId("more").hidden = !hasCrops;
    byId("more").classList.toggle("primary", judged === items.length);
    const shown = !this.labels.length ? "Type a class to begin"
      : hasCrops ? `${share(judged, items.length)} judged` : counted(items.length, "picture", "pictures");
    const nothing = hasCrops ? "There is nothing to judge yet. Add a class, or draw a box around one of its objects."
      : view.label ? "No picture here has this class. Lower its threshold, or draw a box around one of its objects."
      : mode === "finished" ? "No picture is finished yet. Open one, correct its boxes, and press Finish."
      : mode === "unfinished" ? "Every picture is finished." : "There are no pictures.";
    return { labels: this.labels, shown, nothing };
  }

  // In the viewer, the list is not changed under the person.
  chooseClass(label) {
    viewer.tool.label = label;
    if (viewer.isOpen) viewer.choose(null);
    else label === view.label ? showAllClasses() : choose(view.mode, label);
  }

  classAction(label) {
    return { textContent: "Edit", ariaLabel: `Edit ${label.name}`, onclick: () => editClass(label) };
  }

  describeClass({ accepted, suggested, rejected, quality }) {
    const count = countsText({ yours: accepted, suggested, rejected }) || "None found. Draw one to teach it.";
    if (!quality) return { count, quality: "" };
    const percent = part => `${Math.round(part * 100)}%`, { precision, recall, objects, pictures } = quality;
    return {
      count,
      quality: `Finds ${percent(recall)}${precision === null ? "" : `, and ${percent(precision)} of its boxes are right`}`,
      qualityMethod: `Cross-validated on ${counted(objects, "object", "objects")} in ${counted(pictures, "finished picture", "finished pictures")}`,
    };
  }

  describeFrame({ error, finished, ready, truncated }, objects, isBrief) {
    if (error) return { text: "Unreadable", state: "failed" };
    if (finished) return { text: "✓ Finished", state: "finished" };
    const text = countsText({ yours: countOf(objects, "accepted"), suggested: countOf(objects, "suggested") });
    if (!text && !ready && this.labels.length) return { text: "Looking…" };
    if (isBrief) return { text: text.split(" · ")[0] };
    const hint = !this.labels.length ? "Type a class first." : truncated ? "It reached --max-det." : "Drag to draw a box.";
    return { text: text ? `${text}. ${hint}` : hint };
  }

  // A crop of "Teach most" stays as it was offered until a person has judged it.
  current(find) {
    const object = successorOf(find);
    return object && object.state !== "suggested" ? object : find;
  }

  // Tab passes these by, because the cell itself takes their keys.
  cropButtons() {
    return [["a", "✓", "Accept"], ["r", "✕", "Reject"], ["l", "…", "Relabel"]].map(([key, textContent, name]) => {
      const title = `${name} (${key.toUpperCase()})`;
      const button = html("button", { textContent, title, ariaLabel: name, className: name.toLowerCase(), tabIndex: -1 });
      button.dataset.key = key;
      return button;
    });
  }
}

const folder = new ServedFolder();
