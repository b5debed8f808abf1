// The training data as the model sees it, with the trained tokens marked, and the rows that were dropped.

import { get } from "./api.js";
import { h } from "./dom.js";
import { capitalized, count, counted, percent, whole } from "./format.js";
import { card, choices, emptyState, figure, pageQuery, paged, table } from "./parts.js";
import { keepRendered } from "./polling.js";
import { parameter } from "./route.js";

const SPLITS = [
  ["train", "Training"],
  ["validation", "Validation"],
];
const REPEATED_TOKEN = /(<[^<>\s]{1,40}>)\1{3,}/g;

export function showData(root, [run], signal) {
  const split = parameter("split") === "validation" ? "validation" : "train";
  keepRendered(root, Infinity, signal, async () =>
    content(await get("api/data", { run, split, ...pageQuery() }, { signal }), split),
  );
}

function content(page, split) {
  const splits = choices("Rows to show", "split", SPLITS, split);
  const legend =
    page.kind === "prompts"
      ? "These are prompts. The run trains on its own answers to them."
      : [h("mark", {}, "Underlined tokens"), " are trained on."];
  const rows = page.message ? emptyState("No rows to show", page.message) : page.rows.map(row);
  return [
    page.read > 0 && summary(page),
    Object.keys(page.reasons).length > 0 && droppedRows(page),
    paged(page, [splits, page.rows.length > 0 && h("p", { class: "note" }, legend)], rows),
  ];
}

function summary({ read, dropped, cut, tokens, trained_tokens }) {
  return h(
    "section",
    { key: "summary", class: "card", "aria-label": "Counts" },
    h(
      "dl",
      { class: "figures" },
      figure("Rows read", whole(read)),
      figure("Dropped", whole(dropped)),
      figure("Cut short", whole(cut)),
      figure("Tokens", count(tokens)),
      figure("Trained tokens", count(trained_tokens), tokens > 0 && `${percent(trained_tokens / tokens)} of all`),
    ),
  );
}

function droppedRows({ reasons, dropped_rows }) {
  const ofReason = ([reason, number]) => {
    const listed = dropped_rows.filter((row) => row.reason === reason);
    const places = listed.map(({ file, line }) => [h("code", {}, file), whole(line)]);
    return h(
      "details",
      { key: reason },
      h("summary", {}, h("strong", {}, counted(number, "row")), `: ${reason}`),
      table(`Rows: ${reason}`, ["File", "Line"], places),
      listed.length < number && h("p", { class: "note" }, `These are the first ${whole(listed.length)}.`),
    );
  };
  return card("Rows that were dropped, cut or noted", Object.entries(reasons).map(ofReason));
}

function row({ number, examples }) {
  const example = ({ pieces, tokens, trained_tokens, label, hidden_tokens }) =>
    h(
      "div",
      { class: "answer" },
      h(
        "h2",
        {},
        [`Row ${whole(number)}`, label && capitalized(label)].filter(Boolean).join(" · "),
        h("span", { class: "note" }, `${counted(tokens, "token")}, ${whole(trained_tokens)} trained`),
      ),
      h("p", { class: "prose tokens", dir: "auto" }, pieces.map(piece)),
      hidden_tokens > 0 && h("p", { class: "note" }, `Not shown: its last ${counted(hidden_tokens, "token")}.`),
    );
  return h("article", { key: number, class: "card answers" }, examples.map(example));
}

/** A line break is a token too, so each gets a sign that can be seen to be marked or not. */
function piece([text, isTrained]) {
  const parts = text
    .split("\n")
    .map((line, index) => [index > 0 && h("span", { class: "line-break" }, "\n"), isTrained ? line : folded(line)]);
  return h(isTrained ? "mark" : "span", {}, parts);
}

/** An image is hundreds of copies of one token, which would bury the row's text. */
function folded(text) {
  const parts = [];
  let end = 0;
  for (const { 0: copies, 1: token, index } of text.matchAll(REPEATED_TOKEN)) {
    parts.push(text.slice(end, index), token, h("sup", {}, `×${whole(copies.length / token.length)}`));
    end = index + copies.length;
  }
  return [...parts, text.slice(end)];
}
