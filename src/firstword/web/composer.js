"use strict";

const MOST_IMAGE_BYTES = 32 << 20;
const SERVED_TYPES = ["image/png", "image/jpeg", "image/webp", "image/gif"];

/** Copies a file that the browser can show as an image. A rare format becomes a PNG. */
async function imageOf(file) {
  const tooLarge = new Error(`${file.name} is larger than ${MOST_IMAGE_BYTES >> 20} MiB.`);
  if (file.size > MOST_IMAGE_BYTES) throw tooLarge;
  const bitmap = await createImageBitmap(file).catch(() => null);
  if (!bitmap) throw new Error(`${file.name} is not an image. Use PNG, JPEG, WebP or GIF.`);
  let blob;
  if (SERVED_TYPES.includes(file.type)) {
    blob = new Blob([await file.arrayBuffer()], { type: file.type });
  } else {
    const canvas = new OffscreenCanvas(bitmap.width, bitmap.height);
    canvas.getContext("2d").drawImage(bitmap, 0, 0);
    blob = await canvas.convertToBlob();
  }
  bitmap.close();
  if (blob.size > MOST_IMAGE_BYTES) throw tooLarge;
  return { name: file.name, blob };
}

function thumbnail({ name, blob }) {
  const src = URL.createObjectURL(blob);
  return h("img", { src, alt: name, title: name, onload: () => URL.revokeObjectURL(src) });
}

/** Gives an image as a part of a message in OpenAI's format. */
function imagePart({ blob }) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve({ type: "image_url", image_url: { url: reader.result } });
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(blob);
  });
}

/** The message that is being written: its text, and images that were chosen, pasted or dropped. */
class Composer {
  box = byId("prompt");
  images = [];

  constructor() {
    remember(this.box, "draft");
    // Each change of the images waits for this, and so does sending.
    this.ready = shelf.get("attached").then((images) => this.setImages(images ?? []));
    const picker = byId("files");
    byId("attach").addEventListener("click", () => picker.click());
    picker.addEventListener("change", () => {
      this.attach([...picker.files]);
      picker.value = "";
    });
    document.addEventListener("paste", (event) => {
      const { files, types } = event.clipboardData;
      // An office program offers a picture of the copied text beside the text itself.
      if (!files.length || (types.includes("text/plain") && types.includes("text/html"))) return;
      event.preventDefault();
      this.attach([...files]);
    });
    for (const type of ["dragover", "dragleave", "drop"]) {
      document.addEventListener(type, (event) => {
        if (!event.dataTransfer.types.includes("Files")) return;
        event.preventDefault();
        this.box.classList.toggle("dropping", type === "dragover");
        if (type === "drop") this.attach([...event.dataTransfer.files]);
      });
    }
  }

  attach(files) {
    this.ready = this.ready.then(async () => {
      const [added, problems] = [[], []];
      for (const file of files) {
        try {
          added.push(await imageOf(file));
        } catch (error) {
          problems.push(error.message);
        }
      }
      this.setImages([...this.images, ...added]);
      byId("rejected").textContent = problems.join(" ");
      this.box.focus();
    });
  }

  setImages(images) {
    this.images = images;
    shelf.set("attached", images);
    const remove = (image) => {
      this.setImages(this.images.filter((other) => other !== image));
      this.box.focus();
    };
    const removable = (image) => {
      const label = { "aria-label": `Remove ${image.name}`, title: "Remove" };
      const button = h("button", { type: "button", ...label, onclick: () => remove(image) }, "×");
      return h("span", {}, thumbnail(image), button);
    };
    byId("attached").replaceChildren(...images.map(removable));
    byId("rejected").textContent = "";
  }

  get isEmpty() {
    return !this.box.value.trim() && !this.images.length;
  }

  get message() {
    return { text: this.box.value, images: this.images };
  }

  set message({ text = "", images = [] }) {
    this.box.value = text;
    this.box.dispatchEvent(new Event("input"));
    this.setImages(images);
  }
}
