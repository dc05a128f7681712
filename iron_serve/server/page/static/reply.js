// One reply: its folded reasoning, its answer and its rates.

import { copyButton, element } from "./dom.js";
import { MarkdownView } from "./markdown.js";

export class Reply {
  #reasoning = new MarkdownView();
  #answer = new MarkdownView();
  #summary = element("summary", {}, ["Thinking…"]);
  #fold = element("details", { hidden: true }, [this.#summary, this.#reasoning.element]);
  #rates = element("span", { className: "rates" }, ["Reading…"]);
  #footer = element("div", { className: "footer" }, [this.#rates]);
  #sentAt = performance.now();
  #firstAt;
  #lastAt;
  #thoughtUntil;
  #tokens = 0; // one for each chunk, until the server gives the true count
  #usage;
  #ending;

  element = element("article", { className: "assistant", ariaLabel: "Reply", ariaBusy: "true" }, [
    this.#fold,
    this.#answer.element,
    this.#footer,
  ]);

  get isEmpty() {
    return !this.#answer.text && !this.#reasoning.text;
  }

  get message() {
    return { role: "assistant", content: this.#answer.text };
  }

  take({ choices: [choice], usage }) {
    const { content, reasoning_content: reasoning } = choice?.delta ?? {};
    if (content || reasoning) {
      this.#lastAt = performance.now();
      this.#firstAt ??= this.#lastAt;
      this.#tokens += 1;
    }
    if (reasoning) {
      this.#fold.hidden = false;
      this.#thoughtUntil = this.#lastAt;
      this.#reasoning.append(reasoning);
    }
    if (content) {
      this.#endThought();
      this.#answer.append(content);
    }
    if (choice?.finish_reason === "length") this.#ending = "The context is full";
    if (usage) [this.#usage, this.#tokens] = [usage, usage.completion_tokens];
    if (this.#tokens) this.#showRates();
  }

  async finish(ending) {
    this.#ending ??= ending;
    this.#endThought();
    this.#showRates();
    await Promise.all([this.#reasoning.finish(), this.#answer.finish()]);
    if (this.#answer.text) this.#footer.append(copyButton("reply", () => this.#answer.text));
    this.element.ariaBusy = "false";
  }

  #endThought() {
    if (this.#thoughtUntil) this.#summary.textContent = `Thought for ${seconds(this.#thoughtUntil - this.#firstAt)}`;
  }

  #showRates() {
    const writing = this.#lastAt - this.#firstAt;
    const cached = this.#usage?.prompt_tokens_details.cached_tokens;
    this.#rates.textContent = [
      this.#ending,
      writing > 0 && `${((1000 * (this.#tokens - 1)) / writing).toFixed(1)} tok/s`,
      `${this.#tokens} ${this.#tokens === 1 ? "token" : "tokens"}`,
      this.#firstAt && `first after ${seconds(this.#firstAt - this.#sentAt)}`,
      this.#usage && `prompt ${this.#usage.prompt_tokens}${cached ? ` (${cached} cached)` : ""}`,
    ]
      .filter(Boolean)
      .join(" · ");
  }
}

const seconds = (milliseconds) => `${(milliseconds / 1000).toFixed(milliseconds < 1000 ? 2 : 1)} s`;
