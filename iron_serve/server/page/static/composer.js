// The message being written, with its attachments.

import { readAttachment } from "./attachments.js";
import { byId, element } from "./dom.js";

export class Composer {
  mostBodyBytes = Infinity;
  #box = byId("message");
  #attachments = [];
  #onError;

  constructor(onSend, onError) {
    this.#onError = onError;
    byId("composer").onsubmit = (event) => {
      event.preventDefault();
      if (this.#box.value.trim() || this.#attachments.length) onSend();
    };
    this.#box.onkeydown = (event) => {
      if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
      event.preventDefault();
      byId("composer").requestSubmit();
    };
    this.#box.oninput = () => this.#fit();
    this.#box.onpaste = ({ clipboardData }) => {
      // Office programs put a picture of copied text beside the text.
      if (!clipboardData.types.includes("text/rtf")) this.#attach(clipboardData.files);
    };
    byId("attach").onclick = () => byId("files").click();
    byId("files").onchange = ({ target }) => {
      this.#attach(target.files);
      target.value = "";
    };
    document.ondragover = document.ondrop = (event) => {
      if (!event.dataTransfer.types.includes("Files")) return;
      event.preventDefault();
      if (event.type === "drop") this.#attach(event.dataTransfer.files);
    };
  }

  take() {
    const draft = { text: this.#box.value, attachments: this.#attachments };
    this.#show("", []);
    return draft;
  }

  putBack({ text, attachments }) {
    this.#show([text, this.#box.value].filter(Boolean).join("\n"), [...attachments, ...this.#attachments]);
  }

  focus() {
    this.#box.focus();
  }

  async #attach([...files]) {
    if (files.length) this.#onError("");
    for (const file of files) {
      try {
        const attachment = await readAttachment(file, this.mostBodyBytes);
        this.#show(this.#box.value, [...this.#attachments, attachment]);
      } catch (error) {
        this.#onError(error.message);
      }
    }
  }

  #show(text, attachments) {
    this.#box.value = text;
    this.#attachments = attachments;
    byId("attachments").replaceChildren(...attachments.map((attachment) => this.#chip(attachment)));
    this.#fit();
    this.focus();
  }

  #chip(attachment) {
    const onclick = () => this.#show(this.#box.value, this.#attachments.filter((other) => other !== attachment));
    const remove = element("button", { type: "button", ariaLabel: `Remove ${attachment.name}`, onclick }, ["×"]);
    return element("li", {}, [attachment.preview(), remove]);
  }

  #fit() {
    this.#box.style.height = "auto";
    this.#box.style.height = `${this.#box.scrollHeight}px`;
  }
}
