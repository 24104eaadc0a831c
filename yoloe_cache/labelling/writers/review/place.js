// Where the person is on the page, so that a later visit starts there.

function rememberPlace() {
  const id = item => item && idOf(item);
  storage.set("place", {
    mode: view.mode,
    label: view.label?.name,
    suggested: view.mode === "suggested" ? view.objects.map(idOf) : [],
    search: byId("search").value,
    classesTop: classList.position,
    top: id(view.items[Math.floor(gallery.position)]),
    position: gallery.position,
    focused: id(byId("gallery").contains(document.activeElement) ? gallery.current : null),
    viewed: id(viewer.isOpen ? viewer.item : null),
  });
}

function restorePlace() {
  const place = storage.get("place"), label = [...labels.values()].find(({ name }) => name === place?.label);
  if (!place || (place.label && !label) || byId(`show-${place.mode}`).hidden) return choose("all");
  byId("search").value = place.search;
  choose(place.mode, label);
  if (place.mode === "suggested") {
    const shown = frames.filter(frame => place.suggested.some(id => id.startsWith(frame.id)));
    const objects = new Map(shown.flatMap(frame => frame.objects).map(one => [idOf(one), one]));
    if (place.suggested.every(id => objects.has(id))) view.objects = place.suggested.map(id => objects.get(id));
    refresh();
  }
  const [top, focused, viewed] = [place.top, place.focused, place.viewed].map(id =>
    id ? view.items.findIndex(item => id.startsWith((item.frame ?? item).id) && idOf(item) === id) : -1);
  classList.position = place.classesTop;
  gallery.position = top < 0 ? place.position : top + place.position % 1;
  if (focused >= 0) gallery.focus(focused, { scroll: false });
  if (viewed >= 0) viewer.open(view.items, viewed);
}

restorePlace();
addEventListener("pagehide", rememberPlace);
document.addEventListener("visibilitychange", () => document.hidden && rememberPlace());
