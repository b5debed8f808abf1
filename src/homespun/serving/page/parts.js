// Pieces that several views are made of.

import { h } from "./dom.js";
import { whole } from "./format.js";
import { go, href, numberParameter, selectedRuns } from "./route.js";

const COLORS = 8; // .color-0 to .color-7 in colors.css

/** The number of a selected run's color, which is the same all over the page. */
export function colorOf(name) {
  return Math.max(0, selectedRuns().indexOf(name)) % COLORS;
}

export function runName(name) {
  return h("span", { class: `run-name color-${colorOf(name)}` }, h("bdi", {}, name));
}

export function stateOf(run) {
  return run.stopping ? "stopping" : run.state;
}

export function stateBadge(run) {
  return h("span", { class: "badge", "data-state": stateOf(run) }, stateOf(run));
}

/** One of the server's messages, in which commands stand between backticks. */
export function withCode(message) {
  return message.split(/`([^`]+)`/).map((part, index) => (index % 2 ? h("code", {}, part) : part));
}

export function notice(...content) {
  const parts = content.map((part) => (typeof part === "string" ? withCode(part) : part));
  return h("p", { key: "notice", class: "notice" }, parts);
}

export function emptyState(title, explanation, command) {
  return h(
    "div",
    { key: "empty", class: "empty" },
    h("h2", {}, title),
    h("p", {}, withCode(explanation)),
    command && h("pre", {}, h("code", {}, command)),
  );
}

export function card(title, ...content) {
  return h("section", { key: title, class: "card" }, h("h2", {}, title), content);
}

/** A large number with its label, and a line about it. It belongs in a <dl class="figures">. */
export function figure(label, text, note) {
  return h("div", { key: label }, h("dt", {}, label), h("dd", {}, text), note && h("dd", { class: "note" }, note));
}

export function bar(share, label) {
  return h("progress", { max: 1, value: share, "aria-label": label });
}

/** Each row is an array of cells, the first of which names it. A wide table scrolls sideways, also by keyboard. */
export function table(label, headings, rows, kind = "") {
  const row = ([name, ...cells]) =>
    h("tr", {}, h("th", { scope: "row" }, name), ...cells.map((cell) => h("td", {}, cell)));
  return h(
    "div",
    { key: label, class: "scroller", role: "region", "aria-label": label, tabindex: 0 },
    h(
      "table",
      { class: kind },
      h("thead", {}, h("tr", {}, ...headings.map((heading) => h("th", { scope: "col" }, heading)))),
      h("tbody", {}, rows.map(row)),
    ),
  );
}

/** Links that set the URL's parameter `name`, and go back to the first row. `options` are [value, label]. */
export function choices(label, name, options, current) {
  const link = ([value, text]) =>
    h("a", { href: href({ [name]: value, row: null }), "aria-current": value === current && "true" }, text);
  return h("div", { key: label, class: "choices", role: "group", "aria-label": label }, options.map(link));
}

/** `options` are [value, label]. */
export function menu(label, options, current, choose) {
  const items = options.map(([value, text]) => h("option", { key: value, value }, text));
  const onchange = (event) => choose(event.target.value);
  return h("label", { key: label }, label, h("select", { value: current, onchange }, items));
}

/** What a model wrote, with its reasoning folded away. */
export function answerText({ reasoning, text, calls = [] }) {
  return [
    reasoning && h("details", { class: "reasoning" }, h("summary", {}, "Reasoning"), prose(reasoning)),
    text && prose(text),
    calls.map((call) => h("pre", {}, h("code", {}, JSON.stringify(call, null, 2)))),
  ];
}

export function prose(...text) {
  return h("p", { class: "prose", dir: "auto" }, text);
}

export const PAGE_ROWS = 20;

/** The part of a long list that the URL asks for, as the server's parameters. */
export function pageQuery() {
  return { offset: Math.max(0, Math.floor(numberParameter("row") ?? 1) - 1), limit: PAGE_ROWS };
}

/** A page of a long list, with links to the other pages above and below it. */
export function paged({ offset, total }, tools, rows) {
  const link = (text, target, isPossible, onclick) => {
    const row = 1 + (isPossible ? Math.max(0, target) : offset);
    return h("a", { class: "button", href: href({ row }), "aria-disabled": !isPossible && "true", onclick }, text);
  };
  const links = (onclick) => [
    link("Previous", Math.min(offset, total) - PAGE_ROWS, offset > 0, onclick),
    link("Next", offset + PAGE_ROWS, offset + PAGE_ROWS < total, onclick),
  ];
  const onchange = (event) => event.target.reportValidity() && go({ row: event.target.value });
  const place = h("input", { type: "number", required: true, min: 1, max: total, value: offset + 1, onchange });
  const pager = h(
    "nav",
    { id: "pager", class: "pager", "aria-label": "Pages", tabindex: -1 },
    h("label", {}, "From row", place, `of ${whole(total)}`),
    links(),
  );
  const toTheTop = () => document.getElementById("pager").focus();
  const hasPages = total > PAGE_ROWS || offset > 0;
  return [
    h("div", { key: "tools", class: "toolbar" }, tools, hasPages && pager),
    h("div", { key: "rows", class: "stack" }, rows),
    hasPages && h("nav", { class: "pager", "aria-label": "Pages, after the rows" }, links(toTheTop)),
  ];
}
