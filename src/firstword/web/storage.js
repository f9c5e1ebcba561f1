"use strict";

/** Keeps a field's value in this browser. It is written at once, so that no reload outruns it. */
function remember(field, name) {
  const save = () => {
    try {
      localStorage.setItem(`firstword.${name}`, field.value);
    } catch {
      localStorage.removeItem(`firstword.${name}`); // it is too long; an older one would mislead
    }
  };
  field.value = recall(name);
  field.addEventListener("input", save);
}

const recall = (name) => localStorage.getItem(`firstword.${name}`) ?? "";

/** Keeps what is too large for localStorage: the chat, and images. The page works without it. */
class Shelf {
  #database = this.#outcome(() => {
    const opening = indexedDB.open("firstword");
    opening.onupgradeneeded = () => opening.result.createObjectStore("shelf");
    return opening;
  });

  get(name) {
    return this.#use("readonly", (store) => store.get(name));
  }

  set(name, value) {
    return this.#use("readwrite", (store) => store.put(value, name));
  }

  async #use(mode, ask) {
    const database = await this.#database;
    return this.#outcome(() => ask(database.transaction("shelf", mode).objectStore("shelf")));
  }

  #outcome(start) {
    return new Promise((resolve, reject) => {
      const request = start();
      request.onsuccess = () => resolve(request.result);
      request.onerror = () => reject(request.error);
    }).catch((error) => console.warn("The browser does not keep this chat.", error));
  }
}

const shelf = new Shelf();
