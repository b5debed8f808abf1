// A run's settings, or those that differ among several.

import { get } from "./api.js";
import { h } from "./dom.js";
import { choices, emptyState, runName, table } from "./parts.js";
import { keepRendered } from "./polling.js";
import { parameter } from "./route.js";

export function showSettings(root, names, signal) {
  keepRendered(root, 10, signal, async () => content(await get("api/settings", { run: names }, { signal })));
}

function content({ runs, settings }) {
  const areSeveral = runs.length > 1;
  const notable = settings.filter((row) => (areSeveral ? row.differs : row.given[0]));
  const showsAll = parameter("show") === "all";
  const options = [
    [null, `${areSeveral ? "Differing" : "Given"} (${notable.length})`],
    ["all", `All (${settings.length})`],
  ];
  const row = ({ key, values, given, differs }) => [
    [h("code", {}, breakable(key)), showsAll && differs && h("span", { class: "badge" }, "differs")],
    ...values.map((value, index) => cell(value, given[index])),
  ];
  const rows = (showsAll ? settings : notable).map(row);
  const why = areSeveral ? "These runs have the same settings." : "This run has only the defaults.";
  return [
    h("div", { key: "tools", class: "toolbar" }, choices("Settings to show", "show", options, showsAll ? "all" : null)),
    rows.length
      ? h("section", { class: "card flush" }, table("Settings", ["Setting", ...runs.map(runName)], rows, "values"))
      : emptyState("Nothing to show", why),
  ];
}

/** A narrow column may break a name after its underscores. */
function breakable(key) {
  return key.split("_").map((word, index) => [index > 0 && ["_", h("wbr", {})], word]);
}

function cell(value, isGiven) {
  if (value === null) return h("span", { class: "note" }, "not set");
  const text = (item) => (typeof item === "string" ? item : JSON.stringify(item));
  const lines = Array.isArray(value) && value.length ? value.map(text) : [text(value)];
  return [h("code", { class: "prose" }, lines.join("\n")), !isGiven && h("span", { class: "note" }, " default")];
}
