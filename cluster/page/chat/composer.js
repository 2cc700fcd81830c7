// The box in which a message is written, or edited.

import { fromTemplate } from "../dom.js";

const dataUrlOf = (file) =>
  new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(file);
  });

export class Composer {
  #images = [];
  #attaching = Promise.resolve();
  #sending = false;

  /** It keeps what it holds unless `send({ text, images })` succeeds. */
  constructor(send) {
    [this.node, this.parts] = fromTemplate("composer");
    const { text, files, attach } = this.parts;
    this.node.addEventListener("submit", (event) => {
      event.preventDefault();
      this.#submit(send);
    });
    text.addEventListener("input", () => this.fit());
    text.addEventListener("keydown", (event) => {
      // A touch keyboard has no Shift+Enter. Safari marks the Enter that ends a composition by 229.
      const sends = event.ctrlKey || event.metaKey || !matchMedia("(pointer: coarse)").matches;
      const composing = event.isComposing || event.keyCode === 229;
      if (event.key === "Enter" && sends && !event.shiftKey && !composing) {
        event.preventDefault();
        this.node.requestSubmit();
      }
    });
    text.addEventListener("paste", (event) => {
      const { types, files } = event.clipboardData;
      // Office programs put a picture of the text beside it.
      if (!files.length || (types.includes("text/plain") && types.includes("text/html"))) return;
      event.preventDefault();
      this.attach(files);
    });
    attach.addEventListener("click", () => files.click());
    files.addEventListener("change", () => {
      this.attach(files.files);
      files.value = "";
    });
  }

  set({ text, images }) {
    this.parts.text.value = text;
    this.parts.text.dispatchEvent(new Event("input"));
    this.#showImages(images);
  }

  fit() {
    const { text } = this.parts;
    text.style.height = "auto";
    if (text.scrollHeight) text.style.height = `${text.scrollHeight}px`;
  }

  /** As the files are: the server turns and scales them, as it does for any client. */
  attach([...files]) {
    const { error, files: chooser } = this.parts;
    error.textContent = "";
    for (const file of files) {
      this.#attaching = this.#attaching
        .then(async () => {
          if (!document.body.classList.contains("sees")) {
            throw new Error("This model takes no images or files.");
          }
          if (!chooser.accept.split(",").includes(file.type)) {
            throw new Error(`${file.name} is not a PNG, JPEG, WebP or GIF image.`);
          }
          const url = await dataUrlOf(file);
          this.#showImages([...this.#images, url]);
        })
        .catch(({ message }) => {
          error.textContent = message;
        });
    }
  }

  #showImages(images) {
    this.#images = images;
    const attachment = (url, place) => {
      const [node, parts] = fromTemplate("attachment");
      parts.image.src = url;
      parts.remove.addEventListener("click", () => {
        this.#showImages(images.toSpliced(place, 1));
        this.parts.text.focus();
      });
      return node;
    };
    this.parts.images.replaceChildren(...images.map(attachment));
  }

  async #submit(send) {
    const { text, error, send: button } = this.parts;
    if (this.#sending || button.hidden) return;
    this.#sending = true;
    try {
      await this.#attaching;
      const sent = { text: text.value, images: this.#images };
      if (!sent.text.trim() && !sent.images.length) return;
      await send(sent);
      error.textContent = "";
      // Storing takes a moment, in which more may have been typed.
      this.set({
        text: text.value.replace(sent.text, ""),
        images: this.#images.slice(sent.images.length),
      });
    } catch ({ message }) {
      error.textContent = message;
    } finally {
      this.#sending = false;
    }
  }
}
