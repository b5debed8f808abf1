// Runs' numbers over time. The server sends about a thousand points for any range of steps, so a zoom asks for more.

import { Refusal, get, orRefusal } from "./api.js";

/** One run's series: all of it, and the part that is zoomed into. Each is downloaded only when it has changed. */
export class RunSeries {
  whole = null;
  #part = null; // { zoom, steps, series }, the first two as text

  constructor(name) {
    this.name = name;
  }

  /** Returns whether anything changed. `zoom` is null, or { field, from, to }, where `field` is that of the x axis. */
  async refresh(zoom, signal) {
    const before = [this.whole, this.#part?.series];
    this.whole = await this.#download({}, this.whole, signal);
    const range = zoom && this.#stepsIn(zoom);
    if (range) {
      const steps = JSON.stringify(range);
      const series = await this.#download(range, this.#part?.steps === steps ? this.#part.series : null, signal);
      this.#part = { zoom: JSON.stringify(zoom), steps, series };
    }
    return before[0] !== this.whole || before[1] !== this.#part?.series;
  }

  /** A chart's lines, in the best detail that has arrived. */
  lines(chart, zoom) {
    const part = this.#part?.zoom === JSON.stringify(zoom) ? this.#part.series : null;
    const detailed = part?.charts.find(({ key }) => key === chart.key)?.lines ?? [];
    return chart.lines.map((line) => detailed.find(({ key }) => key === line.key) ?? line);
  }

  /** How far the run has come, in steps, tokens or seconds. */
  end(field) {
    return Math.max(0, ...this.#allLines().map((line) => line[field].at(-1) ?? 0));
  }

  async #download(range, known, signal) {
    const query = { run: this.name, ...range, since: known?.version };
    const series = await orRefusal(get("api/series", query, { signal }));
    return series instanceof Refusal ? null : (series ?? known); // the overview's figures give the reason
  }

  #allLines() {
    return this.whole?.charts.flatMap((chart) => chart.lines) ?? [];
  }

  /** Null if the whole series already has every step. */
  #stepsIn({ field, from, to }) {
    // Every step has a learning rate, so its line says which step goes with a number of tokens or seconds.
    const line = this.#allLines().find((line) => line.key === "lr");
    if (!line?.low) return null;
    if (field === "steps") return { first: Math.max(0, Math.floor(from)), last: Math.max(1, Math.ceil(to)) };
    return {
      first: line.steps[line[field].findLastIndex((x) => x <= from)],
      last: line.steps[line[field].findIndex((x) => x >= to)],
    };
  }
}

/** An exponential moving average, corrected as in Adam so that it does not start from zero. Gaps stay gaps. */
export function smoothed(values, weight) {
  let sum = 0;
  let total = 0;
  return values.map((value) => {
    if (value === null) return null;
    sum = weight * sum + value;
    total = weight * total + 1;
    return sum / total;
  });
}
