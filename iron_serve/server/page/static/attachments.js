// Images and recordings: from a file to a preview and a part of a message.

import { element } from "./dom.js";

export async function readAttachment(file, mostBodyBytes) {
  const isImage = file.type.startsWith("image/");
  // Browsers call every .webm and some .ogg files video, even their own recordings.
  if (!isImage && !/^audio\/|^video\/(webm|ogg)/.test(file.type)) {
    throw new Error(`${file.name} is neither an image nor a recording.`);
  }
  const mostBytes = (mostBodyBytes * 3) / 4; // base64 adds a third
  if (file.size > mostBytes) throw new Error(`${file.name} is larger than ${Math.floor(mostBytes / 2 ** 20)} MiB.`);
  if (!file.size) throw new Error(`${file.name} is empty.`);
  const url = await dataUrl(file);
  const part = isImage
    ? { type: "image_url", image_url: { url } }
    : { type: "input_audio", input_audio: { data: url.split(",")[1], format: file.name.split(".").pop().toLowerCase() } };
  const preview = () =>
    isImage
      ? element("img", { src: url, alt: file.name, title: file.name })
      : element("audio", { src: url, controls: true, ariaLabel: file.name, title: file.name });
  return { name: file.name, part, preview };
}

function dataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Error(`${file.name} could not be read.`));
    reader.readAsDataURL(file);
  });
}
