// A chart as plotly.js's traces and layout. It gets only numbers, because it would read tags in a name.

const MOST_MARKERS = 25;

/** The colors and the font are those of `element`, which also gives the size. */
export function plotlyFigure(chart, element) {
  const style = getComputedStyle(element);
  const color = (name) => style.getPropertyValue(`--${name}`).trim();
  const markersLast = chart.lines.toSorted((a, b) => Boolean(a.hasMarkers) - Boolean(b.hasMarkers));
  return {
    data: markersLast.flatMap((line) => traces(line, color(`color-${line.color}`), color("card"), chart)),
    layout: { ...layout(chart, color, style.fontFamily), width: element.clientWidth, height: element.clientHeight },
    config: { displayModeBar: false, showTips: false, doubleClick: false, showAxisRangeEntryBoxes: false },
  };
}

function traces(line, color, background, { range, axis }) {
  const { x, y, dash, symbol } = line;
  const plain = { type: "scatter", mode: "lines", hoverinfo: "skip" };
  if (line.level) {
    const level = { x: range ?? [0, axis.end], y: [line.level, line.level] };
    return [{ ...plain, ...level, line: { color, dash: "5px,4px", width: 1 } }];
  }
  const main = { ...plain, hoverinfo: "none", x, y: line.smooth ?? y, line: { color, dash, width: 1.75 } };
  if (line.hasMarkers || x.length === 1) {
    // Too many circles would hide the training line. Only some are drawn then, on a thin line through them all.
    const marker = { symbol, size: 7, color: background, line: { color, width: 1.75 }, maxdisplayed: MOST_MARKERS };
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
