// The overview's charts and their controls. Runs share a chart where the server gives theirs the same key.

import { h, render } from "./dom.js";
import { count, decimal, duration, percent, size, speed, whole } from "./format.js";
import "./line-chart.js";
import { choices, colorOf, emptyState } from "./parts.js";
import { poll } from "./polling.js";
import { adjust, go, href, numberParameter, parameter } from "./route.js";
import { RunSeries, smoothed } from "./series.js";

const DEFAULT_SMOOTHING = 0.6;
const MOST_SMOOTHING = 0.99;
const NEVER_SMOOTHED = ["lr", "memory"];
// These tell the measures of one run in one chart apart. The symbols are for their validations.
const STYLES = [
  { dash: "solid", symbol: "circle" },
  { dash: "dashdot", symbol: "square" },
  { dash: "dot", symbol: "diamond" },
];

// How values are written, and the ticks of plotly's y axis.
const UNITS = {
  "": { format: decimal, ticks: { tickformat: ".4~g" } },
  share: { format: percent, ticks: { tickformat: ".1~%" } },
  bytes: { format: size, ticks: { tickformat: ".3~s", ticksuffix: "B", rangemode: "tozero" } },
  "tokens/s": { format: speed, ticks: { tickformat: ".3~s", rangemode: "tozero" } },
};

let known = []; // the selected runs' series, which outlast a change of the controls

export function showCharts(root, names, signal) {
  known = names.map((name) => known.find((series) => series.name === name) ?? new RunSeries(name));
  const runs = known;
  const controls = readControls();
  let isDrawn = false;
  if (runs.every((run) => run.whole)) render(root, content(runs, controls));
  poll(signal, async () => {
    const changed = await Promise.all(runs.map((run) => run.refresh(controls.zoom, signal)));
    if (changed.includes(true) || !isDrawn) render(root, content(runs, controls));
    isDrawn = true;
    // Drawing takes CPU time, which a run may need, and a line of several hours takes a while to grow by a pixel.
    const secondsPerPixel = Math.min(...runs.map((run) => run.end("seconds"))) / 1000;
    return controls.zoom ? 2 : Math.min(15, Math.max(2, secondsPerPixel));
  });
}

function readControls() {
  const field = ["tokens", "seconds"].includes(parameter("x")) ? parameter("x") : "steps";
  const [from, to] = [numberParameter("from"), numberParameter("to")];
  const isZoomed = (from !== null || to !== null) && (from ?? 0) < (to ?? Infinity);
  return {
    field,
    zoom: isZoomed ? { field, from: from ?? 0, to: to ?? Infinity } : null,
    isLog: parameter("log") === "1",
    smoothing: Math.min(MOST_SMOOTHING, Math.max(0, numberParameter("smoothing") ?? DEFAULT_SMOOTHING)),
  };
}

/** `scale` is how many of the field's units make one of the axis's. */
function xAxis(field, end) {
  if (field === "steps") return { name: "step", scale: 1, end, describe: (x) => `step ${whole(x)}` };
  if (field === "tokens") return { name: "token", scale: 1, end, describe: (x) => `${count(x)} tokens` };
  const [name, scale] = end > 3 * 3600 ? ["hour", 3600] : end > 180 ? ["minute", 60] : ["second", 1];
  return { name, scale, end: end / scale, describe: (x) => duration(x * scale) };
}

function content(runs, controls) {
  const groups = new Map(); // by a chart's key, each run that has it
  for (const run of runs) {
    for (const chart of run.whole?.charts.filter((chart) => chart.lines.some((line) => line.steps.length)) ?? []) {
      groups.set(chart.key, [...(groups.get(chart.key) ?? []), { run, chart }]);
    }
  }
  if (!groups.size) {
    return runs.some((run) => run.whole) && emptyState("No steps yet", "The charts begin with the first step.");
  }

  const axis = xAxis(controls.field, Math.max(...runs.map((run) => run.end(controls.field))));
  const grid = (kind, isLeading) => {
    const members = [...groups].filter(([, [{ chart }]]) => chart.leading === isLeading);
    const charts = members.map(([key, group]) =>
      h("line-chart", { key, chart: describe(group, runs, axis, controls) }),
    );
    return h("div", { key: kind, class: `chart-grid ${kind}` }, charts);
  };
  return [toolbar(axis, controls), grid("leading", true), grid("details", false)];
}

