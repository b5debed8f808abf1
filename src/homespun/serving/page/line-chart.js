// <line-chart> draws the `chart` that charts.js describes. plotly.js gets only numbers, because it would read tags in
// a name. The title and the legend are ordinary text, and the legend has the values under the pointer, or the last.

import { h, render } from "./dom.js";
import { runName } from "./parts.js";

const CONFIG = { displayModeBar: false, showTips: false, doubleClick: false, showAxisRangeEntryBoxes: false };
const KEY_MOVES = { ArrowLeft: -1, ArrowRight: 1, PageUp: -20, PageDown: 20, Home: -Infinity, End: Infinity };
const MOST_MARKERS = 40;
const colorScheme = matchMedia("(prefers-color-scheme: dark)");
const touchScreen = matchMedia("(pointer: coarse)");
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
    on(this.#plot, "blur", () => this.#pointAt(null));
    on(this.#plot, "pointerleave", (event) => event.pointerType === "mouse" && this.#pointAt(null));
    on(this.#plot, "pointerdown", (event) => (this.#isDragging = event.pointerType === "mouse"));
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

    const style = getComputedStyle(this);
    const color = (name) => style.getPropertyValue(`--${name}`).trim();
    const chart = this.#chart;
    const isNew = !this.#plot.on;
    const markersLast = chart.lines.toSorted((a, b) => Boolean(a.hasMarkers) - Boolean(b.hasMarkers));
    const data = markersLast.flatMap((line) => traces(line, color(`color-${line.color}`), color("card"), chart));
    const size = { width: this.#plot.clientWidth, height: this.#plot.clientHeight };
    Plotly.react(this.#plot, data, { ...layout(chart, color, style.fontFamily), ...size }, CONFIG);
    if (!isNew) return;
    this.#plot.on("plotly_hover", (event) => this.#pointAt(event.points[0].x));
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

  #pointAt(x) {
    this.#cursor = x;
    this.#renderText();
  }

  #moveByKey(event) {
    const xs = this.#chart.lines
      .map((line) => line.x ?? [])
      .sort((a, b) => b.at(-1) - a.at(-1) || b.length - a.length)[0];
    if (!(event.key in KEY_MOVES) || event.altKey || event.metaKey || !xs.length) return;
    event.preventDefault();
    const index = nearest(xs, this.#cursor) + KEY_MOVES[event.key];
    const x = xs[Math.min(xs.length - 1, Math.max(0, index))];
    window.Plotly?.Fx.hover(this.#plot, { xval: x });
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

    const entry = (line, isOnly) =>
      h(
        "span",
        { class: "entry" },
        !(isOnly && line.run) && h("i", { class: `stroke ${line.hasMarkers ? "markers" : line.dash}` }),
        !(isOnly && line.run) && `${line.label} `,
        h("b", {}, format(valueAt(line, this.#cursor))),
      );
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

function valueAt(line, cursor) {
  if (line.level) return line.level;
  const hasEnded = cursor !== null && !line.hasMarkers && cursor > line.x.at(-1);
  return hasEnded ? null : line.y[nearest(line.x, cursor)];
}

function traces(line, color, background, { range, axis }) {
  const { x, y, dash } = line;
  const plain = { type: "scatter", mode: "lines", hoverinfo: "skip" };
  if (line.level) {
    const level = { x: range ?? [0, axis.end], y: [line.level, line.level] };
    return [{ ...plain, ...level, line: { color, dash: "5px,4px", width: 1 } }];
  }
  const main = { ...plain, hoverinfo: "none", x, y: line.smooth ?? y, line: { color, dash, width: 1.75 } };
  if (line.hasMarkers || x.length === 1) {
    // Too many circles would hide the training line. Only some are drawn then, on a thin line through them all.
    const marker = { size: 7, color: background, line: { color, width: 1.75 }, maxdisplayed: MOST_MARKERS };
    const mode = x.length > MOST_MARKERS ? "lines+markers" : "markers";
    return [{ ...main, mode, marker, line: { color, width: 1, dash: "dot" }, cliponaxis: false }];
  }
  // Behind the line, faintly, is what averaging hides: the lowest and highest step of each point, or each step itself.
  if (line.low) {
    const edge = { ...plain, x, line: { color: `${color}70`, width: 0.5 }, connectgaps: true };
    return [{ ...edge, y: line.low }, { ...edge, y: line.high, fill: "tonexty", fillcolor: `${color}30` }, main];
  }
  return line.smooth ? [{ ...plain, x, y, opacity: 0.28, line: { color, width: 1 } }, main] : [main];
}

function layout({ axis, range, ticks, isLog, lines }, color, family) {
  const shared = { gridcolor: color("grid"), zeroline: false, automargin: true, ticklabelstandoff: 4 };
  const suffix = { hour: " h", minute: " min", second: " s" }[axis.name];
  const [from, to] = range ?? [0, axis.end || 1];
  return {
    margin: { l: 52, r: 14, t: 6, b: 24 },
    paper_bgcolor: color("card"),
    plot_bgcolor: color("card"),
    font: { family, size: 11, color: color("muted") },
    showlegend: false,
    hovermode: "x",
    hoverdistance: -1,
    dragmode: touchScreen.matches ? false : "zoom", // a finger on a chart must still scroll the page
    xaxis: {
      ...shared,
      type: "linear",
      range: [from, to],
      showgrid: false,
      showline: true,
      linecolor: color("border"),
      nticks: 7,
      dtick: axis.name === "step" && to - from < 7 ? 1 : undefined,
      tickangle: 0,
      ticksuffix: suffix,
      showspikes: true,
      spikemode: "across",
      spikedash: "solid",
      spikethickness: 1,
      spikecolor: color("muted"),
    },
    yaxis: {
      ...shared,
      ...ticks,
      ...(!isLog && constantRange(lines)),
      type: isLog ? "log" : "linear",
      fixedrange: true,
      nticks: 6,
      minorloglabels: "complete",
    },
  };
}

/** plotly gives a constant the range from -1 to 1 around it, in which a learning rate looks like zero. */
function constantRange(lines) {
  const values = new Set(lines.flatMap((line) => [...(line.high ?? []), ...(line.y ?? [line.level])]));
  const [value] = values;
  return values.size === 1 && value > 0 && { range: [0, 1.25 * value] };
}
