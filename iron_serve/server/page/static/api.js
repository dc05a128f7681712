// Calls to the server, with its API key if it wants one.

import { byId } from "./dom.js";

let keyQuestion = null; // shared by all the calls that wait for the answer

export async function call(path, body, signal) {
  for (;;) {
    const key = sessionStorage.getItem("key");
    const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
    const request = { method: body ? "POST" : "GET", body: JSON.stringify(body), headers, signal };
    const response = await fetch(path, request).catch(lost);
    if (response.ok) return response;
    if (response.status === 401 && (await (keyQuestion ??= askForKey(key)))) continue;
    const reply = await response.json().catch(() => null);
    const message = reply?.error?.message ?? `The server answered with status ${response.status}.`;
    throw Object.assign(new Error(message), { status: response.status });
  }
}

export const json = async (path, body) => (await call(path, body)).json();

export async function* chatChunks(request, signal) {
  const body = { ...request, stream: true, stream_options: { include_usage: true } };
  const response = await call("v1/chat/completions", body, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let unfinished = ""; ; ) {
    const { value, done } = await reader.read().catch(lost);
    if (done) lost();
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}

function lost(cause) {
  throw new Error("The connection to the server was lost. Is it still running?", { cause });
}

// Resolves to whether a key was given.
function askForKey(refused) {
  const dialog = byId("key-dialog");
  byId("key-hint").textContent = refused ? "That key was refused." : "It is kept until you close this tab.";
  byId("key").value = dialog.returnValue = "";
  byId("key-form").onsubmit = (event) => {
    event.preventDefault();
    const key = byId("key").value.trim();
    if (!/^[ -~]+$/.test(key)) return (byId("key-hint").textContent = "A key has only ASCII characters.");
    sessionStorage.setItem("key", key);
    dialog.close("given");
  };
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.onclose = () => {
      keyQuestion = null;
      resolve(dialog.returnValue === "given");
    };
  });
}
