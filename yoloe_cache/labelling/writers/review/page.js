// The gallery's views and the keys. All data comes from `folder`, which written.js or served.js defines.
//
// The folder's `modes` each have a `title`, a `kind` of cell, and `list(label)`, which gives or promises the items.

const classList = new Grid(byId("classes"));
const gallery = new Grid(byId("gallery"), () => folder.onViewChanged?.());
const viewer = new Viewer();
// `label` is the class that is shown alone, and `cut` the index of the first crop under its threshold.
const view = { mode: "all", label: null, items: [], cut: -1, turn: 0 };

async function choose(mode, label = view.label) {
  const turn = ++view.turn, items = await folder.modes[mode].list(label);
  if (!items || turn !== view.turn) return;
  if (viewer.isOpen) viewer.close();
  Object.assign(view, { mode, label, items });
  byId("gallery").scrollTop = 0;
  rememberPlace();
  refresh();
}

function showAllClasses() {
  choose(folder.modes[view.mode].needsLabel ? "all" : view.mode, null);
}

function isInView(object) {
  return (!view.label || object.label === view.label) && isDrawn(object);
}

function openViewer(item) {
  viewer.open(view.items, view.items.indexOf(item));
}

function refresh() {
  const { labels, shown, nothing } = folder.update(), { label } = view;
  for (const button of byId("modes").children) {
    button.ariaPressed = button.value === view.mode;
    button.hidden = folder.modes[button.value].isOffered?.() === false;
  }
  byId("filter").hidden = !label;
  if (label) setText(coloured(byId("filter"), label), label.name);
  setText(byId("shown"), shown);
  setText(byId("nothing"), nothing);
  byId("nothing").hidden = view.items.length > 0;
  classList.show(labels, classRows);
  gallery.show(view.items, folder.modes[view.mode].kind);
  if (viewer.isOpen) viewer.draw();
}

function showTitles(title, subtitle) {
  setText(byId("title"), title);
  setText(byId("subtitle"), subtitle);
  document.title = `${title} · yoloe-cache`;
}

// The history's entry outlasts a reload.
function rememberPlace() {
  history.replaceState({ mode: view.mode, label: view.label?.name, viewed: viewer.isOpen && viewer.frame.id }, "");
}

async function openPage() {
  byId("modes").append(...Object.entries(folder.modes).map(([value, { title }]) =>
    html("button", { value, textContent: title, onclick: () => choose(value) })));
  const place = history.state ?? {}, label = folder.labels.find(({ name }) => name === place.label) ?? null;
  await choose(place.mode in folder.modes && (label || !place.label) ? place.mode : "all", label);
  const viewed = view.items.find(item => (item.frame ?? item).id === place.viewed);
  if (viewed) openViewer(viewed);
  else if (!folder.labels.length) byId("search")?.focus(); // Or the first class's letters would be shortcuts.
}

// Tells whether the key has a use here.
function press(key, event) {
  if (viewer.tool?.press(key, event)) return true;
  if (viewer.isOpen) {
    viewer.actions[key]?.();
    return key in viewer.actions;
  }
  if ((key === "Enter" || key === " ") && event.target.matches(".cell")) {
    openViewer(gallery.current);
    return true;
  }
  return (key.startsWith("Arrow") || !byId("classes").contains(event.target)) && gallery.navigate(key);
}

addEventListener("keydown", event => {
  const key = commandOf(event);
  if (key && press(key, event)) event.preventDefault();
});
addEventListener("click", event => {
  const key = event.target.closest("[data-key]")?.dataset.key;
  if (["Close", "f", "m"].includes(key)) ignoreSecondClick(event);
  if (key) press(key, event);
  // Otherwise Enter would press this button again, or the keys would be lost once it is disabled.
  if (key && event.detail && viewer.isOpen && !document.querySelector("dialog[open]")) byId("viewer").focus();
});
addEventListener("popstate", () => viewer.isOpen && viewer.close());
byId("filter").onclick = showAllClasses;
