// What the page shows is in the URL's fragment, such as #run=a&run=b&view=settings. So a reload, the Back button and a
// copied link all keep it.

const LASTING = ["run", "view", "of", "x", "log", "smoothing"]; // the others are a place within one view of one run

function parameters() {
  return new URLSearchParams(location.hash.slice(1));
}

export function parameter(name) {
  return parameters().get(name);
}

export function numberParameter(name) {
  const value = Number.parseFloat(parameter(name));
  return Number.isFinite(value) ? value : null;
}

export function selectedRuns() {
  return [...new Set(parameters().getAll("run"))];
}

/** The fragment with some parameters changed. Null removes one, and an array repeats it. */
export function href(changes) {
  const changed = parameters();
  if ("run" in changes || "view" in changes || "of" in changes) {
    for (const name of [...changed.keys()].filter((name) => !LASTING.includes(name))) changed.delete(name);
  }
  for (const [name, values] of Object.entries(changes)) {
    changed.delete(name);
    for (const value of [values ?? []].flat()) changed.append(name, value);
  }
  return `#${changed}`;
}

export function go(changes) {
  location.hash = href(changes);
}

/** Like `go`, but with no new entry in the history. */
export function adjust(changes) {
  location.replace(href(changes));
}
