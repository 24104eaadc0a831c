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

function share(part, whole) {
  return `${part.toLocaleString("en")} of ${whole.toLocaleString("en")}`;
}

// The name of a key that is pressed as a command, such as "a", "PageDown" or "Shift+ArrowUp".
function commandOf({ key, shiftKey, ctrlKey, metaKey, altKey, target }) {
  if (altKey || target.matches("textarea, input[type=search]")) return null;
  if (ctrlKey || metaKey) return key === "z" ? "u" : null;
  return key.length === 1 ? key.toLowerCase() : shiftKey ? `Shift+${key}` : key;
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
