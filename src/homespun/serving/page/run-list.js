// The list of runs. A run's name selects it alone, and its checkbox adds it to the selection.

import { h, render } from "./dom.js";
import { counted, duration, whole } from "./format.js";
import { bar, colorOf, stateOf } from "./parts.js";
import { go, href, selectedRuns } from "./route.js";

const FEW_RUNS = 8; // a longer list gets a filter
const root = document.getElementById("run-list");
let filter = "";

// On a phone the list is above the view, and is folded away until it is wanted.
const narrow = matchMedia("(max-width: 860px)");
const foldIfNarrow = () => (root.open = !narrow.matches);
narrow.addEventListener("change", foldIfNarrow);
foldIfNarrow();

function makeWay() {
  if (!narrow.matches) return;
  root.open = false;
  document.getElementById("main").focus({ preventScroll: true });
}

/** The live runs first, and by name, so that they do not change places at every step. Then the newest. */
export function inListOrder(runs) {
  const live = runs.filter((run) => run.state === "running");
  const others = runs.filter((run) => run.state !== "running");
  live.sort((a, b) => a.name.localeCompare(b.name));
  others.sort((a, b) => (b.modified ?? 0) - (a.modified ?? 0));
  return [...live, ...others];
}

export function renderRunList(runs) {
  const oninput = (event) => {
    filter = event.target.value;
    renderRunList(runs);
  };
  const hasFilter = runs.length > FEW_RUNS || filter !== "";
  const matching = runs.filter((run) => run.name.toLowerCase().includes(filter.toLowerCase()));
  const live = runs.filter((run) => run.state === "running").length;
  render(
    root,
    h("summary", {}, counted(runs.length, "run"), live > 0 && `, ${live} running`),
    hasFilter && h("input", { type: "search", placeholder: "Filter", "aria-label": "Filter the runs", oninput }),
    h("ul", { "aria-label": "Runs" }, matching.map(item)),
    runs.length > 0 && !matching.length && h("p", { class: "note" }, "No name has that in it."),
  );
}

function item(run) {
  const selected = selectedRuns();
  const checked = selected.includes(run.name);
  const onchange = (event) => {
    const others = selected.filter((name) => name !== run.name);
    if (checked && !others.length)
      event.target.checked = true; // one run always stays selected
    else go({ run: checked ? others : [...others, run.name] });
  };
  const checkbox = h("input", { type: "checkbox", checked, onchange, "aria-label": `Show ${run.name}` });
  const place =
    run.seconds_left == null ? run.step > 0 && `step ${whole(run.step)}` : `${duration(run.seconds_left)} left`;
  return h(
    "li",
    { key: run.name, class: checked && `selected color-${colorOf(run.name)}` },
    h("label", {}, checkbox),
    h(
      "a",
      { href: href({ run: run.name }), onclick: makeWay },
      h("bdi", {}, run.name),
      h("span", { class: "note" }, h("span", { "data-state": stateOf(run) }, stateOf(run)), place && ` · ${place}`),
      run.state === "running" && run.progress != null && bar(run.progress, "Progress"),
    ),
  );
}
