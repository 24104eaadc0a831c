// Small helpers for elements. Names enter the page only as text.

const DOUBLE_CLICK_MS = 500, DOUBLE_CLICK_PIXELS = 24;

const byId = id => document.getElementById(id);

function html(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

function svg(tag, attributes = {}) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  return element;
}

// Only a change is written, so that a screen reader doesn't repeat it and a selection stays.
function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

function coloured(element, label) {
  element.style.setProperty("--class-colour", label.colour);
  element.style.setProperty("--class-ink", label.ink);
  return element;
}

function classChip(label, properties = {}) {
  return coloured(html("button", { className: "chip name", textContent: label.name, ...properties }), label);
}

function counted(number, word, plural = word) {
  return `${number.toLocaleString("en")} ${number === 1 ? word : plural}`;
}

function share(part, whole) {
  return `${part.toLocaleString("en")} of ${whole.toLocaleString("en")}`;
}

function clamp(value, least, most) {
  return Math.max(Math.min(value, most), least);
}

// The name of a key that is pressed as a command, such as "a", "PageDown" or "Shift+ArrowUp".
function commandOf({ key, shiftKey, ctrlKey, metaKey, altKey, target }) {
  if (!key || target.matches("textarea, input:not([type=range])") || target.closest("dialog")) return null;
  if (ctrlKey || metaKey) return { z: shiftKey ? "y" : "u", y: "y" }[key.toLowerCase()] ?? null;
  if (key.length === 1) return altKey ? null : key.toLowerCase();
  if (target.matches("input") && key !== "Escape") return null; // A slider has its own use for the arrows.
  return altKey ? `Alt+${key}` : shiftKey ? `Shift+${key}` : key;
}

// If a click changes what lies under the pointer, the second half of a double click must not land on that.
function ignoreSecondClick({ detail, clientX, clientY }) {
  if (!detail) return; // It came from the keyboard.
  const signal = AbortSignal.timeout(DOUBLE_CLICK_MS);
  for (const type of ["pointerdown", "mousedown", "click"]) {
    addEventListener(type, event => {
      if (Math.hypot(event.clientX - clientX, event.clientY - clientY) > DOUBLE_CLICK_PIXELS) return;
      if (type === "click" && !event.detail) return;
      event.preventDefault();
      event.stopPropagation();
    }, { capture: true, signal });
  }
}
