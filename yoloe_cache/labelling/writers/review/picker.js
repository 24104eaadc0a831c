// The dialog that asks for an object's class.

const MAX_PICKER_CLASSES = 100; // Typing finds the rest.

function pickLabel(labels, onPick) {
  const dialog = byId("picker"), search = byId("picker-search"), list = byId("picker-classes");
  search.oninput = () => {
    const sought = search.value.trim().toLowerCase(), isExact = ({ name }) => name.toLowerCase() === sought;
    const matching = labels.filter(({ name }) => name.toLowerCase().includes(sought));
    const shown = matching.sort((a, b) => isExact(b) - isExact(a)).slice(0, MAX_PICKER_CLASSES);
    list.replaceChildren(...shown.map(label => html("button", {
      className: "name",
      textContent: label.name,
      onclick(event) {
        ignoreSecondClick(event);
        dialog.close();
        onPick(label);
      },
    }, html("kbd", { textContent: numberedLabels.indexOf(label) + 1 || "", ariaHidden: true }))));
  };
  search.onkeydown = event => {
    if (event.key !== "Enter" || event.isComposing) return;
    event.preventDefault();
    list.firstChild?.click();
  };
  byId("picker-cancel").onclick = event => {
    ignoreSecondClick(event);
    dialog.close();
  };
  search.value = "";
  search.oninput();
  dialog.showModal();
}