/** What <line-chart> draws for a group of runs. */
function describe(group, runs, axis, { field, zoom, isLog, smoothing }) {
  const [{ run: firstRun, chart: first }] = group;
  const range = zoom && shownRange(zoom, axis);
  const weight = NEVER_SMOOTHED.includes(first.key) ? 0 : smoothing;

  const lines = group.flatMap(({ run, chart }) => {
    const measures = [...new Set(chart.lines.map((line) => line.key.replace(/^val_/, "")))];
    const own = run.lines(chart, zoom).map((line) => ({
      label: line.is_validation && hasOneMeasure(chart) ? "validation" : line.label,
      ...STYLES[measures.indexOf(line.key.replace(/^val_/, "")) % STYLES.length],
      hasMarkers: line.is_validation,
      x: line[field].map((x) => x / axis.scale),
      y: line.values,
      smooth: weight && !line.is_validation ? smoothed(line.values, weight) : null,
      low: line.low,
      high: line.high,
    }));
    if (chart.planned) own.push({ label: "planned", dash: "dash", level: chart.planned });
    return own.map((line) => ({ ...line, run: runs.length > 1 ? run.name : null, color: colorOf(run.name) }));
  });

  // Losses of different objectives get a chart each, which must then say whose it is.
  const isOwnKind = (run) => run.whole === null || run.whole.title === firstRun.whole.title;
  const needsObjective = group.every(({ run }) => isOwnKind(run)) && !runs.every(isOwnKind);
  const canBeLog = first.unit === "" && lines.every((line) => line.y?.every((y) => y === null || y > 0) ?? true);
  return {
    title: first.title,
    notes: [needsObjective && firstRun.whole.title, isLog && canBeLog && "log scale"].filter(Boolean),
    ...UNITS[first.unit],
    isLog: isLog && canBeLog,
    axis,
    range,
    lines,
    zoomTo: (ends) => go({ from: ends && toField(ends[0], axis), to: ends && toField(ends[1], axis) }),
  };
}

/** In the axis's units. A zoom without an end follows the runs, even before they have reached its start. */
function shownRange({ from, to }, { scale, end }) {
  if (to !== Infinity) return [from / scale, to / scale];
  return [from / scale, end > from / scale ? end : from / scale + 1];
}

/** Whether the chart has one measure, in training and in validation, so that its name need not be said twice. */
function hasOneMeasure({ lines }) {
  return lines.length === 2 && lines[1].key === `val_${lines[0].key}`;
}

/** An end of the zoom in the field's units, with no more digits than are worth a place in the URL. */
function toField(x, axis) {
  const isCount = axis.name === "step" || axis.name === "token";
  return Math.max(0, Number((x * axis.scale).toFixed(isCount ? 0 : 2)));
}

function toolbar(axis, { field, zoom, isLog, smoothing }) {
  const axisLink = (value, text) =>
    h("a", { href: href({ x: value, from: null, to: null }), "aria-current": value === field && "true" }, text);
  const links = [axisLink("steps", "Steps"), axisLink("tokens", "Tokens"), axisLink("seconds", "Time")];
  const slider = h("input", {
    type: "range",
    min: 0,
    max: MOST_SMOOTHING,
    step: 0.01,
    value: smoothing,
    onchange: (event) => adjust({ smoothing: event.target.value }),
  });
  const zoomEnd = (name, placeholder) => {
    const x = numberParameter(name);
    const onchange = ({ target }) => go({ [name]: target.value === "" ? null : toField(target.valueAsNumber, axis) });
    const value = x === null ? "" : Number((x / axis.scale).toFixed(3));
    const label = `Zoom ${name} ${axis.name}`;
    return h("input", {
      key: name,
      type: "number",
      min: 0,
      step: "any",
      value,
      placeholder,
      onchange,
      "aria-label": label,
      "aria-invalid": x !== null && !zoom && "true", // the range ends before it begins
    });
  };
  const isReset = parameter("from") === null && parameter("to") === null;
  const reset = { class: "button", href: href({ from: null, to: null }), "aria-disabled": isReset && "true" };
  const scales = [
    [null, "Linear"],
    ["1", "Log"],
  ];
  return h(
    "div",
    { key: "controls", class: "toolbar" },
    h("div", { class: "choices", role: "group", "aria-label": "X axis" }, links),
    choices("Y axis", "log", scales, isLog ? "1" : null),
    h("label", {}, "Smoothing", slider),
    h(
      "div",
      { class: "zoom", role: "group", "aria-label": "Zoom" },
      `From ${axis.name}`,
      zoomEnd("from", "0"),
      "to",
      zoomEnd("to", "end"),
      h("a", reset, "Reset"),
    ),
  );
}
