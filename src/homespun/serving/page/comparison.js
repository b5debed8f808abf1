// The scores and the rows that `homespun compare` left in the run's folder.

import { get } from "./api.js";
import { h } from "./dom.js";
import { capitalized, decimal, moment, shellWord, whole } from "./format.js";
import { answerText, bar, choices, emptyState, pageQuery, paged, prose, table } from "./parts.js";
import { keepRendered } from "./polling.js";
import { parameter } from "./route.js";

const FILTERS = ["all", "better", "worse"];

export function showComparison(root, [run], signal) {
  const show = FILTERS.includes(parameter("show")) ? parameter("show") : "all";
  keepRendered(root, 10, signal, async () => {
    const page = await get("api/comparison", { run, show, ...pageQuery() }, { signal });
    if (page.message) return emptyState("No comparison to show", page.message, `homespun compare ${shellWord(run)}`);
    const options = FILTERS.map((name) => [name, `${capitalized(name)} (${whole(page.counts[name] ?? 0)})`]);
    const rows = page.rows.length ? page.rows.map(row) : emptyState("No such rows", "Try another choice above.");
    const [before, after] = page.changed;
    const legend = show !== "all" && h("p", { class: "note" }, `${after} did ${show} than ${before} on these.`);
    return [scores(page), paged(page, [choices("Rows to show", "show", options, show), legend], rows)];
  });
}

function scores({ models, modified }) {
  const areShares = models.every(({ score }) => score !== null && score >= 0 && score <= 1);
  const row = ({ name, score, low, high }) => [
    h("bdi", {}, name),
    h("span", { class: "share" }, areShares && bar(score, "Score"), decimal(score)),
    low === null ? "–" : `${decimal(low)} to ${decimal(high)}`,
  ];
  return h(
    "section",
    { class: "card" },
    h("h2", {}, "Scores", h("span", { class: "note" }, moment(modified))),
    table("Scores", ["Model", "Score", "95% interval"], models.map(row), "scores"),
  );
}

function row({ number, place, prompt, reference, answers }) {
  const message = (role, text) =>
    h("div", { class: "prompt" }, h("h3", { class: "role" }, capitalized(role)), prose(text));
  return h(
    "article",
    { key: number, class: "card" },
    h("h2", {}, `Row ${whole(number)}`, h("span", { class: "note" }, place)),
    prompt.map(({ role, text }) => message(role, text)),
    reference !== null && message("reference", reference),
    h("div", { class: "answers" }, answers.map(cell)),
  );
}

function cell({ model, answer, score, cut_off, in_training_data, reasoning, tool_calls }) {
  const remarks = [cut_off && "Cut off at the limit.", in_training_data && "This row was in its training data."];
  const verdict = score === null ? "no score" : `score ${Number(score.toFixed(3))}`;
  return h(
    "div",
    { key: model, class: "answer" },
    h("h3", {}, h("bdi", {}, model), h("span", { class: "badge" }, verdict)),
    answerText({ reasoning, text: answer, calls: tool_calls }),
    remarks.some(Boolean) && h("p", { class: "note" }, remarks.filter(Boolean).join(" ")),
  );
}
