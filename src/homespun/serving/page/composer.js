// The box in which a message is written. Its draft lasts while other views are open.

import { h } from "./dom.js";

const draft = { text: "", images: [] }; // the images are data: URLs

export function composer({ label, takesImages, isAnswering, send, stop, redraw }) {
  const submit = () => {
    if (isAnswering || !draft.text.trim()) return;
    const { text, images } = draft;
    Object.assign(draft, { text: "", images: [] });
    document.getElementById("message").value = "";
    send(text, takesImages ? images : []);
  };
  const oninput = (event) => (draft.text = event.target.value);
  const onkeydown = (event) => {
    if (event.key === "Escape") stop();
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    submit();
  };
  const box = { id: "message", rows: 2, value: draft.text, placeholder: label, "aria-label": label };
  return h(
    "div",
    { key: "composer", class: "composer" },
    h("textarea", { ...box, oninput, onkeydown }),
    h("button", { class: "primary", onclick: isAnswering ? stop : submit }, isAnswering ? "Stop" : "Send"),
    takesImages && attachments(redraw),
  );
}

export function thumbnail(url) {
  return h("img", { class: "thumbnail", src: url, alt: "An attached image" });
}

function attachments(redraw) {
  const attach = async ({ target }) => {
    draft.images.push(...(await Promise.all([...target.files].map(dataUrl))));
    target.value = ""; // so that the same file can be picked again
    redraw();
  };
  const remove = () => {
    draft.images = [];
    redraw();
  };
  return h(
    "div",
    { class: "toolbar" },
    h("input", { id: "images", type: "file", accept: "image/*", multiple: true, hidden: true, onchange: attach }),
    h("button", { onclick: () => document.getElementById("images").click() }, "Attach images"),
    draft.images.map(thumbnail),
    draft.images.length > 0 && h("button", { onclick: remove }, "Remove them"),
  );
}

function dataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(file);
  });
}
