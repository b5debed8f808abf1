// <line-chart> draws the `chart` that charts.js describes. Its title and its legend are ordinary text, and the legend
// has the values under the pointer, or else the last ones.

import { plotlyFigure } from "./chart-figure.js";
import { h, render } from "./dom.js";
import { runName } from "./parts.js";

const KEY_MOVES = { ArrowLeft: -1, ArrowRight: 1, PageUp: -20, PageDown: 20, Home: -Infinity, End: Infinity };
const colorScheme = matchMedia("(prefers-color-scheme: dark)");
let plotly = null;

/** plotly.js has 5 MB, so the rest of the page does not wait for it. */
function loadPlotly() {
  return (plotly ??= new Promise((resolve) => {
    const script = Object.assign(document.createElement("script"), { src: "plotly.min.js" });
    script.onload = () => resolve(window.Plotly);
    script.onerror = () => {
      plotly = null;
      script.remove();
      setTimeout(() => resolve(loadPlotly()), 2000);
    };
    document.head.append(script);
  }));
}

class LineChart extends HTMLElement {
  #chart = null;
  #xs = []; // of every line's points, in order
  #cursor = null; // the x whose values the legend shows
  #isDragging = false;
  #isInView = false;
  #isOutOfDate = true;
  #listeners = null;
  #caption = document.createElement("header");
  #plot = document.createElement("div");
  #legend = document.createElement("ul");
  #resizes = new ResizeObserver(() => this.#draw());
  #visibility = new IntersectionObserver((changes) => {
    this.#isInView = changes.at(-1).isIntersecting;
    if (this.#isOutOfDate) this.#draw();
  });

  set chart(chart) {
    this.#chart = { ...chart, lines: chart.lines.map((line) => within(line, chart.range)) };
    this.#xs = [...new Set(this.#chart.lines.flatMap((line) => line.x ?? []))].sort((a, b) => a - b);
    this.#draw();
  }

  connectedCallback() {
    Object.assign(this.#plot, { className: "plot", tabIndex: 0, role: "application" });
    this.#legend.className = "legend";
    this.replaceChildren(this.#caption, this.#plot, this.#legend);
    this.#listeners = new AbortController();
    const on = (target, name, handle) => target.addEventListener(name, handle, { signal: this.#listeners.signal });
    on(colorScheme, "change", () => this.#draw());
    on(this.#plot, "keydown", (event) => this.#moveByKey(event));
    on(this.#plot, "click", (event) => event.target === this.#plot && this.#moveByTap(event));
    on(this.#plot, "blur", () => this.#pointAt(null));
    on(this.#plot, "pointerleave", (event) => event.pointerType === "mouse" && this.#pointAt(null));
    on(this.#plot, "pointerdown", (event) => (this.#isDragging = event.pointerType === "mouse" && !event.button));
    on(window, "pointerup", () => this.#isDragging && setTimeout(() => this.#endDrag()));
    this.#resizes.observe(this.#plot);
    this.#visibility.observe(this);
    this.#draw();
  }

  disconnectedCallback() {
    this.#listeners.abort();
    this.#resizes.disconnect();
    this.#visibility.disconnect();
    window.Plotly?.purge(this.#plot);
  }

  async #draw() {
    if (!this.isConnected) return;
    this.#renderText();
    this.#isOutOfDate = true;
    const Plotly = await loadPlotly();
    // In a drag, a new drawing would take away the range that is being selected.
    if (!this.isConnected || !this.#isOutOfDate || !this.#isInView || this.#isDragging) return;
    this.#isOutOfDate = false;

    const isNew = !this.#plot.on;
    Plotly.react(this.#plot, plotlyFigure(this.#chart, this.#plot));
    if (!isNew) return;
    this.#plot.on("plotly_hover", ({ xvals: [x] }) => this.#pointAt(this.#xs[nearest(this.#xs, x)]));
    this.#plot.on("plotly_doubleclick", () => this.#chart.zoomTo(null));
    this.#plot.on("plotly_relayout", (changes) => {
      const ends = [changes["xaxis.range[0]"], changes["xaxis.range[1]"]];
      if (ends.every(Number.isFinite)) this.#chart.zoomTo(ends);
    });
  }

  #endDrag() {
    this.#isDragging = false;
    if (this.#isOutOfDate) this.#draw();
  }

  #pointAt(x = null) {
    this.#cursor = x;
    this.#renderText();
  }

  #moveByKey(event) {
    const xs = this.#xs;
    if (!(event.key in KEY_MOVES) || event.altKey || event.metaKey || !xs.length) return;
    event.preventDefault();
    const index = nearest(xs, this.#cursor) + KEY_MOVES[event.key];
    this.#moveTo(xs[Math.min(xs.length - 1, Math.max(0, index))]);
  }

  /** On a touch screen, views.css keeps all touches from plotly, so that a finger on a chart scrolls the page. */
  #moveByTap({ clientX }) {
    const area = this.#plot.querySelector(".nsewdrag")?.getBoundingClientRect();
    if (!area || !this.#xs.length) return;
    const [from, to] = this.#plot.layout.xaxis.range;
    this.#moveTo(this.#xs[nearest(this.#xs, from + ((to - from) * (clientX - area.left)) / area.width)]);
  }

  #moveTo(x) {
    if (this.#plot.on) window.Plotly.Fx.hover(this.#plot, { xval: x }); // which draws the vertical line
    this.#pointAt(x);
  }

  #renderText() {
    const { title, notes, axis, lines, format } = this.#chart;
    const place = this.#cursor === null ? null : axis.describe(this.#cursor);
    this.#plot.ariaLabel = `Chart: ${title}. The arrow keys move along it.`;
    // The values are read out as the keys move along them, but not at each of a live run's updates.
    this.#legend.ariaLive = place && this.#plot.matches(":focus-visible") ? "polite" : "off";
    this.#legend.ariaAtomic = "true";
    render(
      this.#caption,
      h("h2", {}, title),
      h("span", { class: "note" }, [...notes, place].filter(Boolean).join(" · ")),
    );

    // Where each of several runs has one line, its name is label enough.
    const entry = (line, isOnly) =>
      h("span", {}, !(isOnly && line.run) && labelOf(line), h("b", {}, format(valueAt(line, this.#cursor))));
    const ofRun = ([name, own]) =>
      h(
        "li",
        { class: `color-${own[0].color}` },
        name && runName(name),
        ...own.map((line) => entry(line, own.length === 1)),
      );
    const runs = [...Map.groupBy(lines, (line) => line.run)];
    render(this.#legend, place && h("li", { key: "place", class: "unseen" }, place), runs.map(ofRun));
  }
}

customElements.define("line-chart", LineChart);

function labelOf(line) {
  return [h("i", { class: `stroke ${line.hasMarkers ? `marker ${line.symbol}` : line.dash}` }), `${line.label} `];
}

/** Only the points in the range, since plotly fits the y axis to all that it is given. */
function within(line, range) {
  if (!range || !line.x) return line;
  const margin = line.hasMarkers ? 0 : 1; // a point more on each side takes the line to the edge
  const start = Math.max(0, line.x.findLastIndex((x) => x < range[0]) + 1 - margin);
  const end = line.x.findLastIndex((x) => x <= range[1]) + 1 + margin;
  const cut = ([name, value]) => [name, Array.isArray(value) ? value.slice(start, end) : value];
  return Object.fromEntries(Object.entries(line).map(cut));
}

/** The index of the x nearest to the cursor, or without one, the last. */
function nearest(xs, cursor) {
  const distance = (index) => Math.abs(xs[index] - cursor);
  if (cursor === null) return xs.length - 1;
  return xs.reduce((best, _, index) => (distance(index) < distance(best) ? index : best), 0);
}

/** That of the latest point up to the cursor. A validation stands until the next, but a line ends with its run. */
function valueAt(line, cursor) {
  if (line.level) return line.level;
  if (cursor === null) return line.y.at(-1);
  const hasEnded = !line.hasMarkers && cursor > line.x.at(-1);
  return hasEnded ? null : line.y[line.x.findLastIndex((x) => x <= cursor)];
}
