// What the browser remembers of this page. All local files may share one store, so keys start with the address.

class PageStorage {
  #prefix = `yoloe-cache review 1 ${location.pathname.replace(/\/$/, "/index.html")} `;
  hasFailed = false;

  get(name) {
    try {
      return JSON.parse(localStorage.getItem(this.#prefix + name));
    } catch {
      return null;
    }
  }

  set(name, value) {
    try {
      localStorage.setItem(this.#prefix + name, JSON.stringify(value));
    } catch {
      this.hasFailed = true; // It is full, or switched off.
    }
  }

  namesStartingWith(start) {
    try {
      const keys = Object.keys(localStorage).filter(key => key.startsWith(this.#prefix + start));
      return keys.map(key => key.slice(this.#prefix.length));
    } catch {
      return [];
    }
  }

  onChangeInAnotherTab(listener) {
    addEventListener("storage", ({ key }) => {
      if (key?.startsWith(this.#prefix)) listener(key.slice(this.#prefix.length));
    });
  }
}
