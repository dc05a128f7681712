// The conversation, and the page around it.

import { chatChunks, json } from "./api.js";
import { Composer } from "./composer.js";
import { byId, element } from "./dom.js";
import { Reply } from "./reply.js";

const RETRY_MS = 1000;

const showError = (message) => (byId("error").textContent = message);
const composer = new Composer(send, showError);
let messages = [];
let replying = null; // the AbortController of the reply in progress
let described = false;
let following = true; // whether the view keeps to the end of the conversation

async function send() {
  if (replying) return;
  const [draft, reply, history] = [composer.take(), new Reply(), messages];
  const [message, shown] = [userMessage(draft), userArticle(draft)];
  const request = { messages: [...history, message], thinking: byId("thinking").checked };
  let ending;
  setReplying(new AbortController());
  showError("");
  following = true;
  byId("log").append(shown, reply.element);
  try {
    for await (const chunk of chatChunks(request, replying.signal)) reply.take(chunk);
  } catch (error) {
    ending = replying.signal.aborted ? "Stopped" : "Cut short";
    if (!replying.signal.aborted) showError(error.message);
  }
  if (!ending || !reply.isEmpty) {
    history.push(message, reply.message);
  } else if (history === messages) {
    // Otherwise a message that the server refuses would spoil every later request.
    shown.remove();
    reply.element.remove();
    composer.putBack(draft);
  }
  setReplying(null);
  reply.finish(ending);
  if (!described && !ending) describeServer();
}

function userMessage({ text, attachments }) {
  const parts = [...attachments.map(({ part }) => part), ...(text ? [{ type: "text", text }] : [])];
  return { role: "user", content: attachments.length ? parts : text };
}

function userArticle({ text, attachments }) {
  const children = [...attachments.map(({ preview }) => preview()), element("p", { dir: "auto" }, [text])];
  return element("article", { className: "user", ariaLabel: "You" }, children);
}

function setReplying(controller) {
  if (document.activeElement === byId("stop")) composer.focus();
  replying = controller;
  byId("stop").hidden = !controller;
  byId("send").hidden = Boolean(controller);
}

function startAfresh() {
  replying?.abort();
  messages = [];
  byId("log").replaceChildren();
  showError("");
  composer.focus();
}

async function describeServer() {
  try {
    const about = await json("page/about");
    const { device } = await json("health");
    byId("model").textContent = about.model;
    byId("device").textContent = byId("device").title = device ? `Running on ${device}` : "Ready";
    byId("thinking-switch").hidden = !about.can_think;
    composer.mostBodyBytes = about.most_body_bytes;
    described = true;
  } catch (error) {
    byId("device").textContent = error.message;
    if (error.status !== 401) setTimeout(describeServer, RETRY_MS);
  }
}

function followTheEnd() {
  const scroller = byId("scroller");
  let lastTop = 0;
  scroller.onscroll = () => {
    const atEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 8;
    following = atEnd || (following && scroller.scrollTop >= lastTop);
    lastTop = scroller.scrollTop;
  };
  // Whoever unfolds reasoning wants to read it from the start.
  scroller.addEventListener("click", ({ target }) => (following &&= Boolean(replying) || !target.closest("summary")));
  new ResizeObserver(() => following && (scroller.scrollTop = scroller.scrollHeight)).observe(byId("log"));
}

function offerThemes() {
  const { style } = document.documentElement;
  style.colorScheme = localStorage.getItem("theme") ?? "";
  byId("theme").onclick = () => {
    const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
    const chosen = (style.colorScheme || system) === "dark" ? "light" : "dark";
    style.colorScheme = chosen === system ? "" : chosen;
    localStorage.setItem("theme", style.colorScheme);
  };
}

byId("address").textContent = new URL("v1", location).href;
byId("new").onclick = startAfresh;
byId("stop").onclick = () => replying?.abort();
document.onkeydown = ({ key, isComposing }) => {
  if (key === "Escape" && !isComposing) replying?.abort();
};
offerThemes();
followTheEnd();
describeServer();
