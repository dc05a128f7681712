// Building blocks for the page. A string always becomes a text node.

export const byId = (id) => document.getElementById(id);

export function element(tag, properties = {}, children = []) {
  const made = Object.assign(document.createElement(tag), properties);
  for (const child of children) made.append(child);
  return made;
}

export function copyButton(what, text) {
  const hidden = !navigator.clipboard; // browsers offer it only on loopback and over HTTPS
  const button = element("button", { type: "button", className: "copy", ariaLabel: `Copy ${what}`, hidden }, ["Copy"]);
  button.onclick = async () => {
    await navigator.clipboard.writeText(text());
    button.textContent = "Copied";
    setTimeout(() => (button.textContent = "Copy"), 1500);
  };
  return button;
}
