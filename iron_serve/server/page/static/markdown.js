// Show Markdown as it streams. The server parses it, and is sent only the blocks that can still change.

import { json } from "./api.js";
import { copyButton, element } from "./dom.js";

const TAGS = new Set("p h1 h2 h3 h4 h5 h6 ul ol li blockquote hr br em strong s code span table thead tbody tr th td".split(" "));
const LEAST_PAUSE_MS = 80;
const PAUSE_PER_CHARACTER_MS = 0.05; // so that a long block takes no larger share of the server's time
const BATCH = 8192; // new characters in one request

export class MarkdownView {
  element = element("div", { className: "markdown", dir: "auto" });
  text = "";
  #sent = 0; // how much of the text
  #rest = ""; // the end of that, which has not settled
  #unsettled = []; // the nodes that show it
  #growing = true;
  #complete = false;
  #drawing = null;

  append(text) {
    this.text += text;
    this.#drawing ??= this.#catchUp();
  }

  async finish() {
    this.#growing = false;
    if (this.text) await (this.#drawing ??= this.#catchUp());
  }

  async #catchUp() {
    for (;;) {
      await this.#draw();
      if (this.#growing) {
        const pause = Math.max(LEAST_PAUSE_MS, this.#rest.length * PAUSE_PER_CHARACTER_MS);
        await new Promise((resolve) => setTimeout(resolve, pause));
      }
      if (this.#growing ? this.#sent === this.text.length : this.#complete) break;
    }
    this.#drawing = null;
  }

  async #draw() {
    const fresh = this.text.slice(this.#sent, this.#sent + BATCH).replace(/[\ud800-\udbff]$/, "");
    const text = this.#rest + fresh;
    this.#sent += fresh.length;
    this.#complete = !this.#growing && this.#sent === this.text.length;
    // If the server is gone or the block is too long for it, the text is still shown.
    const plain = { settled: [], unsettled: [["p", { class: "plain" }, [text]]], rest: text };
    const drawn = await json("page/markdown", { text, growing: !this.#complete }).catch(() => plain);
    for (const node of this.#unsettled) node.remove();
    this.#rest = drawn.rest;
    this.#unsettled = drawn.unsettled.map(build);
    for (const node of [...drawn.settled.map(build), ...this.#unsettled]) this.element.append(node);
  }
}

function build(node) {
  if (typeof node === "string") return document.createTextNode(node);
  const [tag, attributes, children] = [node[0], node[1], node[2].map(build)];
  if (tag === "pre") return codeBlock(attributes.lang, children);
  if (tag === "a" && /^(https?|mailto):/i.test(attributes.href)) {
    return element("a", { href: attributes.href, title: attributes.href, target: "_blank", rel: "noreferrer" }, children);
  }
  const made = element(TAGS.has(tag) ? tag : "span", {}, children);
  for (const name of ["class", "start"]) if (name in attributes) made.setAttribute(name, attributes[name]);
  return made;
}

function codeBlock(language, children) {
  const code = element("code", {}, children);
  const caption = element("figcaption", {}, [element("span", {}, [language]), copyButton("code", () => code.textContent)]);
  return element("figure", { dir: "ltr" }, [caption, element("pre", {}, [code])]);
}
