// The heading over every view, and stopping a live run.

import { post } from "./api.js";
import { announce, h, render } from "./dom.js";
import { runName, stateBadge } from "./parts.js";

export function runHeader(runs) {
  if (!runs.length) return h("h1", {}, "Homespun");
  if (runs.length > 1) {
    const names = runs.map((run) => runName(run.name));
    return h("div", { class: "heading" }, h("h1", {}, `${runs.length} runs`), h("p", { class: "origin" }, names));
  }
  const [run] = runs;
  return h(
    "div",
    { class: "heading" },
    h("h1", {}, h("bdi", {}, run.name)),
    stateBadge(run),
    stopButton(run),
    h("p", { class: "origin" }, origin(run)),
  );
}

function origin({ model, base, parent, method, objective }) {
  const facts = base ? [`Fine-tuned from ${base}`, method] : [model && `Pretrained from scratch · ${model}`];
  return [...facts, objective !== "sft" && objective, parent && `continues ${parent}`].filter(Boolean).join(" · ");
}

/** With a live run's progress first, where a narrow tab still shows it. */
export function tabTitle(runs) {
  const live = runs.find((run) => run.state === "running" && run.progress != null);
  const names = runs.map((run) => run.name).join(", ");
  return [live && `${Math.floor(100 * live.progress)}%`, names, "Homespun"].filter(Boolean).join(" · ");
}

export function stopButton(run) {
  if (run.state !== "running" || run.stopping) return null;
  const label = `Stop and save ${run.name}`;
  return h("button", { type: "button", "aria-label": label, onclick: () => confirmStop(run.name) }, "Stop and save");
}

function confirmStop(name) {
  const dialog = document.getElementById("stop-dialog");
  const problem = document.getElementById("stop-problem");
  render(document.getElementById("stop-title"), "Stop ", h("bdi", {}, name), "?");
  render(problem);
  document.getElementById("stop").onclick = async () => {
    try {
      await post("api/stop", { run: name });
    } catch (error) {
      return render(problem, error.message);
    }
    dialog.close();
    document.getElementById("main").focus({ preventScroll: true }); // the button that had the focus is about to go
    announce(`${name} is saving, and will then stop.`);
  };
  dialog.showModal();
}
