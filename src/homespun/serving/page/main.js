// The page's frame: it polls the list of runs, and opens the view that the URL names.

import { Refusal, get, orRefusal } from "./api.js";
import { showChat } from "./chat.js";
import { showComparison } from "./comparison.js";
import { showData } from "./data.js";
import { announce, h, render } from "./dom.js";
import { emptyState, menu, notice } from "./parts.js";
import { showOverview } from "./overview.js";
import { poll } from "./polling.js";
import { adjust, go, href, parameter, selectedRuns } from "./route.js";
import { runHeader, tabTitle } from "./run-header.js";
import { inListOrder, renderRunList } from "./run-list.js";
import { showSamples } from "./samples.js";
import { showSettings } from "./settings.js";

// `show(root, names, signal)` fills the root, and keeps it up to date until the signal aborts.
const VIEWS = [
  { name: "overview", label: "Overview", show: showOverview },
  { name: "samples", label: "Samples", show: showSamples },
  { name: "data", label: "Data", show: showData, takesOneRun: true },
  { name: "chat", label: "Chat", show: showChat, takesOneRun: true },
  { name: "compare", label: "Compare", show: showComparison, takesOneRun: true },
  { name: "settings", label: "Settings", show: showSettings },
];

let runs = null; // until the server has answered
let opened = null; // the view on the screen

async function refreshRuns() {
  const answer = await orRefusal(get("api/runs", {}, { timeoutSeconds: 20 }));
  if (answer instanceof Refusal) return render(document.getElementById("header"), notice(answer.message));
  for (const run of answer.runs) {
    const wasRunning = runs?.some((known) => known.name === run.name && known.state === "running");
    if (wasRunning && run.state !== "running") announce(`${run.name}: ${run.state}`);
  }
  runs = inListOrder(answer.runs);
  update();
}

function update() {
  if (runs === null) return;
  if (runs.length && !selectedRuns().length) return adjust({ run: runs[0].name });

  const view = VIEWS.find((view) => view.name === parameter("view")) ?? VIEWS[0];
  const selected = selectedRuns().flatMap((name) => runs.filter((run) => run.name === name));
  const names = selected.map((run) => run.name);
  const missing = selectedRuns().filter((name) => !names.includes(name));
  const one = names.includes(parameter("of")) ? parameter("of") : names[0];

  const tab = ({ name, label }) =>
    h("a", { href: href({ view: name }), "aria-current": name === view.name && "page" }, label);
  const options = names.map((name) => [name, name]);
  const runMenu = menu("Of the run", options, one, (name) => go({ of: name }));
  document.title = tabTitle(selected);
  renderRunList(runs);
  render(
    document.getElementById("header"),
    runHeader(selected),
    h("nav", { class: "tabs", "aria-label": "Views" }, VIEWS.map(tab)),
    missing.map((name) => notice("This server lists no run called ", h("bdi", {}, name), ".")),
    view.takesOneRun && names.length > 1 && h("div", { key: "run", class: "toolbar" }, runMenu),
  );
  openView(view, view.takesOneRun && names.length ? [one] : names, selected);
}

/** Start the view afresh when the URL changes, or a run starts or ends. For the same runs it keeps its elements. */
function openView(view, names, selected) {
  const subject = JSON.stringify([view.name, names, runs.length > 0]);
  const moment = JSON.stringify([location.hash, selected.map((run) => [run.state, run.step > 0])]);
  if (opened?.subject === subject && opened.moment === moment) return;
  opened?.controller.abort();

  const container = document.getElementById("view");
  if (opened?.subject !== subject) container.replaceChildren(document.createElement("div"));
  opened = { subject, moment, controller: new AbortController() };
  const root = container.firstChild;
  root.className = `stack ${view.name}`;
  // A server without runs may still have models to chat with.
  if (names.length || view.name === "chat") view.show(root, names, opened.controller.signal);
  else render(root, runs.length ? emptyState("No run is selected", "Pick one from the list.") : noRuns());
}

function noRuns() {
  const explanation = "Start one in the folder where the server runs, and it appears here. This is a two-minute demo:";
  return emptyState("No runs yet", explanation, "homespun train");
}

document.getElementById("skip").onclick = () => document.getElementById("main").focus();
window.addEventListener("hashchange", update);
poll(null, async () => {
  await refreshRuns();
  return 2;
});
